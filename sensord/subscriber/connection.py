"""One single-threaded broker connection. Its pending acknowledgements are discarded when it closes."""

import io
import math
import select
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from sensord.mqtt import wire
from sensord.mqtt.client import configure_client, create_properties, get_broker_address
from sensord.mqtt.outgoing import OutgoingQueue, Publication
from sensord.settings import Settings
from sensord.subscriber.delivery_journal import ACKNOWLEDGED, CONFIRMED, DeliveryJournal, JournalRecord
from sensord.subscriber.work_queue import DeliveryState
from sensord.util.wakeup_socket import WakeupSocket

# The broker's limit on unacknowledged messages. The first fills every worker's batch. The second holds a
# fleet's chunks until they are joined; it is not the default because the broker copies what is in flight.
RECEIVE_MAXIMUM, CHUNK_RECEIVE_MAXIMUM = 128, 50_000
CONFIRMATION_INTERVAL_S = 1.0
POLL_INTERVAL_S = 1.0
DISCONNECT_TIMEOUT_S = 2.0
REASON_UNSPECIFIED = 0x80
MAX_PUBLISH_OVERHEAD_BYTES = 10


class SubscriberConnection(io.RawIOBase):
    """A blocking byte stream that sends acknowledgements and pings, and calls `on_wait`, while it waits.

    Every method raises OSError once the connection is lost.
    """

    def __init__(
        self,
        settings: Settings,
        journal: DeliveryJournal,
        outgoing: OutgoingQueue,
        wakeup: WakeupSocket,
        on_wait: Callable[["SubscriberConnection"], None],
        receive_maximum: int = RECEIVE_MAXIMUM,
    ) -> None:
        self.session_present: bool | None = None  # None until CONNACK.
        self.connack_properties: Properties | None = None  # The broker's limits.
        self.reason_codes: dict[int, list[ReasonCode]] = {}  # Of SUBACK and UNSUBACK, by packet id.
        self.unacknowledged: deque[DeliveryState] = deque()
        self.message_count, self.receive_maximum = 0, receive_maximum
        self.acknowledged_at_s = self.idle_s = 0.0  # `idle_s` adds up the waits between packets.
        self._journal, self._outgoing = journal, outgoing
        self._publications: dict[int, Publication] = {}  # Those that await a PUBACK, by packet id.
        # The broker handles packets in order, so a PINGRESP confirms the PUBACKs sent before its PINGREQ.
        self._unconfirmed: list[JournalRecord] = []
        self._confirming: list[JournalRecord] = []
        self._awaited_ping_count = self._ping_response_count = 0
        self._pinged_at_s, self._is_between_packets = 0.0, False
        self._close_reason: str | None = None
        self._wakeup_socket, self._on_wait = wakeup, on_wait

        # Never set Maximum Packet Size: Mosquitto drops larger messages, and leaks an in-flight slot on each.
        properties = create_properties(PacketTypes.CONNECT, ReceiveMaximum=receive_maximum)
        properties.SessionExpiryInterval = settings.session_expiry_s
        self.client = client = wire.PacketFedClient(
            CallbackAPIVersion.VERSION2, settings.client_id, protocol=MQTTProtocolVersion.MQTTv5
        )
        client.manual_ack_set(True)
        configure_client(client, settings)
        client.on_connect, client.on_disconnect = self._on_connect, self._on_disconnect
        client.on_subscribe = client.on_unsubscribe = self._on_subscription_ack
        client.on_publish = self._on_publish
        if will := outgoing.will:
            client.will_set(will.topic, will.payload, retain=will.retain)
        host, port = get_broker_address(settings)
        client.connect(host, port, settings.mqtt_keepalive_s, clean_start=False, properties=properties)
        self._socket = cast(socket.socket, client.socket())
        self._check_connected()
        self.stream = io.BufferedReader(self)

    def read_next_header(self) -> wire.PublishHeader | None:
        """Return the next packet's header if it is a PUBLISH. Otherwise pass the packet to paho."""
        self._is_between_packets = True
        first_byte, remaining_length, fixed_header = wire.read_fixed_header(self.stream)
        self._is_between_packets = False
        if first_byte & 0xF0 == wire.PUBLISH:
            return wire.read_publish_header(self.stream, first_byte, remaining_length)
        self.client.handle_packet(fixed_header + self.stream.read(remaining_length))
        self._check_connected()
        if first_byte == wire.PINGRESP:
            self._ping_response_count += 1
            if self._ping_response_count >= self._awaited_ping_count:
                self._journal.set_state(self._confirming, CONFIRMED)
                self._confirming = []
        return None

    def wait_for_event(self, *, for_input: bool = False) -> bool:
        """Send pending packets, then block until a wakeup or timeout. Return whether the socket is ready."""
        self._on_wait(self)
        self.send_pending()
        self.client.loop_misc()
        self._check_connected()
        events, started_at_s = (
            select.POLLIN * for_input | select.POLLOUT * self.client.want_write(),
            time.monotonic(),
        )
        is_ready = self._wakeup_socket.wait(POLL_INTERVAL_S, self._socket, events)
        self.idle_s += (time.monotonic() - started_at_s) * self._is_between_packets
        return is_ready

    def send_pending(self) -> None:
        """Send a PUBACK for each stored message, in order of receipt, and the outgoing messages."""
        if self.unacknowledged and self.unacknowledged[0].stored:
            self._acknowledge_stored()
        if self._unconfirmed:
            self._request_confirmation()
        if self.client.want_write():
            self.client.loop_write()
        else:
            for publication in self._outgoing.iter_queued():
                self._publish_message(publication)
        self._check_connected()

    def send_disconnect(self, *, end_session: bool) -> None:
        """Send DISCONNECT, and wait for the broker to close the connection."""
        self.send_pending()
        if self._outgoing.will:
            self._publish_message(self._outgoing.will)
        properties = create_properties(PacketTypes.DISCONNECT)
        if end_session:
            properties.SessionExpiryInterval = 0
        # Closing with unread input sends a TCP reset, which can make the broker discard the last PUBACKs.
        with socket.fromfd(self._socket.fileno(), self._socket.family, self._socket.type) as duplicate:
            self.client.disconnect(ReasonCode(PacketTypes.DISCONNECT), properties)
            duplicate.settimeout(DISCONNECT_TIMEOUT_S)
            deadline_s = time.monotonic() + DISCONNECT_TIMEOUT_S
            with suppress(OSError):
                while time.monotonic() < deadline_s:
                    if not duplicate.recv(wire.SKIP_CHUNK_BYTES):  # The broker has read the DISCONNECT.
                        self._journal.set_state(self._confirming + self._unconfirmed, CONFIRMED)
                        break

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        """Receive at least one byte, or return 0 if the broker has closed the connection."""
        while True:
            try:
                byte_count = self._socket.recv_into(buffer)
            except (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError):
                while not self.wait_for_event(for_input=True):
                    pass
            else:
                self.client.reset_ping_timeout()
                return byte_count

    def close(self) -> None:
        """Close the socket without sending DISCONNECT, and fail the unconfirmed publications."""
        # The finalizer of a failed attempt also calls this, possibly during a later connection.
        if self.session_present is not None and not self.closed:
            self._outgoing.is_connected = False
            for publication in [*self._publications.values(), *self._outgoing.iter_queued()]:
                publication.set_error("the connection was lost")
        if sock := getattr(self, "_socket", None):
            sock.close()
        super().close()

    def _acknowledge_stored(self) -> None:
        packet_ids, records = [], []
        while self.unacknowledged and self.unacknowledged[0].stored:
            state = self.unacknowledged.popleft()
            packet_ids.append(state.packet_id)
            records += [state.record] if state.record else []
        self._journal.set_state(records, ACKNOWLEDGED)
        self.client.send_pubacks(packet_ids)
        self._unconfirmed += records
        self.acknowledged_at_s = time.monotonic()

    def _request_confirmation(self) -> None:
        if not self._confirming and time.monotonic() - self._pinged_at_s >= CONFIRMATION_INTERVAL_S:
            self._confirming, self._unconfirmed = self._unconfirmed, []
            self.client.send_ping()
            self._awaited_ping_count, self._pinged_at_s = self.client.ping_count, time.monotonic()

    def _publish_message(self, publication: Publication) -> None:
        topic, payload, limits = publication.topic, publication.payload, self.connack_properties
        # A broker closes the connection on a packet that exceeds the limits in its CONNACK.
        size_bytes = len(topic.encode()) + len(payload) + MAX_PUBLISH_OVERHEAD_BYTES
        if size_bytes > (max_bytes := getattr(limits, "MaximumPacketSize", math.inf)):
            return publication.set_error(f"the broker accepts at most {max_bytes} bytes, not {size_bytes}")
        retain = publication.retain and bool(getattr(limits, "RetainAvailable", True))
        qos = min(bool(publication.result), getattr(limits, "MaximumQoS", 1))
        try:
            packet_id = self.client.publish(topic, payload, int(qos), retain).mid
        except ValueError as error:
            return publication.set_error(str(error))
        if qos:
            self._publications[packet_id] = publication
        elif publication.result:
            publication.result.set_result(None)
        return None

    def _on_publish(self, _client: Client, _data: None, packet_id: int, code: ReasonCode, _: Any) -> None:
        if (publication := self._publications.pop(packet_id, None)) and publication.result:
            if code.is_failure:
                publication.set_error(f"the broker refused it: {code}")
            else:
                publication.result.set_result(None)

    def _check_connected(self) -> None:
        if self._close_reason or self.client.socket() is None:
            raise ConnectionError(self._close_reason or "the connection was lost")

    def _on_connect(self, _client: Client, _data: None, flags: Any, code: ReasonCode, limits: Any) -> None:
        if code.is_failure:
            self._close_reason = f"the broker refused the connection: {code}"
        else:
            self.session_present, self.connack_properties = flags.session_present, limits

    def _on_disconnect(self, _client: Client, _data: None, flags: Any, code: ReasonCode, _: Any) -> None:
        if code.value != REASON_UNSPECIFIED and not self._close_reason:
            initiator = "broker" if flags.is_disconnect_packet_from_server else "client"
            self._close_reason = f"the {initiator} closed the connection: {code}"

    def _on_subscription_ack(self, _client: Client, _data: None, packet_id: int, codes: Any, _: Any) -> None:
        self.reason_codes[packet_id] = codes
