import inspect
import io
import time

import pytest
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties, VariableByteIntegers

from sensord.mqtt import wire
from sensord.mqtt.client import get_broker_address
from sensord.settings import Settings

CONNACK = b"\x20\x03\x00\x00\x00"


def build_packet(payload: bytes) -> bytes:
    """Return a redelivered QoS 1 PUBLISH with every property that the packet type allows."""
    properties = Properties(PacketTypes.PUBLISH)
    properties.PayloadFormatIndicator, properties.MessageExpiryInterval, properties.TopicAlias = 1, 60, 3
    properties.ContentType, properties.ResponseTopic, properties.CorrelationData = (
        "audio/wav",
        "back",
        b"\x26",
    )
    properties.SubscriptionIdentifier, properties.UserProperty = 300, [("seq", "1"), ("note", "é" * 200)]
    body = b"\0\3a/b\1\2" + properties.pack() + payload
    return b"\x3a" + VariableByteIntegers.encode(len(body)) + body


def read_packet(stream: io.BytesIO):
    header = wire.read_publish_header(stream, *wire.read_fixed_header(stream)[:2])
    return header, *wire.read_body(stream, header)


@pytest.mark.parametrize("size", [0, 1, 20_000, 3_000_000])
def test_read_body_consumes_exactly_one_packet(size):
    stream = io.BytesIO(build_packet(b"x" * size) + b"next")
    header, properties, payload = read_packet(stream)
    assert (header.topic, header.qos, header.redelivered, header.packet_id) == ("a/b", 1, True, 258)
    assert (properties, payload, stream.read()) == ({"seq": "1", "note": "é" * 200}, b"x" * size, b"next")


def test_truncated_packet_raises_connection_error():
    packet = build_packet(b"payload")
    for length in range(len(packet)):
        with pytest.raises(ConnectionError):
            read_packet(io.BytesIO(packet[:length]))


@pytest.fixture
def client(broker):
    """A client that has been fed a CONNACK, and has read nothing from its socket."""
    client = wire.PacketFedClient(CallbackAPIVersion.VERSION2, protocol=MQTTProtocolVersion.MQTTv5)
    client.connect(*get_broker_address(Settings(mqtt_url=broker.url)), keepalive=60)
    client.handle_packet(CONNACK)
    yield client
    client.disconnect()


def test_paho_defines_the_private_names():
    assert list(inspect.signature(Client._sock_recv).parameters) == ["self", "bufsize"]
    assert Client(CallbackAPIVersion.VERSION2)._ping_t == 0


def test_handle_packet_replaces_socket_reads(client):
    payloads = []
    client.on_message = lambda _client, _userdata, message: payloads.append(message.payload)
    client.handle_packet(b"\x30\x07\0\1t\0fed")
    assert (client.is_connected(), payloads) == (True, [b"fed"])


@pytest.mark.parametrize("reset", [False, True])
def test_reset_ping_timeout_prevents_keepalive_disconnect(client, monkeypatch, reset):
    client._ping_t = sent_at_s = time.monotonic()
    monkeypatch.setattr("paho.mqtt.client.time_func", lambda: sent_at_s + 61)
    monkeypatch.setattr(client, "_check_keepalive", lambda: None)  # It would send another PINGREQ.
    if reset:
        client.reset_ping_timeout()
    assert (client.loop_misc() == MQTTErrorCode.MQTT_ERR_SUCCESS) == reset
