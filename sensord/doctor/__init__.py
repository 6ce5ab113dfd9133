"""The installation checks of `sensord doctor`. Each yields findings, and consumes no queued message."""
