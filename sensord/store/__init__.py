"""I/O for Redis and the outbox."""
