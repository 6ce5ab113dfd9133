"""Evaluates the alert rules on the entries in Redis, in one daemon at a time.

The lease only avoids duplicate work. Alerts are appended exactly once because they are committed atomically
with the state, by a compare-and-set on its revision.
"""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from operator import attrgetter
from pathlib import Path

from sensord.alerts import episodes, inactivity, limit_episodes
from sensord.alerts.journal import OpenAlertJournal
from sensord.alerts.state import (
    DAEMON_STATE_ID,
    RuleState,
    StateTable,
    format_activation_key,
    format_state_key,
)
from sensord.alerts.state_store import AlertStateStore
from sensord.analytics.limits import PeriodLevel, Span, measure_period
from sensord.domain.alert import Alert, close_alert, finalize_alert
from sensord.domain.entry import Entry
from sensord.settings import Settings
from sensord.settings.alert_rules import Rule
from sensord.store.daemons import read_daemon_statuses
from sensord.store.reader import Reader
from sensord.store.retention import resolve_retention
from sensord.store.streams import parse_rows, parse_stream_id

log = logging.getLogger(__name__)

EVALUATOR_LEASE_NAME = "rules"
LEASE_TTL_S = 10
CHECKPOINT_INTERVAL_MS = 10_000  # State that changed no alert can be recomputed, so it is saved rarely.
BACKLOG_DEBOUNCE_MS = 5000  # Replay a backlog after this long without an out-of-order match.
CLOCK_STEP_DEBOUNCE_FACTOR = 5  # Wait longer while the out-of-order segments may be from a stepped clock.
LIMIT_INTERVAL_MS = 15_000  # The minimum interval between two reads of one sensor's pending periods.
TRIM_INTERVAL_S = 60
MAX_SENSORS_PER_POLL = 256
MAX_ROWS_PER_SENSOR = 50
ROUND_ROBIN_SENSORS_PER_POLL = 32


class RuleEvaluator:
    """Poll `evaluate_batch` from one thread."""

    def __init__(
        self,
        reader: Reader,
        store: AlertStateStore,
        settings: Settings,
        is_ingesting: Callable[[], bool],
        journal_path: Path | None = None,
    ) -> None:
        self._reader, self._store, self._is_ingesting = reader, store, is_ingesting
        self._journal, self._states = OpenAlertJournal(store, journal_path), StateTable()
        self._inactivity = inactivity.InactivityMonitor(reader, self._states)
        self._loaded_at_s: dict[str, float] = {}  # Monotonic time at which this process loaded each rule.
        self._activated_at: dict[str, int] = {}  # When any daemon first did. A rule ignores older entries.
        self._saved_alerts: dict[str, Alert] = {}  # The open alerts as of the last commit, by episode ID.
        self._saved_at, self._trimmed_at_s = 0, time.monotonic()
        self._last_seen: dict[str, int] = {}
        self._pending_ids: dict[str, None] = {}  # An ordered set.
        self._round_robin_ids: list[str] = []
        self._ingesting_since_s: float | None = None
        self._logged_warnings: set[str] = set()
        self.apply_settings(settings)

    def apply_settings(self, settings: Settings) -> None:
        """Replace the rules and sensor labels. The next batch reloads the state."""
        self.settings, self._rules = settings, settings.alerts.rules
        keys = map(format_activation_key, self._rules)
        self._loaded_at_s = {key: self._loaded_at_s.get(key, time.monotonic()) for key in keys}
        self._revision: str | None = None

    def evaluate_batch(self) -> bool:
        """Do a bounded amount of work, and return whether more is pending."""
        # Clear both, so that an exception forces a state reload and restarts the grace period.
        revision, self._revision = self._revision, None
        ingesting_since_s, self._ingesting_since_s = self._ingesting_since_s, None
        now_ms = self._acquire_lease()
        if self._is_ingesting():
            self._ingesting_since_s = ingesting_since_s or time.monotonic()
        if now_ms is None:
            return False
        self._enqueue_sensors(include_all=(is_stale := revision != self._store.get_revision()))
        alerts: list[Alert] = []
        has_rule_changes = False
        if is_stale or revision is None:
            revision, has_rule_changes = self._load_state(now_ms)
            alerts += self._close_stateless_episodes(now_ms)
        alerts += self._close_orphaned_episodes(now_ms, include_all=is_stale)
        alerts += self._evaluate_streams()
        alerts += self._evaluate_limits(now_ms)
        alerts += self._replay_backlog(now_ms)
        alerts += self._evaluate_timeouts(now_ms)
        updates = self._list_changed_alerts()
        is_checkpoint_due = self._states.dirty_ids and now_ms - self._saved_at >= CHECKPOINT_INTERVAL_MS
        if alerts or updates or has_rule_changes or is_checkpoint_due or not self._rules:
            revision = self._save_state(revision, alerts, updates, now_ms)
        self._trim_history(now_ms)
        self._revision = revision
        return bool(self._pending_ids)

    def _acquire_lease(self) -> int | None:
        """Return Redis's time, or None if there is nothing to evaluate or another daemon has the lease."""
        if not (self._rules or self._journal.alerts or self._store.has_state()):
            return None
        now_ms = self._store.acquire_lease(EVALUATOR_LEASE_NAME, LEASE_TTL_S)
        self._journal.close_lost_alerts()  # Also without the lease, which a flush hands to any daemon.
        if now_ms is None:
            self._journal.record_open_alerts([])
        return now_ms

    def _load_state(self, now_ms: int) -> tuple[str, bool]:
        """Return the revision, and whether the activation times differ from the stored ones."""
        revision, stored_times, self._states.sensors = self._store.load_state()
        self._activated_at = {
            key: stored_times.get(key, now_ms - round((time.monotonic() - loaded_at_s) * 1000) - 1)
            for key, loaded_at_s in self._loaded_at_s.items()
        }
        # Every open alert is published again, with the current labels.
        self._saved_alerts = {}
        self._states.dirty_ids = {alert.sensor_id for alert in self._iter_open_alerts(self._states.sensors)}
        self._journal.record_open_alerts(self._store.read_open_alerts())
        return revision, self._activated_at != stored_times

    def _save_state(
        self, revision: str, alerts: list[Alert], updates: list[Alert], now_ms: int
    ) -> str | None:
        sensors = {sensor_id: self._states.sensors.get(sensor_id) for sensor_id in self._states.dirty_ids}
        alerts, published_updates = list(map(self._add_label, alerts)), list(map(self._add_label, updates))
        new_revision = self._store.commit_state(
            revision, self._activated_at, sensors, alerts, published_updates
        )
        if new_revision:
            self._states.dirty_ids.clear()
            self._saved_at = now_ms
            self._saved_alerts |= {alert.episode: alert for alert in updates}
            self._journal.update_open_alerts([*alerts, *published_updates])
            for alert in alerts:
                log.info("alert %s: %r", alert.state, alert.message)
                if alert.state == "closed":
                    self._saved_alerts.pop(alert.episode, None)
        return new_revision

    def _add_label(self, alert: Alert) -> Alert:
        label = self.settings.get_sensor(alert.sensor_id).label or ""
        timezone = alert.timezone or self._reader.get_timezone(alert.sensor_id)  # Version 1 has none.
        return finalize_alert(replace(alert, label=label, timezone=timezone))

    def _iter_open_alerts(self, sensor_ids: Iterable[str]) -> Iterator[Alert]:
        for sensor in filter(None, map(self._states.sensors.get, sensor_ids)):
            yield from sensor.iter_open_alerts()

    def _list_changed_alerts(self) -> list[Alert]:
        open_alerts = self._iter_open_alerts(self._states.dirty_ids)
        return [alert for alert in open_alerts if alert != self._saved_alerts.get(alert.episode)]

    def _trim_history(self, now_ms: int) -> None:
        if time.monotonic() - self._trimmed_at_s >= TRIM_INTERVAL_S:
            self._trimmed_at_s = time.monotonic()
            self._store.trim_history(
                now_ms - resolve_retention(self._store.connection, self.settings, 0).summary_ms
            )

    def _enqueue_sensors(self, *, include_all: bool) -> None:
        previous, self._last_seen = self._last_seen, self._reader.get_last_seen_times()
        updated_ids = [s for s in self._last_seen if include_all or self._last_seen[s] != previous.get(s)]
        # An outbox replay adds entries without updating the last-seen time, so also poll round-robin.
        self._round_robin_ids = self._round_robin_ids[ROUND_ROBIN_SENSORS_PER_POLL:] or list(self._last_seen)
        self._pending_ids |= dict.fromkeys(updated_ids + self._round_robin_ids[:ROUND_ROBIN_SENSORS_PER_POLL])

    def _close_stateless_episodes(self, now_ms: int) -> list[Alert]:
        """Close the open alerts whose evaluator state was deleted or evicted."""
        episode_ids = {alert.episode for alert in self._iter_open_alerts(self._states.sensors)}
        stateless = (alert for alert in self._journal.alerts if alert.episode not in episode_ids)
        return [close_alert(alert, "reset", now_ms) for alert in stateless]

    def _close_orphaned_episodes(self, now_ms: int, *, include_all: bool) -> Iterator[Alert]:
        """Close the episodes of removed rules and sensors."""
        sensors = self._states.sensors
        for sensor_id in (
            sensors.keys() - {DAEMON_STATE_ID} - (set() if include_all else self._last_seen.keys())
        ):
            rules = [rule for rule in self._rules if rule.is_applicable_to(sensor_id)]
            if sensor_id not in self._last_seen:  # Only a `quiet_s` rule that lists it still applies.
                rules = [rule for rule in rules if rule.quiet_s and rule.sensors]
            sensor, keys = sensors[sensor_id], set(map(format_state_key, rules))
            for key in sensor.states.keys() - keys:
                yield from episodes.close_episode(
                    self._states.pop_rule_state(sensor_id, key), "removed", now_ms
                )
            for key in sensor.limits.keys() - keys:
                state = self._states.pop_limit_state(sensor_id, key)
                yield from limit_episodes.close_episodes(state, "removed", now_ms)

    def _evaluate_streams(self) -> Iterator[Alert]:
        rules_by_id, cursors = {}, {}
        for sensor_id in list(islice(self._pending_ids, MAX_SENSORS_PER_POLL)):
            del self._pending_ids[sensor_id]
            rules = [rule for rule in self._rules if not rule.quiet_s and rule.is_applicable_to(sensor_id)]
            if rules and sensor_id in self._last_seen:
                rules_by_id[sensor_id], sensor = rules, self._states.sensors.get(sensor_id)
                cursors[sensor_id] = (
                    sensor and sensor.cursor
                ) or f"{min(map(self._get_activation_time, rules))}-0"
        rows_by_id = self._store.read_rows_after(cursors, MAX_ROWS_PER_SENSOR)
        thresholds = self._reader.get_thresholds() if rows_by_id else {}
        timezones = self._reader.get_timezones(list(rows_by_id))
        for sensor_id, rows in rows_by_id.items():
            entries = list(parse_rows(rows, thresholds, timezones[sensor_id]))
            for rule in rules_by_id[sensor_id]:
                yield from self._evaluate_entries(sensor_id, rule, entries)
            self._states.get_sensor_state(sensor_id).cursor = rows[-1][0]
            if len(rows) == MAX_ROWS_PER_SENSOR:
                self._pending_ids[sensor_id] = None

    def _evaluate_entries(self, sensor_id: str, rule: Rule, entries: Sequence[Entry]) -> Iterator[Alert]:
        key, activated_at = format_state_key(rule), self._get_activation_time(rule)
        if rule.period_s:
            limit_state = self._states.get_limit_state(sensor_id, key)
            has_history = bool(limit_state.latest_end)
        else:
            state = self._states.get_rule_state(sensor_id, key)
            has_history = bool(state.window)
        for entry in _sort_between_clock_steps(entries):
            if (written_at := parse_stream_id(entry.identity)[0]) >= activated_at or has_history:
                if rule.period_s:
                    limit_episodes.add_entry(limit_state, rule, entry, written_at)
                else:
                    yield from episodes.process_segment(state, rule, entry, written_at)
                self._warn_if_unmatchable(rule, entry)

    def _evaluate_limits(self, now_ms: int) -> Iterator[Alert]:
        allow_timeouts = self._get_uptime_s() >= inactivity.GRACE_PERIOD_S
        for key, rule in ((format_state_key(rule), rule) for rule in self._rules if rule.period_s):
            for sensor_id, sensor in self._states.sensors.items():
                state = sensor.limits.get(key)
                is_due = state and state.pending and abs(now_ms - state.evaluated_at) >= LIMIT_INTERVAL_MS
                if state and is_due and sensor_id not in self._pending_ids:
                    self._states.get_limit_state(sensor_id, key).evaluated_at = now_ms
                    read_period = partial(self._read_period, sensor_id, rule)
                    yield from limit_episodes.evaluate_periods(
                        state, rule, sensor_id, read_period, now_ms, allow_timeouts=allow_timeouts
                    )

    def _read_period(self, sensor_id: str, rule: Rule, period: Span) -> PeriodLevel:
        points = self._reader.series(sensor_id, *period, rule.step_s, with_tags=False)
        return measure_period(rule, period, points)

    def _replay_backlog(self, now_ms: int) -> list[Alert]:
        """Replay at most one backlog, because each can require reading hours of entries."""
        for sensor_id, rule, state in self._iter_idle_states():
            debounce_ms = BACKLOG_DEBOUNCE_MS * (CLOCK_STEP_DEBOUNCE_FACTOR if state.out_of_order_run else 1)
            if (span := state.late_span) and now_ms - state.late_updated_at >= debounce_ms:
                margin_ms = round(rule.max_gap_s * 1000)
                cursor = parse_stream_id(self._states.get_sensor_state(sensor_id).cursor)
                entries = self._reader.entries(sensor_id, span[0] - margin_ms, span[1] + margin_ms)
                evaluated_entries = (entry for entry in entries if parse_stream_id(entry.identity) <= cursor)
                return episodes.replay_late_segments(state, rule, evaluated_entries, now_ms)
        return []

    def _evaluate_timeouts(self, now_ms: int) -> Iterator[Alert]:
        """Apply `max_gap_s` and `quiet_s`, unless an outage of a daemon could explain the missing data."""
        if (uptime_s := self._get_uptime_s()) < 0:
            return
        for sensor_id, rule, state in self._iter_idle_states():
            is_timed_out = state.open_alert and now_ms - state.updated_at > rule.max_gap_s * 1000
            if is_timed_out and uptime_s >= min(inactivity.GRACE_PERIOD_S, rule.max_gap_s):
                yield from episodes.close_episode(state, "no_data", now_ms)
                self._states.dirty_ids.add(sensor_id)
        settings, quiet_rules = self.settings, [rule for rule in self._rules if rule.quiet_s]
        statuses = read_daemon_statuses(self._store.connection) if settings.group and quiet_rules else []
        members = [status for status in statuses if status.group == settings.group]
        heartbeat_age_ms = max((now_ms - member.reported_at for member in members), default=0)
        now_ms = round(time.time() * 1000)  # The daemons' clocks set `received_at`, and Redis's may differ.
        yield from self._inactivity.evaluate_daemons(settings, members, now_ms)
        for member in members:
            uptime_s = min(
                uptime_s, 0 if member.error else (now_ms - (member.ingesting_since or now_ms)) / 1000
            )
        for rule in quiet_rules:
            activated_at = self._get_activation_time(rule)
            yield from self._inactivity.evaluate_sensors(
                settings,
                rule,
                self._last_seen,
                activated_at,
                now_ms,
                uptime_s=uptime_s,
                heartbeat_age_ms=heartbeat_age_ms,
            )

    def _get_uptime_s(self) -> float:
        """Return how long this daemon has been ingesting, or -1 if it is not."""
        return -1 if self._ingesting_since_s is None else time.monotonic() - self._ingesting_since_s

    def _get_activation_time(self, rule: Rule) -> int:
        return self._activated_at[format_activation_key(rule)]

    def _iter_idle_states(self) -> Iterator[tuple[str, Rule, RuleState]]:
        """Yield the states of segment rules, for sensors that have no pending entries."""
        for key, rule in ((format_state_key(rule), rule) for rule in self._rules if not rule.quiet_s):
            for sensor_id, sensor in self._states.sensors.items():
                if key in sensor.states and sensor_id not in self._pending_ids:
                    yield sensor_id, rule, sensor.states[key]

    def _warn_if_unmatchable(self, rule: Rule, entry: Entry) -> None:
        if rule.tag and not rule.find_tag_key(entry.tags):
            cause = f"the model {entry.model} has no tag {rule.tag!r}"
        elif rule.above_db is not None and entry.laeq is None and "silent" not in entry.flags:
            cause = f"sensor {entry.sensor_id!r} has no calibration_db, which above_db requires"
        else:
            return
        if (warning := f"the rule {rule.name!r} cannot match: {cause}") not in self._logged_warnings:
            self._logged_warnings.add(warning)
            log.warning("%s", warning)


def _sort_between_clock_steps(entries: Sequence[Entry]) -> list[Entry]:
    """Sort by recording time, but keep the order of arrival across a step that no backlog explains."""
    runs: list[list[Entry]] = []
    for entry in entries:
        if not runs or runs[-1][-1].recorded_at - entry.recorded_at > episodes.MAX_BACKLOG_AGE_MS:
            runs.append([])
        runs[-1].append(entry)
    return [entry for run in runs for entry in sorted(run, key=attrgetter("recorded_at"))]
