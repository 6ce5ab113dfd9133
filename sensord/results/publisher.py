"""Keeps retained MQTT messages in step with the sensors' state in Redis.

It reads Redis on its own thread, so it adds nothing to the pipeline and sees a whole group's results.
"""

import json
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from functools import lru_cache

from sensord.analytics.health import SensorState, find_faults, is_stale
from sensord.mqtt.outgoing import OutgoingQueue, Publication
from sensord.results.home_assistant import build_discovery, get_discovery_topic
from sensord.results.messages import OFFLINE, ONLINE, build_state, get_sensor_topics, get_status_topic
from sensord.settings import Settings
from sensord.store.connection import ScriptCall, StoreUnavailable
from sensord.store.reader import Reader

log = logging.getLogger(__name__)

MIN_POLL_INTERVAL_S, MAX_POLL_INTERVAL_S = 1.0, 20.0
MAX_CPU_SHARE = 0.02  # Of one core. A large fleet is polled less often.
MAX_BYTES_PER_POLL = 1_000_000  # Acknowledgements share the connection, and must not wait behind a burst.
LEASE_TTL_MS = 45_000


class ResultPublisher:
    """Create it before the first connection, which carries its will. `run` returns at once if disabled."""

    def __init__(self, get_settings: Callable[[], Settings], outgoing: OutgoingQueue) -> None:
        self._get_settings, self._outgoing = get_settings, outgoing
        settings = get_settings()
        self._options, self._lease_holder = settings.results, uuid.uuid4().hex
        self._status_topic = get_status_topic(self._options.topic_prefix)
        self._payload_hashes: dict[str, int] = {}  # Of the retained messages, by topic.
        self._connection_count = 0
        self._serialize_discovery = lru_cache(settings.max_sensors)(self._serialize_discovery_uncached)
        # In a group, another member takes over, so one member's exit must not mark the results offline.
        if self._options.enabled and not settings.group:
            outgoing.will = Publication(self._status_topic, OFFLINE, retain=True)

    def run(self, stop_event: threading.Event, record_heartbeat: Callable[[], None]) -> None:
        """Publish changes until `stop_event` is set."""
        if not self._options.enabled:
            return
        with Reader(self._get_settings()) as reader:
            interval_s = MIN_POLL_INTERVAL_S
            while not stop_event.wait(interval_s):
                record_heartbeat()
                started_s = time.thread_time()
                self.publish_changes(reader)
                interval_s = (time.thread_time() - started_s) / MAX_CPU_SHARE
                interval_s = min(max(interval_s, MIN_POLL_INTERVAL_S), MAX_POLL_INTERVAL_S)

    def publish_changes(self, reader: Reader) -> None:
        """Publish what differs from the last call, and clear the topics of sensors that were deleted."""
        if self._connection_count != self._outgoing.connection_count:
            self._connection_count = self._outgoing.connection_count
            self._payload_hashes = dict.fromkeys(self._payload_hashes, 0)  # The broker may have lost them.
        if not self._outgoing.is_connected:
            return
        settings = self._get_settings()
        try:
            if settings.group and not self._acquire_lease(reader):
                self._payload_hashes.clear()
                return
            states = reader.overview()
        except StoreUnavailable as error:
            log.debug("cannot read the results to publish: %s", error)
            self._publish_message(self._status_topic, OFFLINE)
            return
        messages = {self._status_topic: ONLINE}
        for state in states:
            messages.update(self._iter_messages(state, settings))
        # An empty payload deletes a retained message, and removes the device from Home Assistant.
        messages |= dict.fromkeys(self._payload_hashes.keys() - messages.keys(), b"")
        sent_bytes = 0
        for topic, payload in messages.items():
            if sent_bytes < MAX_BYTES_PER_POLL or not topic.endswith("/config"):
                sent_bytes += self._publish_message(topic, payload)

    def _iter_messages(self, state: SensorState, settings: Settings) -> Iterator[tuple[str, bytes]]:
        if (entry := state.latest) is None:
            return
        options, sensor_id, now_ms = self._options, state.sensor_id, time.time() * 1000
        topics = get_sensor_topics(options.topic_prefix, sensor_id)
        if options.home_assistant:
            zone = settings.get_sensor_timezone(sensor_id)
            sensor = settings.get_sensor(sensor_id).apply_changes(entry.recorded_at, zone)
            is_calibrated = entry.laeq is not None or sensor.calibration_db is not None
            expiry_s = settings.quiet_s + MAX_POLL_INTERVAL_S
            payload = self._serialize_discovery(
                sensor_id, sensor.label, tuple(entry.tags), is_calibrated, expiry_s
            )
            yield get_discovery_topic(options.discovery_prefix, options.topic_prefix, sensor_id), payload
        yield topics.state, _serialize_json(build_state(entry, find_faults(state, now_ms, settings.quiet_s)))
        yield topics.availability, OFFLINE if is_stale(state, now_ms, settings.quiet_s) else ONLINE

    def _serialize_discovery_uncached(
        self, sensor_id: str, label: str | None, keys: tuple[str, ...], is_calibrated: bool, expiry_s: float
    ) -> bytes:
        prefix = self._options.topic_prefix
        config = build_discovery(
            prefix, sensor_id, label, keys, is_calibrated=is_calibrated, expiry_s=expiry_s
        )
        return _serialize_json(config)

    def _publish_message(self, topic: str, payload: bytes) -> int:
        """Enqueue a retained message unless it is unchanged, and return the number of bytes enqueued."""
        is_unchanged = payload and self._payload_hashes.get(topic) == hash(payload)
        if is_unchanged or not self._outgoing.publish_nowait(topic, payload, retain=True):
            return 0
        if payload:
            self._payload_hashes[topic] = hash(payload)
        else:
            del self._payload_hashes[topic]
        return len(payload)

    def _acquire_lease(self, reader: Reader) -> bool:
        """Return whether this member of the group is the one that publishes."""
        key, arguments = f"{reader.connection.keys.prefix}:results-lease", {"ttl_ms": LEASE_TTL_MS}
        call = ScriptCall("lease", [key], arguments | {"holder": self._lease_holder})
        return bool(reader.connection.run_scripts([call])[0])


def _serialize_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()
