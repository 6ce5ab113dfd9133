"""A blocking MQTT client with no persistent session, for publishing and for installation checks."""

import math
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from paho.mqtt.client import Client
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from sensord.mqtt.client import create_client, create_properties, get_broker_address
from sensord.settings import Settings
from sensord.util.errors import SensordError
from sensord.util.files import is_locked

# PINGREQ queues behind the audio, so on a slow link a short keepalive would expire during a segment.
MIN_KEEPALIVE_S = 120
RESPONSE_TIMEOUT_S = 15.0
POLL_INTERVAL_S = 0.2
REASON_INVALID_CLIENT_ID = 0x85


class BrokerError(SensordError):
    """The broker is unreachable, or refused a connection or a message."""


class LoginInUseError(BrokerError):
    """The broker allows one session per login, and a daemon has the session of this one."""

    def __init__(self, settings: Settings) -> None:
        super().__init__(
            f"the broker at {settings.mqtt_url} derives the client id from the login, so this connection "
            "would take over the daemon's session: use another mqtt_username or certificate"
        )


class TransientClient:
    """Does its I/O on the calling thread, in `wait_until`, which calls `on_poll` on every iteration.

    It never erases or consumes a daemon's session, even if the broker uses the login as the client id.
    """

    def __init__(self, settings: Settings, session_expiry_s: int = 0, *, is_probe: bool = False) -> None:
        self.on_poll: Callable[[], None] = lambda: None
        self._settings, self._url = settings, settings.mqtt_url
        self.has_foreign_session = False
        if _has_login(settings):
            with suppress(OSError):  # Another user's state directory may be unreadable.
                if not is_probe and is_locked(get_login_lock_path(settings)):
                    raise LoginInUseError(settings)
            # With no client id, only a session that belongs to the login can be present. The expiry
            # applies to that session, so it must not be 0.
            try:
                self._connect(settings.session_expiry_s, clean_start=False)
            except BrokerError:
                if self._refusal_code != REASON_INVALID_CLIENT_ID:
                    raise
            if self.has_foreign_session or is_probe:
                return
            self.close()
        self._connect(session_expiry_s, clean_start=True)

    def wait_until(self, condition: Callable[[], object], timeout_s: float = math.inf) -> bool:
        """Exchange packets until `condition()`. Return False on timeout; raise BrokerError on disconnect."""
        deadline_s = time.monotonic() + timeout_s
        while not condition():
            self.on_poll()
            remaining_s = deadline_s - time.monotonic()
            error_code = self.client.loop(max(0, min(POLL_INTERVAL_S, remaining_s)))
            if (error_code or self._close_reason) and not condition():
                self.close()
                raise self.create_error(self._close_reason or "closed the connection")
            if remaining_s <= 0:
                break
        return bool(condition())

    def subscribe_filters(self, filters: Sequence[str]) -> list[str]:
        """Subscribe at QoS 1, and return the filters that the broker refused."""
        if self.has_foreign_session:
            raise LoginInUseError(self._settings)
        codes: list[ReasonCode] = []
        self.client.on_subscribe = lambda _client, _data, _id, reasons, _properties: codes.extend(reasons)
        self.client.subscribe([(topic_filter, 1) for topic_filter in filters])
        self._wait_for_response(lambda: codes)
        return [topic_filter for topic_filter, code in zip(filters, codes, strict=True) if code.is_failure]

    def publish_message(
        self, topic: str, payload: bytes, metadata: Mapping[str, str], timeout_s: float = math.inf
    ) -> ReasonCode:
        """Publish at QoS 1 with `metadata` as user properties, and return the PUBACK's reason code."""
        codes: list[ReasonCode] = []
        self.client.on_publish = lambda _client, _data, _id, reason, _properties: codes.append(reason)
        properties = create_properties(PacketTypes.PUBLISH, UserProperty=list(metadata.items()))
        self.client.publish(topic, payload, qos=1, properties=properties)
        self._wait_for_response(lambda: codes, timeout_s)
        return codes[0]

    def create_error(self, description: str) -> BrokerError:
        """Return an error whose message starts with the broker's URL."""
        return BrokerError(f"the broker at {self._url} {description}")

    def close(self) -> None:
        """End its own session if still connected, and close the socket."""
        self.client.on_disconnect = None
        properties = create_properties(PacketTypes.DISCONNECT)
        if not self.has_foreign_session and self.connack_properties is not None:
            properties.SessionExpiryInterval = 0
        self.client.disconnect(ReasonCode(PacketTypes.DISCONNECT), properties)
        if sock := self.client.socket():
            sock.close()

    def _connect(self, session_expiry_s: int, *, clean_start: bool) -> None:
        self.client = create_client(self._settings)
        self.connack_properties: Properties | None = None  # The broker's limits, once connected.
        self._close_reason: str | None = None
        self._refusal_code = 0
        self.client.on_connect, self.client.on_disconnect = self._on_connect, self._on_disconnect
        properties = create_properties(PacketTypes.CONNECT, SessionExpiryInterval=session_expiry_s)
        if not clean_start:  # Leave a foreign session's messages at the broker.
            properties.ReceiveMaximum = 1
            self.client.manual_ack_set(True)
        host, port = get_broker_address(self._settings)
        keepalive_s = max(self._settings.mqtt_keepalive_s, MIN_KEEPALIVE_S)
        try:
            self.client.connect(host, port, keepalive_s, clean_start=clean_start, properties=properties)
        except OSError as error:
            raise self.create_error(f"cannot be reached: {error}") from None
        self._wait_for_response(lambda: self.connack_properties is not None)

    def _wait_for_response(self, done: Callable[[], object], timeout_s: float = RESPONSE_TIMEOUT_S) -> None:
        if not self.wait_until(done, timeout_s):
            self.close()
            raise self.create_error(f"did not respond within {timeout_s:g} s")

    def _on_connect(self, _client: Client, _data: Any, flags: Any, code: ReasonCode, limits: Any) -> None:
        if code.is_failure:
            self._refusal_code = code.value
            self._close_reason = f"refuses the connection ({code}): check mqtt_username and mqtt_password"
        else:
            self.connack_properties, self.has_foreign_session = limits, flags.session_present

    def _on_disconnect(self, _client: Client, _data: Any, flags: Any, code: ReasonCode, _: Any) -> None:
        suffix = f" ({code})" if flags.is_disconnect_packet_from_server else ""
        self._close_reason = self._close_reason or f"closed the connection{suffix}"


def is_session_bound_to_login(settings: Settings) -> bool:
    """Return whether the broker replaces client ids by the login. Call it before the daemon connects."""
    if not _has_login(settings):
        return False
    with closing(TransientClient(settings, is_probe=True)) as client:
        assigned_id = getattr(client.connack_properties, "AssignedClientIdentifier", "")
        return client.has_foreign_session or assigned_id == settings.mqtt_username


def get_login_lock_path(settings: Settings) -> Path:
    """Return the file that a running daemon locks if `is_session_bound_to_login`."""
    login = f"{settings.mqtt_url} {settings.mqtt_username} {settings.mqtt_cert_file}"
    return settings.state_dir / f"login-{zlib.crc32(login.encode()):08x}.lock"


def _has_login(settings: Settings) -> bool:
    return bool(settings.mqtt_username or settings.mqtt_cert_file)
