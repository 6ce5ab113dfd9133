"""Configures a paho client from the settings: address, credentials and TLS."""

import socket
import ssl
from urllib.parse import urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.properties import Properties

from sensord.settings import Settings
from sensord.util.errors import SettingsError


def get_broker_address(settings: Settings) -> tuple[str, int]:
    """Return the host and port of `mqtt_url`."""
    url = urlsplit(settings.mqtt_url)
    return url.hostname or "", url.port or (8883 if url.scheme == "mqtts" else 1883)


def create_client(settings: Settings, client_id: str = "") -> Client:
    """Return a configured, unconnected MQTT 5 client with version 2 callbacks."""
    client = Client(CallbackAPIVersion.VERSION2, client_id, protocol=MQTTProtocolVersion.MQTTv5)
    configure_client(client, settings)
    return client


def configure_client(client: Client, settings: Settings) -> None:
    """Set the client's credentials and, for mqtts://, TLS with certificate verification."""
    if settings.mqtt_username or settings.mqtt_password:
        password = settings.mqtt_password.get_secret_value() if settings.mqtt_password else None
        client.username_pw_set(settings.mqtt_username or "", password)
    if urlsplit(settings.mqtt_url).scheme == "mqtts":
        client.tls_set_context(_create_tls_context(settings))
    # Nagle's algorithm would delay each small acknowledgement by up to 40 ms.
    client.on_socket_open = lambda _client, _userdata, sock: sock.setsockopt(  # type: ignore[attr-defined]
        socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
    )


def create_properties(packet_type: int, **values: object) -> Properties:
    """Return MQTT 5 properties for a packet. The keywords are paho's property names."""
    properties = Properties(packet_type)  # type: ignore[no-untyped-call]
    for name, value in values.items():
        setattr(properties, name, value)
    return properties


def _create_tls_context(settings: Settings) -> ssl.SSLContext:
    try:
        context = ssl.create_default_context(cafile=settings.mqtt_ca_file)
        if settings.mqtt_cert_file:
            # With an empty password, an encrypted key raises an error instead of prompting.
            context.load_cert_chain(settings.mqtt_cert_file, settings.mqtt_key_file, password="")
    except OSError as error:
        raise SettingsError(
            "cannot load mqtt_ca_file, mqtt_cert_file or mqtt_key_file, which must be readable, "
            f"unencrypted PEM files: {error}"
        ) from None
    return context
