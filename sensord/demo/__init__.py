"""The demo: local servers, a daemon and simulated sensors."""
