"""Reads sensors' current states from their latest entries and state hashes."""

import json
from collections.abc import Mapping
from dataclasses import replace

from sensord.analytics.gaps import count_gaps
from sensord.analytics.health import SensorState
from sensord.analytics.sums import Thresholds
from sensord.store import streams
from sensord.store.connection import RedisConnection, execute_ignoring_wrong_type


def read_sensor_states(
    connection: RedisConnection,
    last_seen_ms: Mapping[str, int],
    thresholds: Thresholds,
    quiet_cutoff_ms: float,
) -> list[SensorState]:
    """Return the state of each sensor in `last_seen_ms`, in one round trip."""
    keys, states = connection.keys, []
    with connection.use_pipeline() as pipeline:
        for sensor_id in last_seen_ms:
            pipeline.hgetall(keys.get_latest_key(sensor_id)).hgetall(keys.get_state_key(sensor_id))
        replies = execute_ignoring_wrong_type(pipeline, {})
    for sensor_id, entry_fields, fields in zip(last_seen_ms, replies[::2], replies[1::2], strict=True):
        zone, seen_ms = fields.get("zone") or fields.get("timezone", "UTC"), last_seen_ms[sensor_id]
        latest = next(streams.parse_rows([("", entry_fields)], thresholds, zone), None)
        state = SensorState(sensor_id, seen_ms, latest, zone, seen_ms < quiet_cutoff_ms, *count_gaps(fields))
        states.append(_apply_clock_step(state, fields, thresholds))
    return states


def _apply_clock_step(state: SensorState, fields: Mapping[str, str], thresholds: Thresholds) -> SensorState:
    """If the sensor's clock stepped back, replace its latest entry with the last one received."""
    if not state.latest or not fields.get("stepped_back", "").startswith("["):
        return state
    values = json.loads(fields["stepped_back"])
    row = "", dict(zip(values[::2], values[1::2], strict=True))
    entry = next(streams.parse_rows([row], thresholds, state.timezone), state.latest)
    return replace(state, latest=entry, clock_step_ms=entry.recorded_at - state.latest.recorded_at)
