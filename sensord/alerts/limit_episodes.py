"""The episode state machine for one limit rule on one sensor. No I/O. Times are Unix milliseconds.

An episode is a run of consecutive periods that exceed the limit. The episodes do not depend on the order of
delivery: levels come from the stored sums, adjacent periods are decided in order, and a period is decided
only when it is complete, or when more audio could no longer bring it under the limit.
"""

from collections.abc import Callable
from dataclasses import replace

from sensord.alerts.episodes import LATE_THRESHOLD_MS, create_open_alert, describe_limit, record_closed_span
from sensord.alerts.state import LimitEpisode, LimitState, PendingPeriod
from sensord.analytics.limits import (
    Assessment,
    PeriodLevel,
    Span,
    assess_period,
    find_max,
    find_period,
    iter_periods,
)
from sensord.domain.alert import Alert, CloseReason, close_alert, finalize_alert
from sensord.domain.entry import Entry
from sensord.domain.timezones import parse_timezone
from sensord.settings.alert_rules import Rule

GAP_TIMEOUT_MS = 30_000  # How long a period with a gap waits for more audio, once later audio has arrived.
FULL_COVERAGE = 0.99999


def add_entry(state: LimitState, rule: Rule, entry: Entry, now_ms: int) -> None:
    """Mark the periods that the entry overlaps as pending."""
    if "imported" in entry.flags or "time_unknown" in entry.flags:
        return
    state.timezone, state.latest_end = entry.timezone, entry.recorded_at + entry.duration_ms
    zone = parse_timezone(entry.timezone)
    for start, end in iter_periods(rule, entry.recorded_at, state.latest_end, zone):
        is_first_entry = start not in state.pending or not state.pending[start].has_entry
        state.pending[start] = PendingPeriod(end, now_ms, has_entry=True)
        # The episode may have started in the previous period, whose audio can still arrive.
        if is_first_entry and (previous := find_period(rule, start - 1, zone)):
            state.pending.setdefault(previous[0], PendingPeriod(previous[1], now_ms, has_entry=False))


def evaluate_periods(
    state: LimitState,
    rule: Rule,
    sensor_id: str,
    read_period: Callable[[Span], PeriodLevel],
    now_ms: int,
    *,
    allow_timeouts: bool = True,
) -> list[Alert]:
    """Decide the pending periods in order, and return the resulting alerts."""
    alerts, blocked_start, cursor = [], None, -1
    while later_starts := [start for start in state.pending if start > cursor]:
        start = cursor = min(later_starts)
        pending = state.pending[start]
        if start == blocked_start:
            blocked_start = pending.end
            continue
        period = read_period((start, pending.end))
        timeout_ms = GAP_TIMEOUT_MS if state.latest_end >= pending.end else rule.max_gap_s * 1000
        is_timed_out = allow_timeouts and now_ms >= pending.end and now_ms - pending.updated_at >= timeout_ms
        is_complete = period.coverage >= FULL_COVERAGE or is_timed_out
        alerts += _apply_period(state, rule, sensor_id, period, now_ms, is_complete=is_complete)
        if is_complete:
            del state.pending[start]
        else:
            blocked_start = pending.end
    return alerts


def close_episodes(state: LimitState, reason: CloseReason, now_ms: int) -> list[Alert]:
    """Close every open episode, and return the alerts."""
    return [_close_episode(state, episode, reason, now_ms) for episode in list(state.episodes)]


def _apply_period(
    state: LimitState, rule: Rule, sensor_id: str, period: PeriodLevel, now_ms: int, *, is_complete: bool
) -> list[Alert]:
    assessment = assess_period(rule, period, is_complete=is_complete)
    episode = next((e for e in state.episodes if e.alert.started_at <= period.start <= e.end), None)
    spans = [*state.closed_spans, *((e.alert.started_at, e.end) for e in state.episodes if e is not episode)]
    is_reported = any(start < period.end and period.start < end for start, end in spans)
    alerts = []
    if assessment.is_exceeded and not is_reported and (episode or state.pending[period.start].has_entry):
        if is_new := episode is None:
            alert = create_open_alert(rule, "limit", sensor_id, period.start, state.timezone)
            episode = LimitEpisode(replace(alert, late=now_ms - period.end > LATE_THRESHOLD_MS), period.end)
            state.episodes.append(episode)
        assert episode is not None
        _merge_period(episode, rule, period, assessment, is_complete=is_complete)
        alerts += [finalize_alert(episode.alert)] if is_new else []
    if episode and period.start == episode.end and (is_complete or is_reported):
        reason: CloseReason = "no_data" if assessment.level is None and not is_reported else "ended"
        alerts.append(_close_episode(state, episode, reason, now_ms))
    elif episode and period.end == episode.end and is_complete:
        following = find_period(rule, period.end, parse_timezone(state.timezone))
        if following and following[0] == period.end:
            state.pending.setdefault(following[0], PendingPeriod(following[1], now_ms, has_entry=False))
        else:
            alerts.append(_close_episode(state, episode, "ended", now_ms))
    return alerts


def _merge_period(
    episode: LimitEpisode, rule: Rule, period: PeriodLevel, assessment: Assessment, *, is_complete: bool
) -> None:
    alert, measured = episode.alert, period.laeq if rule.unit == "dB" else period.laeq_dbfs
    offset_db = (assessment.level or 0) - (measured or 0)  # Negative for a lower bound.
    laeq, laeq_dbfs = (
        None if x is None else round(x + offset_db, 2) for x in (period.laeq, period.laeq_dbfs)
    )
    ended_at = period.end if is_complete else period.start + round(period.covered_s * 1000)
    episode.end = max(episode.end, period.end)
    alert = replace(
        alert,
        ended_at=max(ended_at, alert.ended_at or ended_at),
        current_level=assessment.level if period.end == episode.end else alert.current_level,
        laeq=find_max([alert.laeq, laeq]),
        laeq_dbfs=find_max([alert.laeq_dbfs, laeq_dbfs]),
        lamax=find_max([alert.lamax, period.lamax]),
        lamax_dbfs=find_max([alert.lamax_dbfs, period.lamax_dbfs]),
    )
    episode.alert = describe_limit(alert, rule)


def _close_episode(state: LimitState, episode: LimitEpisode, reason: CloseReason, now_ms: int) -> Alert:
    state.episodes.remove(episode)
    record_closed_span(state.closed_spans, (episode.alert.started_at, episode.end))
    return close_alert(episode.alert, reason, now_ms)
