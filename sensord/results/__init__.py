"""Publishes each sensor's current levels, tags and availability on MQTT, with Home Assistant discovery."""
