"""Simulated sensors, which publish over MQTT in real time."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sensord.audio.decode import Audio, read_segments
from sensord.audio.encode import encode_audio
from sensord.demo.simulation import SEGMENT_S, SENSORS, SimulatedSensor, synthesize_street_scene
from sensord.publisher.client import OutgoingMessage, Publisher, format_segment_id, format_sensor_topic
from sensord.settings.fleet import InputSettings
from sensord.util.errors import SegmentRejectedError, SensordError

log = logging.getLogger(__name__)

# Each sensor starts with this much audio already recorded, so that results appear immediately.
INITIAL_BACKLOG_S = 3 * SEGMENT_S

SegmentSource = Callable[[SimulatedSensor], tuple[str, Audio]]
"""Returns a sensor's next (segment id, audio)."""


def create_synthetic_source() -> SegmentSource:
    """Return a source of synthetic street scenes."""
    rng = np.random.default_rng(0)
    return lambda sensor: synthesize_street_scene(sensor, rng)


def create_file_source(paths: Sequence[Path]) -> SegmentSource:
    """Return a source that cycles through `paths`, skipping unreadable files."""

    def iter_segments(readable: list[Path]) -> Iterator[tuple[str, Audio]]:
        while readable:
            for path in list(readable):
                try:
                    for start_s, audio in read_segments(path):
                        yield format_segment_id(path, start_s), audio
                except (SegmentRejectedError, OSError) as error:
                    log.warning("Skipping %s: %s", format_segment_id(path), error)
                    readable.remove(path)
        raise SensordError("none of the audio files could be read")

    segments = iter_segments(list(paths))
    return lambda _: next(segments)


@dataclass
class _PendingSegment:
    sensor: SimulatedSensor
    seq: int
    start_s: float
    id: str
    audio: Audio

    @property
    def end_s(self) -> float:
        return self.start_s + max(self.audio.duration_s, 1)


class SimulatedFleet:
    """The simulated sensors. Each publishes a segment at the time when its recording would end."""

    def __init__(self, source: SegmentSource, publisher: Publisher, now_s: float) -> None:
        self.sent_count, self._source, self._publisher = 0, source, publisher
        self._pending = []
        for index, sensor in enumerate(SENSORS):
            segment_id, audio = source(sensor)
            age_s = max(INITIAL_BACKLOG_S, audio.duration_s + SEGMENT_S) - SEGMENT_S * index / len(SENSORS)
            self._pending.append(_PendingSegment(sensor, 0, now_s - age_s, segment_id, audio))
        self.earliest_start_s = int(min(segment.start_s for segment in self._pending))

    def send_next_segment(self) -> None:
        """Publish the segment with the earliest end time, if that time has passed."""
        segment = min(self._pending, key=lambda segment: segment.end_s)
        if segment.end_s > time.time():
            return
        topic = format_sensor_topic(InputSettings().topic, segment.sensor.id)
        fields = {"segment_id": segment.id, "seq": str(segment.seq), "recorded_at": f"{segment.start_s:.3f}"}
        self._publisher.send_message(topic, OutgoingMessage(encode_audio(segment.audio), fields))
        self.sent_count += 1
        segment.seq, segment.start_s = segment.seq + 1, segment.end_s
        segment.id, segment.audio = self._source(segment.sensor)
