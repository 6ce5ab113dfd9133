"""Converts messages to outcomes: parse, decode, resolve time and position, front end, inference."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sensord.alerts.excerpts import select_audio_rules
from sensord.audio.decode import Audio, decode
from sensord.domain.context import Context
from sensord.domain.entry import Entry, Outcome
from sensord.domain.results import SegmentResults
from sensord.ingest.message import Segment, build_rejection, build_segment_entry, parse_message
from sensord.ingest.metadata import TimeAndPosition, resolve_time_and_position
from sensord.ingest.results import decode_results
from sensord.model.manifest import Manifest
from sensord.model.tagger import PreprocessedAudio, Tagger
from sensord.settings import Settings
from sensord.subscriber.work_queue import Delivery
from sensord.util.errors import SegmentRejectedError

log = logging.getLogger(__name__)

# A few kB of FLAC can decode to hundreds of MB, so a batch is split when it exceeds this size.
MAX_PREPROCESSED_BYTES = 16 * 2**20

CaptureCallback = Callable[[Entry, Audio, Context, Manifest], None]


@dataclass(frozen=True, slots=True)
class PreprocessedSegment:
    """A segment that is ready for inference. `audio` is None unless its sensor's audio may be stored."""

    delivery: Delivery
    segment: Segment
    resolved: TimeAndPosition
    features: PreprocessedAudio
    duration_s: float
    flags: tuple[str, ...]
    dropouts_s: tuple[tuple[float, float], ...]
    audio: Audio | None

    @property
    def size_bytes(self) -> int:
        return self.features.size_bytes + (self.audio.samples.nbytes if self.audio else 0)


def process_batch(
    batch: Sequence[Delivery], tagger: Tagger, settings: Settings, capture: CaptureCallback
) -> list[Outcome]:
    """Return one entry or one rejection for each delivery, in order."""
    outcomes: list[Outcome] = []
    items: list[PreprocessedSegment | Outcome] = []
    size_bytes = 0
    for delivery in batch:
        items.append(item := _preprocess_message(delivery, tagger, settings))
        size_bytes += item.size_bytes if isinstance(item, PreprocessedSegment) else 0
        if size_bytes > MAX_PREPROCESSED_BYTES:
            outcomes += _tag_segments(items, tagger, capture)
            items, size_bytes = [], 0
            del item
    return outcomes + _tag_segments(items, tagger, capture)


def _preprocess_message(
    delivery: Delivery, tagger: Tagger, settings: Settings
) -> PreprocessedSegment | Outcome:
    """Return the front end's output, or an outcome if the message needs no inference."""
    message, segment = delivery.message, delivery.segment
    if delivery.rejection_cause:
        return build_rejection(message, delivery.rejection_cause, settings.inputs, segment)
    try:
        segment = segment or parse_message(message, settings.inputs)
        if segment.is_results:
            return _convert_results(delivery, segment, tagger, settings)
        audio = decode(segment.audio, segment.metadata.pcm_format)
        resolved = _resolve_time_and_position(delivery, segment, audio.duration_s, settings)
        extended_levels = settings.get_sensor(segment.sensor_id).extended_levels
        features = tagger.preprocess_audio(audio, resolved.context, extended_levels=extended_levels)
    except SegmentRejectedError as cause:
        return build_rejection(message, cause, settings.inputs, segment)
    except MemoryError:
        raise
    except Exception as error:
        log.exception("internal error while processing a message on %r", message.topic)
        internal_error = SegmentRejectedError("internal_error", repr(error))
        return build_rejection(message, internal_error, settings.inputs, segment)
    sensor_id = segment.sensor_id
    keeps_audio = settings.is_capture_enabled(sensor_id) or select_audio_rules(
        settings.alerts.rules, sensor_id
    )
    kept_audio = audio if keeps_audio else None
    return PreprocessedSegment(
        delivery, segment, resolved, features, audio.duration_s, audio.flags, audio.dropouts_s, kept_audio
    )


def _tag_segments(
    items: list[PreprocessedSegment | Outcome], tagger: Tagger, capture: CaptureCallback
) -> list[Outcome]:
    features = [item.features for item in items if isinstance(item, PreprocessedSegment)]
    # An exception here comes from the model or the device. It ends the process and rejects no message.
    measurements = iter(tagger.measure_batch(features) if features else ())
    model = tagger.model_id, tagger.manifest.thresholds
    outcomes: list[Outcome] = []
    for item in items:
        if not isinstance(item, PreprocessedSegment):
            outcomes.append(item)
            continue
        results = SegmentResults(next(measurements), *model, item.duration_s, item.flags, item.dropouts_s)
        entry = build_segment_entry(item.segment, results, item.resolved, item.delivery.message.received_at)
        if item.delivery.chunk_count > 1:
            entry = replace(entry, seq_count=item.delivery.chunk_count)
        if item.audio:
            capture(entry, item.audio, item.resolved.context, tagger.manifest)
        outcomes.append(entry)
    return outcomes


def _convert_results(delivery: Delivery, segment: Segment, tagger: Tagger, settings: Settings) -> Entry:
    results = decode_results(segment.audio)
    if results.model == tagger.model_id:  # A sensor must not define the thresholds of the daemon's model.
        results = replace(results, thresholds=tagger.manifest.thresholds)
    resolved = _resolve_time_and_position(delivery, segment, results.duration_s, settings)
    return build_segment_entry(segment, results, resolved, delivery.message.received_at)


def _resolve_time_and_position(
    delivery: Delivery, segment: Segment, duration_s: float, settings: Settings
) -> TimeAndPosition:
    message = delivery.message
    return resolve_time_and_position(
        segment.metadata, segment.sensor_id, message.received_at, duration_s, settings, message.queued_since
    )
