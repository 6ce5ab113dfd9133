"""Broker checks, on a separate connection that consumes none of the daemon's messages."""

import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from sensord.audio.decode import decode
from sensord.doctor.finding import Finding
from sensord.ingest.message import Message, Segment, build_rejection, parse_message
from sensord.ingest.metadata import resolve_time_and_position
from sensord.ingest.results import decode_results
from sensord.mqtt.transient_client import TransientClient
from sensord.settings import CLIENT_ID_FILE, Settings
from sensord.subscriber.chunks import convert_to_chunk
from sensord.subscriber.service import DROPPED_COUNT_TOPIC
from sensord.util.errors import SegmentRejectedError
from sensord.util.formatting import format_count, format_duration, format_size

VERSION_TOPIC = "$SYS/broker/version"
SYS_TOPIC_TIMEOUT_S = 1.0
CONFIG_REMEDY = "use the settings in deploy/mosquitto/sensord.conf"
ACL_REMEDY = "grant this user read access in the broker's ACL"
LONG_SEGMENT_BYTES = 120 * 48_000 * 2
DEFAULT_QUEUE_MESSAGES = 1000
DEPLOYED_QUEUE_MESSAGES, DEPLOYED_QUEUE_BYTES = 1_000_000, 2_000_000_000
MAX_EXAMPLE_COUNT = 20
DEFAULT_SEGMENT_S = 10
FLAG_REMEDIES = {
    "clock": "set the sensor's clock",
    "silent": "check the microphone",
    "clipped": "lower the microphone's gain",
    "dropout": "check the sensor's audio buffers",
    "truncated": "check how the sensor writes its files",
}


@dataclass
class TrafficStats:
    """Totals of the messages received in `duration_s` seconds."""

    duration_s: float
    message_count: int = 0
    segment_count: float = 0  # A PCM chunk is a fraction of one.
    payload_bytes: int = 0
    qos0_count: int = 0
    rejection_count: int = 0
    sensor_ids: set[str] = field(default_factory=set)


def check_broker(settings: Settings) -> Iterator[Finding]:
    """Connect with the daemon's session expiry, and check the CONNACK properties and the $SYS topics."""
    requested_s, sys_values = settings.session_expiry_s, {}
    with closing(TransientClient(settings, requested_s)) as connection:
        connection.client.on_message = lambda _client, _data, message: sys_values.update(
            {message.topic: message.payload.decode(errors="replace")}
        )
        connection.subscribe_filters([VERSION_TOPIC, DROPPED_COUNT_TOPIC])
        connection.wait_until(lambda: len(sys_values) == 2, SYS_TOPIC_TIMEOUT_S)
    connack = connection.connack_properties
    yield Finding("ok", f"{sys_values.get(VERSION_TOPIC, 'broker')} at {settings.mqtt_url} supports MQTT 5")
    if getattr(connack, "MaximumQoS", 1) < 1:
        yield Finding("fail", "only QoS 0 is allowed, so any outage loses audio", "set max_qos to 1 or 2")
    if settings.group and not getattr(connack, "SharedSubscriptionAvailable", 1):
        yield Finding("fail", "shared subscriptions are unavailable", "enable them, or unset group")
    if (expiry_s := getattr(connack, "SessionExpiryInterval", requested_s)) < requested_s:
        message = f"a disconnected daemon's backlog expires after {format_duration(expiry_s)}"
        yield Finding("warn", message, "raise the broker's session expiry limit to session_days")
    if (max_bytes := getattr(connack, "MaximumPacketSize", LONG_SEGMENT_BYTES)) < LONG_SEGMENT_BYTES:
        yield Finding("warn", f"messages over {format_size(max_bytes)} cause a disconnect", CONFIG_REMEDY)
    if (dropped_count := sys_values.get(DROPPED_COUNT_TOPIC)) is None:
        remedy = f"on Mosquitto, let this user read {DROPPED_COUNT_TOPIC}; otherwise use the broker's metrics"
        yield Finding("warn", "the dropped message count is unreadable, so the daemon omits it", remedy)
    elif dropped_count == "0":
        yield Finding("ok", "no messages dropped since startup")
    else:
        yield Finding("warn", f"full queues dropped {dropped_count} messages since startup", CONFIG_REMEDY)


def check_live_messages(settings: Settings, traffic: TrafficStats) -> Iterator[Finding]:
    """Parse and decode copies of live messages for `traffic.duration_s`, and count them in `traffic`."""
    if not (settings.state_dir / CLIENT_ID_FILE).exists():
        message = f"no daemon has run in {settings.state_dir}, so listening could consume spooled audio"
        yield Finding("fail", message, "start `sensord run` once, and pass the same settings to this command")
        return
    pending: list[Any] = []
    reported_keys: set[object] = set()
    filters = sorted({input_settings.topic_filter for input_settings in settings.inputs})
    with closing(TransientClient(settings)) as connection:
        connection.client.on_message = lambda _client, _data, message: pending.append(message)
        # Not a shared subscription even with `group` set, because that would divert the members' messages.
        if refused := connection.subscribe_filters(filters):
            yield Finding("fail", f"subscription to {', '.join(refused)} refused", ACL_REMEDY)
            return
        deadline = time.monotonic() + traffic.duration_s
        while (timeout_s := deadline - time.monotonic()) > 0:
            if connection.wait_until(lambda: pending, timeout_s) and not (packet := pending.pop(0)).retain:
                key, finding = _inspect_message(packet, settings, traffic)
                max_count = MAX_EXAMPLE_COUNT * (1 if finding.severity == "ok" else 2)
                if key not in reported_keys and len(reported_keys) < max_count:
                    reported_keys.add(key)
                    yield finding
    if traffic.message_count:
        yield from _summarize_traffic(traffic)
    else:
        message = f"no messages on {', '.join(filters)} in {traffic.duration_s:g} s"
        yield Finding("warn", message, f"compare the sensors' topic with [[inputs]], and {ACL_REMEDY}")


def _inspect_message(packet: Any, settings: Settings, traffic: TrafficStats) -> tuple[object, Finding]:
    """Return a key that is equal for duplicate findings, and the finding."""
    properties, now_ms = dict(getattr(packet.properties, "UserProperty", ())), round(time.time() * 1000)
    traffic.message_count += 1
    traffic.payload_bytes += len(packet.payload)
    traffic.qos0_count += packet.qos == 0
    message = Message(packet.topic, packet.payload, properties, now_ms)
    try:
        segment = parse_message(message, settings.inputs)
        duration_s, audio_flags, description = _inspect_payload(segment, traffic)
    except SegmentRejectedError as error:
        traffic.rejection_count += 1
        topic = build_rejection(message, error, settings.inputs).topic
        return (topic, error.reason), Finding("warn", f"{topic!r} is rejected ({error.reason})", error.detail)
    sensor_id = segment.sensor_id
    traffic.sensor_ids.add(sensor_id)
    resolved = resolve_time_and_position(segment.metadata, sensor_id, now_ms, duration_s, settings)
    flags, context = audio_flags + resolved.flags, resolved.context
    details = [
        f"{duration_s:.1f} s {description} in {format_size(len(packet.payload))}",
        f"started {format_duration((now_ms - resolved.recorded_at) / 1000)} ago in {resolved.timezone}",
        "no position" if context.latitude is None else f"at {context.latitude}, {context.longitude}",
        *(f"flagged {flag}" for flag in flags),
    ]
    remedy = "; ".join(FLAG_REMEDIES[flag] for flag in flags if flag in FLAG_REMEDIES)
    finding = Finding("warn" if remedy else "ok", f"sensor {sensor_id!r}: {', '.join(details)}", remedy)
    return (sensor_id, flags), finding


def _inspect_payload(segment: Segment, traffic: TrafficStats) -> tuple[float, tuple[str, ...], str]:
    """Return the payload's duration in seconds, its flags and a description."""
    if chunk := convert_to_chunk(segment):
        traffic.segment_count += chunk.duration_s / DEFAULT_SEGMENT_S
        return chunk.duration_s, (), "of PCM, to be joined,"
    traffic.segment_count += 1
    if segment.is_results:
        results = decode_results(segment.audio)
        return results.duration_s, results.flags, "of results"
    audio = decode(segment.audio, segment.metadata.pcm_format)
    return audio.duration_s, audio.flags, f"at {audio.sample_rate} Hz"


def _summarize_traffic(traffic: TrafficStats) -> Iterator[Finding]:
    messages_per_s = traffic.message_count / traffic.duration_s
    bytes_per_s = traffic.payload_bytes / traffic.duration_s
    sensors = format_count(len(traffic.sensor_ids), "sensor")
    totals = f"{format_count(traffic.message_count, 'message')} from {sensors}"
    throughput = f"{messages_per_s:.2f} messages and {format_size(bytes_per_s)} per second"
    yield Finding("ok", f"{totals}, {traffic.rejection_count} rejected: {throughput}")
    # MQTT cannot query the broker's queue limits, so report the two known configurations.
    deployed_s = min(DEPLOYED_QUEUE_MESSAGES / messages_per_s, DEPLOYED_QUEUE_BYTES / max(bytes_per_s, 1))
    yield Finding(
        "ok",
        f"the broker's queue covers {format_duration(DEFAULT_QUEUE_MESSAGES / messages_per_s)} of downtime "
        f"with Mosquitto's defaults, and {format_duration(deployed_s)} with deploy/mosquitto/sensord.conf; "
        f"one hour requires {format_size(bytes_per_s * 3600)}",
    )
    if traffic.qos0_count:
        message = f"{traffic.qos0_count} arrived at QoS 0, which is not queued for an offline or busy daemon"
        yield Finding("warn", message, f"publish at QoS 1, or {CONFIG_REMEDY}")
