"""Estimates of sound sources: events, the sources of an interval, and the models' error rates."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from sensord.analytics.energy import compute_energy
from sensord.domain.event import Event
from sensord.export.report.exceedances import Exceedance
from sensord.export.report.scope import Scope
from sensord.model.archive import CARD_FILENAME, read_model, resolve_model_path
from sensord.settings import Settings
from sensord.util.errors import ModelFileError

LOUDEST_EVENT_COUNT = 10
MAX_TAGS_PER_SOUND = 6  # One sound can have an event for each of several tags.
MIN_SOURCE_ENERGY_SHARE = 0.25  # Of an exceedance's sound energy, for a source to be named.


class LoudEvent(NamedTuple):
    event: Event
    other_tags: list[str]  # Those of simultaneous events with the same LAFmax.


class SourcePresence(NamedTuple):
    tag: str
    time_share: float
    energy_share: float


class TagErrorRates(BaseModel):
    precision: float | None = None
    recall: float | None = None
    positives: int | None = None
    dataset: str = ""  # If it differs from the table's.


class ErrorRates(BaseModel):
    """The manifest's `scores["error_rates"]`, which are per segment."""

    dataset: str = ""
    tags: dict[str, TagErrorRates] = {}

    def list_other_datasets(self, tags: Iterable[str]) -> list[str]:
        """Return the datasets, other than `dataset`, on which any of `tags` was measured."""
        return list(dict.fromkeys(row.dataset for tag in tags if (row := self.tags.get(tag)) and row.dataset))


@dataclass(frozen=True)
class ModelInfo:
    id: str
    is_installed: bool = False
    error_rates: ErrorRates | None = None
    card_scores: str = ""  # The model card's sections on scores, as Markdown.


def find_loudest_events(scope: Scope) -> list[LoudEvent]:
    """Return the events with the highest LAFmax. Tags that share one maximum count as one event."""
    count = LOUDEST_EVENT_COUNT * MAX_TAGS_PER_SOUND
    events = scope.reader.find_loudest_events(
        scope.sensor_id, scope.start, scope.end, count, exclude=scope.exclude
    )
    loudest: list[LoudEvent] = []
    # The shortest of the simultaneous events is the most likely cause of their maximum.
    for event in sorted(events, key=lambda e: (-(scope.get_level(e, "lamax") or -1000), e.duration_s, e.tag)):
        if same := next((item for item in loudest if _has_same_maximum(item.event, event)), None):
            same.other_tags.append(event.tag)
        elif scope.get_level(event, "lamax") is not None:
            loudest.append(LoudEvent(event, []))
    return loudest[:LOUDEST_EVENT_COUNT]


def read_overlapping_events(scope: Scope, start: int, end: int) -> list[Event]:
    """Return the events of coarse tags that overlap [start, end), except those of an excluded condition.

    They are split at hours, so that the level of a long event is not its mean over other hours.
    """
    events = scope.reader.list_event_fragments(scope.sensor_id, start, end)
    coarse = (event for event in events if event.tag.startswith("coarse."))
    return [event for event in coarse if event.tag.removeprefix("coarse.") not in scope.exclude]


def find_main_sources(
    events: Iterable[Event], exceedance: Exceedance, exclude: Collection[str] = ()
) -> list[SourcePresence]:
    """Return the tags whose events have much of the exceedance's sound energy, in descending order."""
    start, end, periods = exceedance.start, exceedance.end, [period for period, _ in exceedance.periods]
    total_energy = sum(compute_energy(period.laeq_dbfs or 0, 1000 * period.covered_s) for period in periods)
    shares: defaultdict[str, float] = defaultdict(float)
    durations_ms: defaultdict[str, int] = defaultdict(int)
    for event in events:
        if (overlap_ms := min(end, event.ended_at) - max(start, event.started_at)) > 0:
            share = compute_energy(event.laeq_dbfs, overlap_ms) / total_energy
            # The event's level includes excluded audio, and `total_energy` does not.
            if any(name in exclude for name in event.conditions):
                share = min(share, overlap_ms / (end - start))
            shares[event.tag] += share
            durations_ms[event.tag] += overlap_ms
    return [
        SourcePresence(tag, durations_ms[tag] / (end - start), shares[tag])
        for tag in sorted(shares, key=lambda tag: -shares[tag])
        if shares[tag] >= MIN_SOURCE_ENERGY_SHARE
    ]


def describe_models(settings: Settings, model_ids: Sequence[str]) -> list[ModelInfo]:
    """Return each model's error rates, if its file is the configured model or the starter."""
    installed = {info.id: info for info in list_installed_models(settings)}
    return [installed.get(model_id, ModelInfo(model_id)) for model_id in model_ids]


def list_installed_models(settings: Settings) -> list[ModelInfo]:
    """Return the configured model, if it is readable, and then the starter."""
    models = []
    for path in dict.fromkeys(map(resolve_model_path, (settings.find_custom_model(), None))):
        with suppress(OSError, ModelFileError):
            models.append(_read_model_info(path, path.stat().st_mtime_ns))
    return models


@lru_cache(maxsize=4)
def _read_model_info(path: Path, _modified_at_ns: int) -> ModelInfo:
    model, rates = read_model(path, include_weights=False), None
    with suppress(KeyError, ValidationError):
        rates = ErrorRates.model_validate(model.manifest.scores["error_rates"])
    card = model.files.get(CARD_FILENAME, b"").decode(errors="replace")
    sections = re.findall(r"^## Scores[^\n]*\n(.*?)(?=^## |\Z)", card, re.MULTILINE | re.DOTALL)
    return ModelInfo(model.id, True, rates, "\n".join(sections).strip())


def _has_same_maximum(first: Event, second: Event) -> bool:
    is_simultaneous = first.started_at < second.ended_at and second.started_at < first.ended_at
    return is_simultaneous and first.lamax_dbfs == second.lamax_dbfs
