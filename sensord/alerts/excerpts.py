"""Selects the segments whose audio the rules with `keep_audio` store."""

from collections.abc import Iterable, Sequence

from sensord.alerts.episodes import match_rule
from sensord.domain.entry import Entry
from sensord.settings.alert_rules import Rule


def select_audio_rules(rules: Iterable[Rule], sensor_id: str) -> list[Rule]:
    """Return the rules that keep this sensor's audio."""
    return [rule for rule in rules if rule.keep_audio and rule.is_applicable_to(sensor_id)]


def is_excerpt(audio_rules: Sequence[Rule], entry: Entry) -> bool:
    """Return whether any rule matches. A limit rule matches a segment whose LAeq is above its limit."""
    return any(match_rule(rule, entry) for rule in audio_rules)
