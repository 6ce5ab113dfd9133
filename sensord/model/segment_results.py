"""Measures consecutive segments of a file or a stream, in batches."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from sensord.audio.decode import Audio
from sensord.domain.context import Context
from sensord.domain.results import SegmentResults
from sensord.model.tagger import NO_CONTEXT, PreprocessedAudio, Tagger
from sensord.util.errors import SegmentRejectedError

MAX_BATCH_BYTES = 16 * 2**20


class MeasuredSegment(NamedTuple):
    start_s: float
    sample_rate: int
    results: SegmentResults


class _PendingSegment(NamedTuple):
    start_s: float
    sample_rate: int
    features: PreprocessedAudio
    audio_properties: tuple[float, tuple[str, ...], tuple[tuple[float, float], ...]]


def measure_segments(
    tagger: Tagger,
    segments: Iterable[tuple[float, Audio]],
    get_context: Callable[[float], Context] = lambda _start_s: NO_CONTEXT,
    *,
    extended_levels: bool = False,
) -> Iterator[MeasuredSegment]:
    """Yield the results for each (start_s, audio). A read error is raised after the earlier results."""
    batch: list[_PendingSegment] = []
    try:
        for start_s, audio in segments:
            features = tagger.preprocess_audio(audio, get_context(start_s), extended_levels=extended_levels)
            properties = audio.duration_s, audio.flags, audio.dropouts_s
            batch.append(_PendingSegment(start_s, audio.sample_rate, features, properties))
            if (
                len(batch) >= tagger.batch_size
                or sum(item.features.size_bytes for item in batch) > MAX_BATCH_BYTES
            ):
                yield from _measure_batch(tagger, batch)
                batch = []
    except (SegmentRejectedError, OSError):
        yield from _measure_batch(tagger, batch)
        raise
    yield from _measure_batch(tagger, batch)


def _measure_batch(tagger: Tagger, batch: list[_PendingSegment]) -> Iterator[MeasuredSegment]:
    measurements = tagger.measure_batch([item.features for item in batch]) if batch else []
    for item, measurement in zip(batch, measurements, strict=True):
        results = SegmentResults(
            measurement, tagger.model_id, tagger.manifest.thresholds, *item.audio_properties
        )
        yield MeasuredSegment(item.start_s, item.sample_rate, results)
