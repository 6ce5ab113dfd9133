"""Audio decoding and encoding, the log-mel front end, silence removal and sound levels."""
