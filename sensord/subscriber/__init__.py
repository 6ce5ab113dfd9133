"""The daemon's MQTT subscription, work queue and acknowledgements."""
