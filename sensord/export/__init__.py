"""CSV export and archiving."""
