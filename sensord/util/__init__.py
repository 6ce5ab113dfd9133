"""Errors, files, locks, backoff, CPU count and formatting."""
