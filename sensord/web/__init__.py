"""The HTTP server: health checks, the data API, the dashboard and clip review."""
