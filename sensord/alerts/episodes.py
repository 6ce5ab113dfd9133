"""The episode state machine for one segment rule on one sensor. No I/O. Times are Unix milliseconds."""

import uuid
from bisect import insort
from collections.abc import Iterable
from dataclasses import replace
from operator import attrgetter
from typing import Any

from sensord.alerts.state import EvaluatedSegment, OutOfOrderRun, RuleMatch, RuleState
from sensord.analytics.limits import Span, find_max
from sensord.domain.alert import Alert, AlertKind, CloseReason, close_alert, finalize_alert
from sensord.domain.entry import DEFAULT_THRESHOLD, LEVEL_FIELDS, Entry
from sensord.domain.timezones import DAY_MS, parse_timezone, to_local_time
from sensord.settings.alert_rules import Rule

LATE_THRESHOLD_MS = 300_000
MAX_CLOSED_SPAN_COUNT = 100
# Old segments indicate a clock step if they keep arriving in real time, or are too old for a backlog.
CLOCK_STEP_SEGMENT_COUNT = 3
CLOCK_STEP_MIN_ELAPSED_MS = 15_000
CLOCK_STEP_RATE_TOLERANCE = 0.25
MAX_BACKLOG_AGE_MS = 30 * DAY_MS
_MAXIMUM_FIELDS = ("probability", *LEVEL_FIELDS)


def is_evaluable(rule: Rule, entry: Entry) -> bool:
    """Return whether the entry is evidence for or against the rule.

    Silence indicates a microphone fault, so it must not close an episode.
    """
    if "silent" in entry.flags or "imported" in entry.flags:
        return False
    return entry.counts_in_levels or (rule.limit is None and not rule.has_schedule)


def match_rule(rule: Rule, entry: Entry) -> RuleMatch | None:
    """Return the entry's measurements if it meets every condition of the rule, otherwise None."""
    key = rule.find_tag_key(entry.tags)
    threshold = rule.threshold or entry.thresholds.get(key or "", DEFAULT_THRESHOLD)
    if not is_evaluable(rule, entry) or (rule.tag and (key is None or entry.tags[key] < threshold)):
        return None
    for limit, field_name in ((rule.above_db, rule.level), (rule.above_dbfs, f"{rule.level}_dbfs")):
        if limit is not None and ((level := getattr(entry, field_name)) is None or level <= limit):
            return None
    if rule.has_schedule and not rule.is_active_at(
        to_local_time(entry.recorded_at, parse_timezone(entry.timezone))
    ):
        return None
    levels = entry.laeq, entry.laeq_dbfs, entry.lamax, entry.lamax_dbfs
    return RuleMatch(key or "", entry.tags[key] if key else None, *levels)


def process_segment(state: RuleState, rule: Rule, entry: Entry, now_ms: int) -> list[Alert]:
    """Add a segment to the sliding window. An episode opens at `rule.count` matches and closes at zero."""
    if not is_evaluable(rule, entry):
        return []
    start, end = entry.recorded_at, entry.recorded_at + entry.duration_ms
    window, max_gap_ms, alerts = state.window, rule.max_gap_s * 1000, []
    predates_window = window and window[0].start - start > (
        0 if len(window) >= rule.window_size else max_gap_ms
    )
    if predates_window and _detect_clock_step(state, entry):
        alerts += close_episode(state, "clock", now_ms)
        # The sensor will pass through these times again.
        state.closed_spans = [span for span in state.closed_spans if span[0] < start]
        state.late_span, predates_window = None, False
        window.clear()
    elif window and start - window[-1].end > max_gap_ms:
        alerts += close_episode(state, "no_data", now_ms)
        window.clear()
    if (match := match_rule(rule, entry)) and _has_closed_span_in(state, start, start + 1):
        match = None
    is_in_open_episode = state.open_alert and state.open_alert.started_at <= start
    if match and window and start < window[-1].start and not is_in_open_episode:
        late_start, late_end = state.late_span or (start, end)
        state.late_span, state.late_updated_at = (min(late_start, start), max(late_end, end)), now_ms
    segment = EvaluatedSegment(start, end, match)
    if state.open_alert and is_in_open_episode:
        state.open_alert = _merge_matches(state.open_alert, rule, [segment])
    if predates_window:
        return alerts
    state.updated_at, state.out_of_order_run = now_ms, None
    insort(window, segment, key=attrgetter("start"))
    del window[: -rule.window_size]
    matches = [item for item in window if item.match]
    if state.open_alert and not matches:
        alerts += close_episode(state, "ended", now_ms)
    elif not state.open_alert and len(matches) >= rule.count:
        alert = create_open_alert(rule, "sound", entry.sensor_id, matches[0].start, entry.timezone)
        state.open_alert = _merge_matches(
            replace(alert, late=now_ms - end > LATE_THRESHOLD_MS), rule, matches
        )
        alerts.append(finalize_alert(state.open_alert))
    return alerts


def replay_late_segments(state: RuleState, rule: Rule, entries: Iterable[Entry], now_ms: int) -> list[Alert]:
    """Return alerts for unreported episodes in `state.late_span`, given the sorted entries around it."""
    (late_start, late_end), state.late_span = state.late_span or (0, 0), None
    replay, alerts = RuleState(), []

    def is_unreported(start: int, end: int) -> bool:
        if state.open_alert and state.open_alert.started_at < end:
            return False
        return start < late_end and late_start < end and not _has_closed_span_in(state, start, end)

    def report_closed_episodes(replay_alerts: list[Alert]) -> None:
        for alert in replay_alerts:
            if alert.state == "closed" and is_unreported(alert.started_at, replay.closed_spans[-1][1]):
                alerts.extend([finalize_alert(replace(alert, state="open", reason="")), alert])
                _mark_reported(state, replay.closed_spans[-1])

    for entry in entries:
        report_closed_episodes(process_segment(replay, rule, entry, now_ms))
    if not replay.open_alert or replay.window[-1].start < state.window[-1].start:
        report_closed_episodes(close_episode(replay, "no_data", now_ms))
    elif is_unreported(replay.open_alert.started_at, replay.window[-1].end):
        state.open_alert = replay.open_alert
        alerts.append(finalize_alert(state.open_alert))
    return alerts


def close_episode(state: RuleState, reason: CloseReason, now_ms: int) -> list[Alert]:
    """Close the open episode and return its alert, or return an empty list if none is open."""
    alert, state.open_alert = state.open_alert, None
    if alert is None:
        return []
    if state.window:
        latest = state.window[-1]
        _mark_reported(state, (alert.started_at, latest.end if latest.match else latest.start))
    return [close_alert(alert, reason, now_ms)]


def create_open_alert(rule: Rule, kind: AlertKind, sensor_id: str, started_at: int, timezone: str) -> Alert:
    return Alert(
        episode=uuid.uuid4().hex[:16],
        state="open",
        kind=kind,
        rule=rule.name,
        sensor_id=sensor_id,
        started_at=started_at,
        timezone=timezone,
    )


def describe_limit(alert: Alert, rule: Rule) -> Alert:
    """Return the alert with the rule's quantity and limit, and that quantity's maximum as `level`."""
    # A rule without a limit reports dB SPL where the sensor is calibrated.
    unit = rule.unit if rule.limit is not None else "dBFS" if alert.laeq is None else "dB"
    level = getattr(alert, _get_level_field(rule.level, unit))
    return replace(
        alert, quantity=rule.level, unit=unit, limit=rule.limit, period_s=rule.period_s, level=level
    )


def record_closed_span(spans: list[Span], span: Span) -> None:
    """Insert `span` into the bounded, sorted list of the episodes that were reported."""
    insort(spans, span)
    if len(spans) > MAX_CLOSED_SPAN_COUNT:
        # Merge the two oldest spans instead of dropping one, so that no episode is reported twice.
        spans[:2] = [(spans[0][0], max(spans[0][1], spans[1][1]))]


def _detect_clock_step(state: RuleState, entry: Entry) -> bool:
    """Count a segment that predates the window, and return whether the run of them indicates a clock step."""
    first = state.out_of_order_run or OutOfOrderRun(entry.received_at, entry.recorded_at, 0)
    elapsed_ms, advance_ms = entry.received_at - first.received_at, entry.recorded_at - first.recorded_at
    is_too_old = state.window[0].start - entry.recorded_at > MAX_BACKLOG_AGE_MS
    is_real_time = abs(advance_ms - elapsed_ms) <= CLOCK_STEP_RATE_TOLERANCE * elapsed_ms
    if not (is_real_time or is_too_old):
        state.out_of_order_run = OutOfOrderRun(entry.received_at, entry.recorded_at, 1)
        return False
    state.out_of_order_run = first._replace(segment_count=first.segment_count + 1)
    is_sustained = is_too_old or elapsed_ms >= CLOCK_STEP_MIN_ELAPSED_MS
    return is_sustained and state.out_of_order_run.segment_count >= CLOCK_STEP_SEGMENT_COUNT


def _mark_reported(state: RuleState, span: Span) -> None:
    record_closed_span(state.closed_spans, span)
    state.window[:] = [s._replace(match=None) if span[0] <= s.start < span[1] else s for s in state.window]


def _has_closed_span_in(state: RuleState, start: int, end: int) -> bool:
    return any(opened_at < end and start < closed_at for opened_at, closed_at in state.closed_spans)


def _merge_matches(alert: Alert, rule: Rule, segments: Iterable[EvaluatedSegment]) -> Alert:
    for _, end, match in segments:
        if match is None:
            continue
        maxima: dict[str, Any] = {
            name: find_max([getattr(alert, name), getattr(match, name)]) for name in _MAXIMUM_FIELDS
        }
        alert = describe_limit(replace(alert, tag=match.tag, **maxima), rule)
        if end >= (alert.ended_at or end):
            current_level = getattr(match, _get_level_field(alert.quantity, alert.unit))
            alert = replace(alert, ended_at=end, current_level=current_level)
    return alert


def _get_level_field(quantity: str, unit: str) -> str:
    return quantity if unit == "dB" else f"{quantity}_dbfs"
