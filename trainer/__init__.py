"""Builds the models that sensord serves."""
