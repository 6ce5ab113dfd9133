"""Formatting of names and quantities for terminal output."""


def escape_unprintable(value: object) -> str:
    """Escape control characters, so that an id or a file name cannot inject terminal escape sequences."""
    text = str(value)
    return text if text.isprintable() else repr(text)


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 sensor" or "2 sensors"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_size(byte_count: float) -> str:
    """Return text such as "12 kB" or "1.5 GB"."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6)):
        if byte_count >= scale:
            return f"{byte_count / scale:,.1f} {unit}"
    return f"{byte_count / 1e3:,.0f} kB"


def format_duration(seconds: float) -> str:
    """Return text such as "90 s" or "3 h"."""
    for unit, scale in (("days", 86400), ("h", 3600), ("min", 60)):
        if abs(seconds) >= 2 * scale:
            return f"{seconds / scale:,.0f} {unit}"
    return f"{round(seconds)} s"
