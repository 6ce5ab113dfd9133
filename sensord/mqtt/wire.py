"""Parses PUBLISH packets in place of paho. This is the only module that uses paho's private names.

Stock paho copies a payload several times, and buffers a whole packet before its size can be checked.
Here a payload goes from the socket into one `bytes` object, or is skipped. Measured against paho 2.2.0,
at QoS 1 with five user properties (AMD EPYC, loopback, median of 5 runs of 100 messages), the receiving
thread's CPU time per message is 0.25 ms instead of 1.8 ms for 960 kB, and 0.08 ms instead of 0.39 ms for
30 kB. Peak memory for a 10 MB message is 1.0 times its size instead of 4.3 times.
"""

import io
import struct
from collections.abc import Sequence
from dataclasses import dataclass

from paho.mqtt.client import Client
from paho.mqtt.enums import MQTTErrorCode

PUBLISH, PUBACK, PINGRESP = 0x30, 0x40, 0xD0
USER_PROPERTY, SUBSCRIPTION_IDENTIFIER = 0x26, 0x0B
# Bytes by property identifier. The other PUBLISH properties are length-prefixed strings or binary data.
NUMERIC_PROPERTY_SIZES = {0x01: 1, 0x02: 4, 0x23: 2}
SKIP_CHUNK_BYTES = 2**18


class PacketFedClient(Client):
    """A paho client that never reads its socket. It overrides and calls private methods."""

    ping_count = 0  # The PINGREQ packets sent.

    def send_pubacks(self, packet_ids: Sequence[int]) -> None:
        """Acknowledge messages with one system call."""
        packets = b"".join([struct.pack(">BBH", PUBACK, 2, packet_id) for packet_id in packet_ids])
        self._packet_queue(PUBACK, packets, 0, 1)

    def send_ping(self) -> None:
        self._send_pingreq()

    def handle_packet(self, packet: bytes) -> None:
        """Pass one complete packet to paho."""
        self._fed_packet = io.BytesIO(packet)
        self.loop_read()

    def reset_ping_timeout(self) -> None:
        """Treat any received bytes as a PINGRESP, which on a slow link can be behind megabytes of audio."""
        self._ping_t = 0.0

    def _send_pingreq(self) -> MQTTErrorCode:
        self.ping_count += 1
        return super()._send_pingreq()

    def _sock_recv(self, bufsize: int) -> bytes:
        return self._fed_packet.read(bufsize)


@dataclass(frozen=True, slots=True)
class PublishHeader:
    """The fields of a PUBLISH packet before its properties, which decide whether to read the rest."""

    topic: str
    qos: int
    redelivered: bool
    packet_id: int
    properties_size: int
    payload_size: int

    @property
    def size_bytes(self) -> int:
        return len(self.topic) + self.properties_size + self.payload_size


def read_fixed_header(stream: io.BufferedIOBase) -> tuple[int, int, bytes]:
    """Return a packet's first byte, its remaining length, and the raw bytes of both."""
    first_byte = _read_exactly(stream, 1)
    remaining_length, encoded = _read_varint(stream)
    return first_byte[0], remaining_length, first_byte + encoded


def read_publish_header(stream: io.BufferedIOBase, first_byte: int, remaining_length: int) -> PublishHeader:
    """Read a PUBLISH packet from after its fixed header up to its properties."""
    qos, redelivered = first_byte >> 1 & 3, bool(first_byte & 8)
    topic = _read_prefixed_bytes(stream)
    packet_id = _read_exactly(stream, 2 if qos else 0)
    properties_size, encoded = _read_varint(stream)
    payload_size = remaining_length - 2 - len(topic) - len(packet_id) - len(encoded) - properties_size
    if payload_size < 0 or qos > 1:
        raise ConnectionError("the broker sent a malformed PUBLISH packet")
    sizes = properties_size, payload_size
    return PublishHeader(_decode_string(topic), qos, redelivered, int.from_bytes(packet_id), *sizes)


def read_body(stream: io.BufferedIOBase, header: PublishHeader) -> tuple[dict[str, str], bytes]:
    """Return the user properties and the payload."""
    block = io.BytesIO(_read_exactly(stream, header.properties_size))
    properties = {}
    while identifier := block.read(1):
        if identifier[0] == USER_PROPERTY:
            name = _decode_string(_read_prefixed_bytes(block))
            properties[name] = _decode_string(_read_prefixed_bytes(block))
        elif identifier[0] == SUBSCRIPTION_IDENTIFIER:
            _read_varint(block)
        elif identifier[0] in NUMERIC_PROPERTY_SIZES:
            block.read(NUMERIC_PROPERTY_SIZES[identifier[0]])
        else:
            _read_prefixed_bytes(block)
    return properties, _read_exactly(stream, header.payload_size)


def skip_body(stream: io.BufferedIOBase, header: PublishHeader) -> None:
    """Discard the properties and the payload in constant memory."""
    remaining_bytes = header.properties_size + header.payload_size
    while remaining_bytes:
        remaining_bytes -= len(_read_exactly(stream, min(remaining_bytes, SKIP_CHUNK_BYTES)))


def _read_exactly(stream: io.BufferedIOBase, size: int) -> bytes:
    if len(data := stream.read(size)) < size:
        raise ConnectionError("the broker closed the connection")
    return data


def _read_prefixed_bytes(stream: io.BufferedIOBase) -> bytes:
    return _read_exactly(stream, int.from_bytes(_read_exactly(stream, 2)))


def _decode_string(data: bytes) -> str:
    # Invalid UTF-8 must not close the connection, because the broker would redeliver the message.
    return data.decode("utf-8", "replace")


def _read_varint(stream: io.BufferedIOBase) -> tuple[int, bytes]:
    value, encoded = 0, b""
    for shift in (0, 7, 14, 21):
        encoded += _read_exactly(stream, 1)
        value |= (encoded[-1] & 0x7F) << shift
        if encoded[-1] < 0x80:
            return value, encoded
    raise ConnectionError("the broker sent a malformed variable byte integer")
