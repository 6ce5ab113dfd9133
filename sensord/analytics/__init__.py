"""Level aggregation, Lden, sequence gaps and sensor health. Pure functions with no I/O."""
