"""Training tasks and example sources."""
