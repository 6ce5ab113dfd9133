"""Parsing of payloads, metadata and timestamps. No I/O."""
