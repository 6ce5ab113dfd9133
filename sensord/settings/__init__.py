"""The settings schema and its loader."""

from sensord.settings.loader import SettingsSource, load_settings
from sensord.settings.schema import CLIENT_ID_FILE, CaptureSettings, Settings
from sensord.settings.urls import is_loopback

__all__ = ["CLIENT_ID_FILE", "CaptureSettings", "Settings", "SettingsSource", "is_loopback", "load_settings"]
