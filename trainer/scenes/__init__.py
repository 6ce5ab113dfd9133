"""Synthetic training scenes: event clips mixed into backgrounds, with derived labels."""
