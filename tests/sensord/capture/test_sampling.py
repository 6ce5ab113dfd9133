import random
from collections import Counter
from types import SimpleNamespace

import pytest

from sensord.capture.sampling import CaptureSampler, is_speech_possible
from sensord.settings import CaptureSettings


def simulate_sampling(random_share, segments, interval_count=300):
    """Return the captured clips if every interval has the same (sensor ID, probabilities) segments."""
    random.seed(0)
    clips = []
    for _ in range(interval_count):
        sampler = CaptureSampler(clips, random_share)
        candidates = [
            (*sampler.score_segment(sensor, tags, lambda _: 0.3), sensor, tags) for sensor, tags in segments
        ]
        _, uncertain_tag, sensor, tags = max(candidates, key=lambda candidate: candidate[0])
        clips.append(
            SimpleNamespace(reason=sampler.reason, sensor_id=sensor, uncertain_tag=uncertain_tag, tags=tags)
        )
    return clips


def test_random_sampling_is_independent_of_tags_and_segment_rate():
    clips = simulate_sampling(
        1, [("high_rate", {"dog": p}) for p in (0.0, 0.3) * 5] + [("low_rate", {"dog": 1.0})]
    )
    counts = Counter(clip.tags["dog"] for clip in clips)
    assert counts[1.0] == pytest.approx(150, abs=20)  # Uniform sampling of segments would give 27.
    assert counts[0.0] == pytest.approx(counts[0.3], rel=0.3)


def test_uncertainty_sampling_prefers_threshold_and_balances_tags_and_sensors():
    tags = [{"dog": 0.3, "saw": 0.0}, {"dog": 0.0, "saw": 0.25}, {"dog": 0.99, "saw": 0.01}]
    clips = simulate_sampling(0, [(sensor, probabilities) for sensor in "ab" for probabilities in tags])
    assert tags[2] not in [clip.tags for clip in clips]
    assert min(Counter(clip.uncertain_tag for clip in clips)[tag] for tag in ("dog", "saw")) > 100
    assert Counter(clip.sensor_id for clip in clips) == {"a": 150, "b": 150}


def test_speech_is_possible_unless_model_excludes_it():
    settings = CaptureSettings()
    assert is_speech_possible({"coarse.human-voice": settings.speech_threshold}, settings)
    assert is_speech_possible({"coarse.dog": 0.0}, settings)
    assert not is_speech_possible({"coarse.human-voice": 0.0}, settings)
