"""The network thread: maintains the subscription, fills the work queue and acknowledges stored messages."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress

from paho.mqtt.properties import Properties
from paho.mqtt.subscribeoptions import SubscribeOptions

from sensord.mqtt import wire
from sensord.mqtt.client import create_client
from sensord.mqtt.outgoing import OutgoingQueue
from sensord.mqtt.transient_client import get_login_lock_path, is_session_bound_to_login
from sensord.settings import Settings
from sensord.subscriber.connection import SubscriberConnection
from sensord.subscriber.delivery_journal import DeliveryJournal
from sensord.subscriber.receiver import MessageReceiver, check_group_inputs
from sensord.subscriber.session import SessionTracker
from sensord.subscriber.work_queue import WorkQueue
from sensord.util.backoff import ExponentialBackoff
from sensord.util.errors import SensordError
from sensord.util.files import acquire_lock
from sensord.util.formatting import format_duration

log = logging.getLogger(__name__)

DROPPED_COUNT_TOPIC = "$SYS/broker/publish/messages/dropped"
AUDIO_OPTIONS = SubscribeOptions(qos=1, retainHandling=SubscribeOptions.RETAIN_DO_NOT_SEND)
MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S, MAX_FLAPPING_RETRY_DELAY_S = 0.1, 5.0, 1.0
STABLE_CONNECTION_S = 15.0
DRAIN_IDLE_S = 2.0
SHUTDOWN_ACK_TIMEOUT_S = 10.0


class ReadInterruptedError(Exception):
    """Aborts a blocking read, at shutdown, at the end of a drain, or to reconnect with a larger window."""


class SessionDrain:
    """Unsubscribes, and detects the end of the broker's queue, which MQTT does not signal.

    The queue is empty if, after DRAIN_IDLE_S, no message precedes the UNSUBACK of a second UNSUBSCRIBE.
    """

    def __init__(self, connection: SubscriberConnection, filters: list[str]) -> None:
        self._connection, self._filters = connection, filters
        self._request_id = connection.client.unsubscribe(filters)[1]
        self._message_count, self._idle_since_s = connection.message_count, time.monotonic()
        self._probing = False

    def is_complete(self) -> bool:
        """Advance the state machine, and return whether the broker's queue is empty."""
        connection, now_s = self._connection, time.monotonic()
        if connection.unacknowledged or connection.message_count != self._message_count:
            self._message_count, self._idle_since_s, self._probing = connection.message_count, now_s, False
        elif self._request_id in connection.reason_codes and now_s - self._idle_since_s > DRAIN_IDLE_S:
            if self._probing:
                return True
            self._request_id, self._probing = connection.client.unsubscribe(self._filters)[1], True
        return False


class Subscriber:
    """`run` is a thread target. Other threads may read the attributes, and call `request_drain`."""

    def __init__(self, settings: Settings, queue: WorkQueue, journal: DeliveryJournal) -> None:
        create_client(settings)  # Fail at startup on an invalid certificate, instead of retrying.
        check_group_inputs(settings)
        self.readiness_error: str | None = f"not yet subscribed at {settings.mqtt_url}"
        self.drained = self._drain_requested = False
        self.session = SessionTracker(settings.client_id, settings.state_dir)
        self._settings, self._queue, self._journal = settings, queue, journal
        self.wakeup_socket = queue.wakeup_socket  # Notify it after setting `stop_event`.
        self.outgoing = OutgoingQueue(self.wakeup_socket.notify)
        self.receiver = MessageReceiver(settings, queue, journal)
        self.session_expiry_s = settings.session_expiry_s  # The broker may shorten it.
        self._input_filters = list(dict.fromkeys(source.topic_filter for source in settings.inputs))
        prefix = f"$share/{settings.group}/" if settings.group else ""
        self._filters = [prefix + topic_filter for topic_filter in self._input_filters]
        self._subscribe_packet_id: int | None = None  # Set until the SUBACK arrives.
        self._sys_packet_id: int | None = None  # The same, for DROPPED_COUNT_TOPIC.
        self._is_sys_topic_allowed, self._is_login_checked = True, False
        self._logged_error, self._shutdown_deadline_s = "", 0.0
        self._refusal: str | None = None  # Why this connection's subscription failed.
        self._resources = ExitStack()
        self._drain: SessionDrain | None = None

    def request_drain(self) -> None:
        """Unsubscribe, consume the broker's queue and end the session. Sets `drained` on completion."""
        self._drain_requested = True
        self.wakeup_socket.notify()

    def run(self, stop_event: threading.Event, record_heartbeat: Callable[[], None]) -> None:
        """Connect and reconnect until drained or stopped. Stopping preserves the session."""
        self._stop_event, self._record_heartbeat = stop_event, record_heartbeat
        # A low factor, since a broker that restarted without the subscription drops all messages meanwhile.
        backoff = ExponentialBackoff(MIN_RETRY_DELAY_S, MAX_RETRY_DELAY_S, factor=1.2)
        with self._resources, closing(self.receiver):
            while not stop_event.is_set() and not self.drained:
                record_heartbeat()
                self.receiver.poll_state(None, is_subscribed=False)
                connection_count = self.session.connection_count
                # While the queue is full, reconnecting would only cause redelivery of the same messages.
                if self._queue.has_capacity(self.receiver.pending_bytes) and self._run_connection():
                    backoff.reset()
                # A flapping link must be used whenever it is up, or the backlog only grows.
                is_flapping = self.session.connection_count > connection_count
                stop_event.wait(backoff.record_failure(MAX_FLAPPING_RETRY_DELAY_S if is_flapping else None))
            self._finish_in_flight(None)

    def _run_connection(self) -> bool:
        """Serve one connection until it closes. Return False if it failed within STABLE_CONNECTION_S."""
        started_at_s, connection_count = time.monotonic(), self.session.connection_count
        self._subscribe_packet_id = self._sys_packet_id = self._drain = self._refusal = None
        settings, window_size = self._settings, self.receiver.receive_maximum
        try:
            self._lock_login()
            with SubscriberConnection(
                settings, self._journal, self.outgoing, self.wakeup_socket, self._prepare_wait, window_size
            ) as connection:
                with suppress(ReadInterruptedError):
                    self._receive_messages(connection)
                self._disconnect_gracefully(connection)
        except (OSError, SensordError) as error:
            cause, was_ready = getattr(error, "strerror", None) or str(error), not self.readiness_error
            if self._sys_packet_id:  # A broker may close the connection instead of refusing the filter.
                self._omit_sys_topic()
                was_ready = False
            was_accepted = self.session.connection_count > connection_count
            if was_accepted and self._subscribe_packet_id and not was_ready:
                cause += f", on subscribing to {', '.join(self._filters)}: check the broker's ACL"
            # RabbitMQ disconnects after it refuses a filter.
            self._set_error(self._refusal or f"no connection to {settings.mqtt_url}: {cause}")
            was_stable = time.monotonic() - started_at_s > STABLE_CONNECTION_S
            self.session.record_disconnect(cause, short_lived=was_accepted and was_ready and not was_stable)
            return was_stable
        return True

    def _set_error(self, message: str) -> None:
        if message != self._logged_error:
            log.warning("%s", message)
        self.readiness_error = self._logged_error = message

    def _omit_sys_topic(self) -> None:
        log.info("not counting dropped messages: the broker refused %s", DROPPED_COUNT_TOPIC)
        self._is_sys_topic_allowed = False

    def _lock_login(self) -> None:
        """Tell the other commands not to connect with the daemon's login, if that would displace it."""
        if not self._is_login_checked and is_session_bound_to_login(self._settings):
            with suppress(OSError):
                self._resources.enter_context(acquire_lock(get_login_lock_path(self._settings)))
        self._is_login_checked = True

    def _receive_messages(self, connection: SubscriberConnection) -> None:
        while connection.session_present is None:
            connection.read_next_header()
        self._check_connack(connection.connack_properties)
        self.session.record_connect(session_present=connection.session_present)
        self.receiver.start_connection(session_present=connection.session_present)
        self.outgoing.is_connected, self.outgoing.connection_count = True, self.session.connection_count
        # Subscribe on every connection: Mosquitto loses shared subscriptions when it restarts.
        if not self._drain_requested:
            subscriptions = [(topic_filter, AUDIO_OPTIONS) for topic_filter in self._filters]
            self._subscribe_packet_id = connection.client.subscribe(subscriptions)[1]
        self.readiness_error = f"not yet subscribed at {self._settings.mqtt_url}"
        is_resumed = connection.session_present and self.session.record.filters == self._filters
        while True:
            header = connection.read_next_header()
            if header and header.topic == DROPPED_COUNT_TOPIC and not header.qos:
                with suppress(ValueError):
                    self.session.record_dropped_total(int(wire.read_body(connection.stream, header)[1]))
            elif header:
                connection.message_count += 1
                if is_resumed and self._subscribe_packet_id:
                    self.readiness_error = None  # The SUBACK can be behind the backlog, so do not wait.
                self.receiver.receive_message(connection, header)
            self._poll_state(connection)
            connection.send_pending()

    def _check_connack(self, limits: Properties | None) -> None:
        """Raise SensordError if the broker lacks a feature. RabbitMQ reports that nowhere else."""
        if self._settings.group and not getattr(limits, "SharedSubscriptionAvailable", True):
            raise SensordError("the broker has no shared subscriptions: unset `group`, and run one daemon")
        has_wildcard = any("+" in name or "#" in name for name in self._input_filters)
        if has_wildcard and not getattr(limits, "WildcardSubscriptionAvailable", True):
            raise SensordError("the broker has no wildcard subscriptions: list each topic in [[inputs]]")
        expiry_s = getattr(limits, "SessionExpiryInterval", self._settings.session_expiry_s)
        if expiry_s < self.session_expiry_s:
            log.warning(
                "the broker keeps a disconnected daemon's backlog for only %s: raise its session expiry "
                "limit to session_days",
                format_duration(expiry_s),
            )
        self.session_expiry_s = min(expiry_s, self._settings.session_expiry_s)

    def _prepare_wait(self, connection: SubscriberConnection) -> None:
        self.receiver.joiner.sync_spool()
        self._poll_state(connection)

    def _poll_state(self, connection: SubscriberConnection) -> None:
        """Handle a SUBACK, drain or stop. Called after each packet, and whenever a read blocks."""
        self._record_heartbeat()
        if self._subscribe_packet_id in connection.reason_codes:
            self._handle_suback(connection)
        if self._sys_packet_id in connection.reason_codes:
            if connection.reason_codes.pop(self._sys_packet_id or 0)[0].is_failure:
                self._omit_sys_topic()
            self._sys_packet_id = None
        is_connected = connection.session_present is not None
        self.receiver.poll_state(connection, is_subscribed=is_connected and not self._subscribe_packet_id)
        if self._drain_requested and not self._drain and is_connected:
            log.info("draining: unsubscribing, then consuming the broker's queue")
            self._drain = SessionDrain(connection, sorted({*self._get_stale_filters(), *self._filters}))
        needs_larger_window = connection.receive_maximum < self.receiver.receive_maximum
        if self._stop_event.is_set() or needs_larger_window or (self._drain and self._drain.is_complete()):
            raise ReadInterruptedError

    def _get_stale_filters(self) -> list[str]:
        """Return subscriptions that earlier settings may have created, which would duplicate messages."""
        return sorted({*self.session.record.filters, *self._input_filters} - {*self._filters})

    def _handle_suback(self, connection: SubscriberConnection) -> None:
        grants = zip(self._filters, connection.reason_codes.pop(self._subscribe_packet_id or 0), strict=False)
        self._subscribe_packet_id = None
        if stale_filters := self._get_stale_filters():
            connection.client.unsubscribe(stale_filters)
        self.session.set_filters(self._filters)
        if refused_filters := [f"{name} ({code})" for name, code in grants if code.value != 1]:
            self._refusal = f"the broker did not grant QoS 1 on {', '.join(refused_filters)}"
            self._set_error(self._refusal)
        else:
            self.readiness_error, self._logged_error, names = None, "", ", ".join(self._filters)
            log.info("subscribed to %s at %s as %s", names, self._settings.mqtt_url, self._settings.client_id)
            if self._is_sys_topic_allowed:
                self._sys_packet_id = connection.client.subscribe(DROPPED_COUNT_TOPIC)[1]

    def _disconnect_gracefully(self, connection: SubscriberConnection) -> None:
        is_stopping = self._stop_event.is_set()
        if not is_stopping and connection.receive_maximum < self.receiver.receive_maximum:
            log.info("reconnecting with a larger in-flight window, to join PCM chunks")
            connection.send_disconnect(end_session=False)
            return
        self._finish_in_flight(connection)
        connection.send_disconnect(end_session=not is_stopping)
        if not is_stopping:
            self.session.set_filters([])
        self.readiness_error, self.drained = "stopping" if is_stopping else "drained", not is_stopping

    def _finish_in_flight(self, connection: SubscriberConnection | None) -> None:
        """Wait until the received messages and the partial segments are stored, and acknowledge them."""
        self.receiver.joiner.close_all()
        self._shutdown_deadline_s = self._shutdown_deadline_s or time.monotonic() + SHUTDOWN_ACK_TIMEOUT_S
        queue = self._queue
        while queue.in_flight_count and not queue.closed and time.monotonic() < self._shutdown_deadline_s:
            self.wakeup_socket.wait(0.1)
            if connection:
                connection.send_pending()
        self.receiver.joiner.release_stored()
