"""The daemon: lifecycle, pipeline, hot reload, metrics and thread supervision."""
