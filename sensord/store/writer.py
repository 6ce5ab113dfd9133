"""Idempotent writes of entries and rejections to Redis."""

import json
import logging
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import chain, compress
from typing import Any

import xxhash

from sensord.domain.entry import DEFAULT_THRESHOLD, Entry, Outcome, Rejection
from sensord.domain.entry_details import Interval
from sensord.domain.timezones import DAY_MS
from sensord.settings import Settings
from sensord.store.connection import RedisConnection, ScriptCall, StoreUnavailable
from sensord.store.coverage import CoveragePredictor
from sensord.store.entry_call import build_entry_call
from sensord.store.keys import SCHEMA_VERSION
from sensord.store.rejections import MAX_REJECTION_COUNT
from sensord.store.retention import publish_retention, resolve_retention
from sensord.store.sweep import sweep_expired_data

log = logging.getLogger(__name__)

WRITTEN, COVERAGE_MISMATCH = 1, 2  # The scripts' statuses. 0 is a duplicate.
MAX_BATCH_SIZE = 256
MAX_REJECTION_FIELD_LENGTH = 1000
REJECTION_FIELDS = ("sensor_id", "topic", "reason", "detail", "received_at")
MARKER_BUCKET_COUNT = 1024
# The commands that the scripts run after their first write, with placeholder arguments for the ACL check.
ACL_CHECKED_COMMANDS = (
    ("HGET", "f"), ("HSET", "f", "v"), ("HDEL", "f"), ("ZADD", "0", "m"), ("PEXPIRE", "1"), ("DEL",),
)  # fmt: skip


class Writer(AbstractContextManager["Writer"]):
    """A thread-safe writer. Its methods raise StoreUnavailable while Redis refuses writes."""

    def __init__(self, settings: Settings) -> None:
        self._connection = RedisConnection(settings)
        self._keys = self._connection.keys
        self._settings = settings
        self._marker_days = settings.session_days + 1
        self._thresholds_json_by_model: dict[str, str] = {}
        self._accepted_sensor_ids = set(settings.sensors)
        self._coverage = CoveragePredictor()
        self._is_initialized = False

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection."""
        self._connection.close()

    def initialize_schema(self) -> None:
        """Check the stored schema version and the user's ACL permissions, and store the version."""
        self._connection.check_schema()
        arguments = {"version": str(SCHEMA_VERSION), "commands": ACL_CHECKED_COMMANDS}
        self._connection.run_scripts([ScriptCall("initialize_schema", [self._keys.schema], arguments)])

    def write_outcomes(self, outcomes: Sequence[Outcome]) -> list[bool]:
        """Write the outcomes, and return for each one True if it was new or False if it was a duplicate.

        An entry with the flag "imported" is also a duplicate if other entries cover all of its time.
        """
        try:
            if not self._is_initialized:
                self.initialize_schema()
                publish_retention(self._connection, self._settings)
                self._retention = resolve_retention(self._connection, self._settings, self._marker_days)
                self._is_initialized = True
            batches = (outcomes[i : i + MAX_BATCH_SIZE] for i in range(0, len(outcomes), MAX_BATCH_SIZE))
            return [is_new for batch in batches for is_new in self._write_batch(batch)]
        except StoreUnavailable:
            self._is_initialized = False  # Redis may restart empty, or fail over to another server.
            raise

    def sweep_expired_data(self, record_heartbeat: Callable[[], None] = lambda: None) -> None:
        """Delete the data that is past its retention. This also works when Redis is out of memory."""
        self._connection.check_schema()
        self._retention = resolve_retention(self._connection, self._settings, self._marker_days)
        sweep_expired_data(self._connection, self._retention, record_heartbeat)

    def _write_batch(self, outcomes: Sequence[Outcome]) -> list[bool]:
        outcomes = self._enforce_sensor_limit(outcomes)
        shared_calls = self._build_shared_calls(
            [outcome for outcome in outcomes if isinstance(outcome, Entry)]
        )
        results = [False] * len(outcomes)
        # By index: the coverage that Redis reported for an entry whose predicted coverage was wrong.
        pending: dict[int, list[Interval] | None] = dict.fromkeys(range(len(outcomes)))
        while pending:
            calls = [self._build_outcome_call(outcomes[index], covered) for index, covered in pending.items()]
            replies = self._run_scripts([*shared_calls, *calls])
            indices, pending, shared_calls = list(pending), {}, []
            for index, (status, _, *edges) in zip(indices, replies[-len(calls) :], strict=True):
                results[index] = status == WRITTEN
                if status == COVERAGE_MISMATCH:
                    pending[index] = list(zip(edges[0][::2], edges[0][1::2], strict=True))
                    self._coverage.discard_sensor(outcomes[index].sensor_id)
        return results

    def _run_scripts(self, calls: Sequence[ScriptCall]) -> list[Any]:
        replies = self._connection.run_scripts(calls)
        for key in chain.from_iterable(reply[1] for reply in replies):
            log.warning("a Redis key had the wrong type, and was renamed to %r", key)
        return replies

    def _enforce_sensor_limit(self, outcomes: Sequence[Outcome]) -> Sequence[Outcome]:
        """Replace the entries of new sensors beyond `max_sensors` with rejections."""
        limit, accepted_ids = self._settings.max_sensors, self._accepted_sensor_ids
        new_sensors = {
            outcome.sensor_id: str(outcome.received_at)
            for outcome in outcomes
            if isinstance(outcome, Entry) and outcome.sensor_id not in accepted_ids
        }
        if not new_sensors:
            return outcomes
        arguments = {"limit": limit, "sensors": list(new_sensors.items())}
        [(statuses, _)] = self._run_scripts([ScriptCall("add_sensors", [self._keys.sensors], arguments)])
        accepted_ids.update(compress(new_sensors, statuses))
        detail = f"Redis has max_sensors = {limit} sensors: increase it, or list this sensor in the settings"
        return [
            _reject_entry(outcome, "too_many_sensors", detail)
            if isinstance(outcome, Entry) and outcome.sensor_id not in accepted_ids
            else outcome
            for outcome in outcomes
        ]

    def _build_shared_calls(self, entries: Sequence[Entry]) -> list[ScriptCall]:
        if not entries:
            return []
        last_seen = chain.from_iterable((str(_get_last_seen_ms(entry)), entry.sensor_id) for entry in entries)
        calls = [ScriptCall.from_command(self._keys.sensors, "zset", "ZADD", "GT", *last_seen)]
        if imported := {
            entry.sensor_id: str(entry.received_at) for entry in entries if "imported" in entry.flags
        }:
            first_seen = chain.from_iterable((time_ms, sensor_id) for sensor_id, time_ms in imported.items())
            calls.insert(0, ScriptCall.from_command(self._keys.sensors, "zset", "ZADD", "NX", *first_seen))
        for model, entry in {entry.model: entry for entry in entries}.items():
            if model not in self._thresholds_json_by_model:
                thresholds = {tag: entry.thresholds.get(tag, DEFAULT_THRESHOLD) for tag in entry.tags}
                self._thresholds_json_by_model[model] = json.dumps(thresholds)
            thresholds_json = self._thresholds_json_by_model[model]
            calls.append(ScriptCall.from_command(self._keys.models, "hash", "HSETNX", model, thresholds_json))
        return calls

    def _build_outcome_call(self, outcome: Outcome, reported_coverage: list[Interval] | None) -> ScriptCall:
        if isinstance(outcome, Rejection):
            return self._build_rejection_call(outcome)
        shared_arguments = {
            "marker": self._build_marker(outcome.identity, outcome.received_at),
            "entry_ttl_ms": str(self._retention.entry_ms),
            "summary_ttl_ms": str(self._retention.summary_ms),
            "event_ttl_ms": str(min(self._retention.event_ms, self._retention.summary_ms)),
            "sensor_ttl_ms": str(self._retention.sensor_ms),
            "max_backlog_ms": self._settings.session_days * DAY_MS,
            "quiet_ms": self._settings.quiet_s * 1000,
        }
        try:
            covered = self._coverage.claim_time(outcome, reported_coverage or ())
            return build_entry_call(outcome, covered, self._keys, shared_arguments)
        except (ArithmeticError, LookupError, ValueError, struct.error) as error:
            # Reject it, because it would fail on every retry and block all later outcomes.
            log.exception("cannot serialize an entry of sensor %r", outcome.sensor_id)
            return self._build_rejection_call(_reject_entry(outcome, "internal_error", repr(error)))

    def _build_rejection_call(self, rejection: Rejection) -> ScriptCall:
        fields = {key: str(getattr(rejection, key))[:MAX_REJECTION_FIELD_LENGTH] for key in REJECTION_FIELDS}
        arguments = {
            "fields": list(chain.from_iterable(fields.items())),
            "marker": self._build_marker(f"{rejection.topic}\0{rejection.identity}", rejection.received_at),
            "max_length": str(MAX_REJECTION_COUNT),
        }
        markers_key = self._keys.get_colocated_key(self._keys.rejected, "seen")
        return ScriptCall("rejection", [self._keys.rejected, markers_key], arguments)

    def _build_marker(self, identity: str, received_at: int) -> dict[str, object]:
        digest = xxhash.xxh3_128_digest(identity.encode(errors="backslashreplace"))
        return {
            "bucket": str(int.from_bytes(digest[8:]) % MARKER_BUCKET_COUNT),
            "digest": digest[:8],
            "received_at": received_at,
            "retention_days": self._marker_days,
            "ttl_ms": str(self._retention.sensor_ms),
        }


def _get_last_seen_ms(entry: Entry) -> int:
    """An import shows only that the sensor was working when it recorded."""
    return min(entry.received_at, entry.recorded_at) if "imported" in entry.flags else entry.received_at


def _reject_entry(entry: Entry, reason: str, detail: str) -> Rejection:
    return Rejection(
        sensor_id=entry.sensor_id,
        topic="",
        reason=reason,
        detail=detail,
        received_at=entry.received_at,
        identity=entry.identity,
    )
