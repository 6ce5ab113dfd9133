"""The sensor-side MQTT publisher and its spool."""
