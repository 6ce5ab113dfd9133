"""Files recordings in Redis at their own times, without a broker."""
