"""Alert rule evaluation, state and delivery."""
