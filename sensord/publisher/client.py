"""The sensor's MQTT client. A segment counts as sent once the broker has queued it for a subscriber."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sensord.ingest.metadata import MAX_ID_LENGTH
from sensord.mqtt.client import create_client
from sensord.mqtt.transient_client import BrokerError, TransientClient
from sensord.settings import Settings
from sensord.settings.fleet import SENSOR_ID_PLACEHOLDER
from sensord.util.errors import SensordError

REASON_NO_SUBSCRIBERS = 0x10
SIZE_LIMIT_HINT = "raise its max_packet_size and message_size_limit, or send shorter segments"


@dataclass(frozen=True, slots=True)
class OutgoingMessage:
    """Encoded audio, and the metadata to send as user properties."""

    audio: bytes
    metadata: Mapping[str, str]


def format_sensor_topic(pattern: str, sensor_id: str) -> str:
    """Validate both arguments, and return `pattern` with `sensor_id` substituted."""
    if not 0 < len(sensor_id) <= MAX_ID_LENGTH or not sensor_id.isprintable() or set(sensor_id) & set("/+#"):
        raise SensordError(f"a sensor id must have 1 to {MAX_ID_LENGTH} printable characters, no / + or #")
    if not pattern or not pattern.isprintable() or set(pattern) & set("+#"):
        raise SensordError(f"invalid topic {pattern!r}: it must be printable, with no + or # wildcard")
    return pattern.replace(SENSOR_ID_PLACEHOLDER, sensor_id)


def format_segment_id(path: Path, offset_s: float = 0) -> str:
    """Return an id from the file name and offset, without control characters, which brokers reject."""
    name = "".join(char if char.isprintable() else "?" for char in path.name)
    return (f"{name}@{offset_s:.10g}s" if offset_s else name)[-MAX_ID_LENGTH:]


class Publisher:
    """Sends one message at a time, and connects on demand. Not thread-safe."""

    def __init__(self, settings: Settings) -> None:
        create_client(settings)  # Fail at startup on an invalid certificate, instead of retrying.
        self.on_poll: Callable[[], None] = lambda: None  # Called repeatedly while a send blocks.
        self._settings = settings
        self._client: TransientClient | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._client:
            self._client.close()
            self._client = None

    def send_message(self, topic: str, message: OutgoingMessage) -> None:
        """Block until the broker has queued the message for a subscriber. Retry after a BrokerError."""
        self.poll_connection()
        client = self._client = self._client or TransientClient(self._settings)
        client.on_poll, size = self.on_poll, len(message.audio)
        if size >= (limit := getattr(client.connack_properties, "MaximumPacketSize", math.inf)):
            raise client.create_error(f"accepts at most {limit:,} bytes, not {size:,}: {SIZE_LIMIT_HINT}")
        try:
            code = client.publish_message(topic, message.audio, message.metadata)
        except BrokerError as error:
            self._client = None
            # A broker that does not advertise its size limit enforces it by closing the connection.
            raise BrokerError(f"{error} during a segment; if this repeats, {SIZE_LIMIT_HINT}") from None
        if code.is_failure:
            raise client.create_error(f"refuses messages on {topic} ({code}): check its ACL and --sensor")
        if code.value == REASON_NO_SUBSCRIBERS:
            raise client.create_error(f"has no subscriber for {topic} and drops messages: run `sensord run`")

    def poll_connection(self) -> None:
        """Service the keepalive of an open connection, and discard a closed one."""
        try:
            if self._client:
                self._client.wait_until(lambda: False, 0)
        except BrokerError:
            self._client = None
