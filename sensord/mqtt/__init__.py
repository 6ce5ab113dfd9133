"""MQTT I/O: client setup, TLS and packet parsing."""
