"""Random and uncertainty sampling of segments, the speech filter, and the eviction policy."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from sensord.capture.clip import CapturedClip, CaptureReason
from sensord.capture.excerpts import Excerpt
from sensord.settings import CaptureSettings

Score = tuple[float, float]  # The second value breaks ties.
Stored = TypeVar("Stored", bound=CapturedClip | Excerpt)


def is_speech_possible(probabilities: Mapping[str, float], settings: CaptureSettings) -> bool:
    """Return true if a speech tag reaches `speech_threshold`, or if the model has no speech tag."""
    speech_probabilities = [probabilities[tag] for tag in settings.speech_tags if tag in probabilities]
    return max(speech_probabilities, default=1) >= settings.speech_threshold


class CaptureSampler:
    """Scores the segments of one capture interval, given the stored clips. The highest score is captured."""

    def __init__(self, clips: Sequence[CapturedClip], random_share: float) -> None:
        # Draw the reason before any segment is scored, so that random clips are independent of the model.
        self.reason: CaptureReason = "random" if random.random() < random_share else "uncertain"
        self._sensor_counts = Counter(clip.sensor_id for clip in clips if clip.reason == self.reason)
        self._tag_counts = Counter(clip.uncertain_tag for clip in clips if clip.reason == self.reason)
        self._keys: defaultdict[str, float] = defaultdict(random.random)

    def score_segment(
        self, sensor_id: str, probabilities: Mapping[str, float], get_threshold: Callable[[str], float]
    ) -> tuple[Score, str | None]:
        """Return the score and the uncertain tag. Sensors and tags with fewer clips score higher."""
        if self.reason == "random":
            # Weighted sampling with weight 1 / (1 + clip count). One key per sensor cancels its segment rate.
            return (self._keys[sensor_id] ** (1 + self._sensor_counts[sensor_id]), random.random()), None
        uncertainty, tag = max(
            (_compute_uncertainty(probability, get_threshold(tag)) ** 2 / (1 + self._tag_counts[tag]), tag)
            for tag, probability in probabilities.items()
        )
        return (uncertainty / (1 + self._sensor_counts[sensor_id]), 0), tag


def select_clips_to_evict(
    clips: Sequence[Stored], get_size: Callable[[Stored], int], cutoff_ms: int, max_bytes: float
) -> list[Stored]:
    """Return those captured before `cutoff_ms`, then the oldest until the rest fit `max_bytes`.

    Labeled clips are never returned.
    """
    used_bytes, evicted_clips = sum(map(get_size, clips)), []
    for clip in sorted(clips, key=lambda clip: clip.captured_at):
        is_labeled = isinstance(clip, CapturedClip) and clip.labels is not None
        if not is_labeled and (clip.captured_at < cutoff_ms or used_bytes > max_bytes):
            evicted_clips.append(clip)
            used_bytes -= get_size(clip)
    return evicted_clips


def _compute_uncertainty(probability: float, threshold: float) -> float:
    """Return 1 at `threshold`, decreasing linearly to 0 at probabilities 0 and 1."""
    if probability == threshold:
        return 1
    return probability / threshold if probability < threshold else (1 - probability) / (1 - threshold)
