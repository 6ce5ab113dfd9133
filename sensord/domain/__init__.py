"""The domain types: entry, alert, taxonomy and context."""
