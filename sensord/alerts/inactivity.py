"""Evaluates `quiet_s` rules: sensors that send nothing, and group members whose outage would explain that."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from sensord.alerts.episodes import close_episode, create_open_alert
from sensord.alerts.state import DAEMON_STATE_ID, StateTable, format_state_key
from sensord.domain.alert import Alert, finalize_alert
from sensord.domain.timezones import parse_timezone, to_local_time
from sensord.settings import Settings
from sensord.settings.alert_rules import Rule
from sensord.store.daemons import DaemonStatus
from sensord.store.reader import Reader

GRACE_PERIOD_S = 60  # Timeouts are suppressed for this long after an outage of a daemon.


class InactivityMonitor:
    """Opens and closes the episodes of `quiet_s` rules in `states`."""

    def __init__(self, reader: Reader, states: StateTable) -> None:
        self._reader, self._states = reader, states
        # The last-seen time of sensors whose latest entry is imported.
        self._import_times: dict[str, int] = {}
        self._down_since: dict[str, int] = {}  # By the state key of a failed group member.

    def evaluate_sensors(
        self,
        settings: Settings,
        rule: Rule,
        last_seen: Mapping[str, int],
        activated_at: int,
        now_ms: int,
        *,
        uptime_s: float,
        heartbeat_age_ms: int,
    ) -> Iterator[Alert]:
        """`uptime_s` is how long every daemon has been ingesting, as of its last heartbeat.

        An episode opens only once every daemon has sent a heartbeat after the sensor's timeout. Until then, a
        daemon may have failed unnoticed.
        """
        quiet_s, key = rule.quiet_s or 0, format_state_key(rule)
        can_open = uptime_s > 0 and uptime_s >= min(GRACE_PERIOD_S, quiet_s)
        cutoff_ms = now_ms - heartbeat_age_ms - quiet_s * 1000
        inactive: dict[str, int] = {}
        for sensor_id in rule.sensors or last_seen:
            is_open = self._states.has_open_alert(sensor_id, key)
            if rule.sensors and sensor_id in last_seen:
                if not self._states.has_reported(sensor_id, key):
                    self._states.get_rule_state(sensor_id, key).updated_at = last_seen[sensor_id]
            elif rule.sensors and self._states.has_reported(sensor_id, key):  # It was retired or deleted.
                if is_open:
                    yield from close_episode(self._states.get_rule_state(sensor_id, key), "removed", now_ms)
                continue
            seen_at = last_seen.get(sensor_id) or (0 if is_open else activated_at)
            if now_ms - seen_at <= quiet_s * 1000:
                if is_open:
                    yield from close_episode(self._states.get_rule_state(sensor_id, key), "ended", seen_at)
            elif (
                can_open
                and not is_open
                and seen_at < cutoff_ms
                and self._import_times.get(sensor_id) != seen_at
            ):
                inactive[sensor_id] = seen_at
        zones = self._reader.get_timezones([sensor_id for sensor_id in inactive if sensor_id in last_seen])
        for sensor_id, seen_at in inactive.items():
            zone = zones.get(sensor_id) or str(settings.get_sensor_timezone(sensor_id))
            if not rule.is_active_at(to_local_time(now_ms, parse_timezone(zone))):
                continue
            # A recorder that only fills an SD card never reports, so it cannot stop reporting.
            if not rule.sensors and (latest := self._reader.latest(sensor_id)) and "imported" in latest.flags:
                self._import_times[sensor_id] = seen_at
                continue
            alert = create_open_alert(rule, "quiet", sensor_id, seen_at, zone)
            self._states.get_rule_state(sensor_id, key).open_alert = alert
            yield finalize_alert(alert)

    def evaluate_daemons(
        self, settings: Settings, members: Sequence[DaemonStatus], now_ms: int
    ) -> Iterator[Alert]:
        """Report each member that has been down for the shortest `quiet_s`."""
        rules = [rule for rule in settings.alerts.rules if rule.quiet_s]
        rule = min(rules, key=lambda rule: rule.quiet_s or 0, default=None)
        failed = {f"daemon:{member.name}": member for member in members if member.error}
        for key in self._states.list_rule_keys(DAEMON_STATE_ID):
            if key not in failed or rule is None:
                is_recovered = rule and any(key == f"daemon:{member.name}" for member in members)
                state = self._states.pop_rule_state(DAEMON_STATE_ID, key)
                yield from close_episode(state, "ended" if is_recovered else "removed", now_ms)
        self._down_since = {key: self._down_since.get(key, item.reported_at) for key, item in failed.items()}
        for key, member in failed.items():
            down_at = self._down_since[key]
            is_overdue = rule and now_ms - down_at > (rule.quiet_s or 0) * 1000
            if rule and is_overdue and not self._states.has_open_alert(DAEMON_STATE_ID, key):
                zone = str(settings.get_sensor_timezone(DAEMON_STATE_ID))
                alert = replace(create_open_alert(rule, "daemon", "", down_at, zone), daemon=member.name)
                self._states.get_rule_state(DAEMON_STATE_ID, key).open_alert = alert
                yield finalize_alert(alert)
