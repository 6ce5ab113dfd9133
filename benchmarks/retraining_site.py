"""Retraining on a simulated site: false positives and recall before and after 100 labels.

    python -m benchmarks.retraining_site RUN DATA [--split validation]

RUN has model.zip, and DATA is the starter's data directory. The site's 10 s scenes are nature recordings,
half of them with one urban event, all from a split that the starter does not train on. Capture's own sampler
picks 100 scenes, they get their true labels, and `trainer retrain` runs with its defaults. Both models then
tag new scenes, mixed from files that no labeled scene contains.
"""

import argparse
import random
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import soxr

from benchmarks.add_tag import ensure_background, list_labeled_clips
from sensord.audio.decode import Audio
from sensord.capture.clip import CapturedClip
from sensord.capture.directory import CaptureDirectory
from sensord.capture.sampling import CaptureSampler
from sensord.domain.context import Context
from sensord.domain.taxonomy import SONYC
from sensord.model.tagger import Tagger
from sensord.settings import Settings
from trainer.data.audio import read_audio_segments
from trainer.data.dataset import Clip
from trainer.retrain.pipeline import run_retraining

SAMPLE_RATE_HZ, SCENE_S, EVENT_SNR_DB = 32_000, 10, (3, 15)
LABEL_COUNT, CANDIDATES_PER_CAPTURE, LABEL_POOL_SIZE, TEST_SCENE_COUNT = 100, 20, 300, 300
CAPTURE_INTERVAL_MS = 86_400_000 // 100
AMBIENCE_CLASSES = {
    "rain", "wind", "thunderstorm", "sea_waves", "chirping_birds", "crow", "hen", "rooster", "frog",
    "insects", "crickets",
}  # fmt: skip
EVENT_TAGS = {
    "dog": "coarse.dog", "dog_bark": "coarse.dog", "siren": "coarse.alert-signal",
    "car_horn": "coarse.alert-signal", "engine": "coarse.engine", "engine_idling": "coarse.engine",
    "chainsaw": "coarse.powered-saw",
}  # fmt: skip
SCORED_TAGS = [key for key in SONYC.keys if key.startswith("coarse.")]


@dataclass(frozen=True)
class Scene:
    audio: Audio
    tag: str | None  # The urban event's.


def split_files(
    clips: Sequence[tuple[str, Clip]], by_source: bool, seed: int
) -> list[list[tuple[str, Clip]]]:
    """Return two disjoint halves. Without `by_source`, sources recur in both, as they do at a site."""
    keys = sorted({clip.group if by_source else str(clip.path) for _, clip in clips})
    first = set(random.Random(seed).sample(keys, len(keys) // 2))
    return [
        [item for item in clips if ((item[1].group if by_source else str(item[1].path)) in first) == side]
        for side in (True, False)
    ]


def mix_scenes(clips: Sequence[tuple[str, Clip]], count: int, rng: np.random.Generator) -> list[Scene]:
    ambiences = [clip for name, clip in clips if name in AMBIENCE_CLASSES]
    events = {tag: [c for name, c in clips if EVENT_TAGS.get(name) == tag] for tag in EVENT_TAGS.values()}
    tags, scenes = [tag for tag in events if events[tag]], []
    for index in range(count):
        ambience = _read_samples(ambiences[rng.integers(len(ambiences))].path)
        samples = np.resize(np.roll(ambience, rng.integers(len(ambience))), SCENE_S * SAMPLE_RATE_HZ)
        if tag := tags[rng.integers(len(tags))] if index % 2 else None:
            event = _read_samples(events[tag][rng.integers(len(events[tag]))].path)[: len(samples)]
            start = rng.integers(len(samples) - len(event) + 1)
            samples[start : start + len(event)] += event * 10 ** (rng.uniform(*EVENT_SNR_DB) / 20)
        scenes.append(Scene(Audio(0.002 * samples, SAMPLE_RATE_HZ), tag))
    return scenes


def capture_and_label(tagger: Tagger, scenes: list[Scene], directory: CaptureDirectory) -> None:
    """Only the 8 urban tags are labeled, because the recordings' other sounds are not annotated."""
    pool, clips = {index: tagger.tag(scene.audio) for index, scene in enumerate(scenes)}, list[CapturedClip]()
    unknown_tags = [key for key in tagger.manifest.taxonomy.keys if key not in SONYC.keys]
    for number in range(LABEL_COUNT):
        sampler, candidates = CaptureSampler(clips, 0.5), random.sample(sorted(pool), CANDIDATES_PER_CAPTURE)
        (_, uncertain_tag), index = max(
            ((sampler.score_segment("site", pool[i], tagger.manifest.get_threshold), i) for i in candidates),
            key=lambda item: item[0][0],
        )
        clip = CapturedClip(
            name=f"scene{index}", sensor_id="site", recorded_at=number * CAPTURE_INTERVAL_MS, captured_at=0,
            timezone="UTC", context=Context(), reason=sampler.reason, uncertain_tag=uncertain_tag,
            model=tagger.model_id, probabilities=pool.pop(index), suggested=(),
        )  # fmt: skip
        clips.append(clip)
        directory.add_clip(clip, scenes[index].audio, tagger.manifest.taxonomy)
        directory.set_labels(clip.name, list(filter(None, [scenes[index].tag])), unknown_tags)


def count_outcomes(tagger: Tagger, scenes: Sequence[Scene]) -> tuple[int, int]:
    """Return the urban tags raised on scenes without an event, and the events that are detected."""
    present = [set(tagger.present(tagger.tag(scene.audio))).intersection(SCORED_TAGS) for scene in scenes]
    pairs = list(zip(scenes, present, strict=True))
    return sum(len(tags) for scene, tags in pairs if not scene.tag), sum(
        scene.tag in tags for scene, tags in pairs
    )


@cache
def _read_samples(path: Path) -> np.ndarray:
    audio = next(read_audio_segments(path)).remove_dropouts()
    samples = soxr.resample(audio.samples - audio.samples.mean(), audio.sample_rate, SAMPLE_RATE_HZ)
    return np.asarray(samples / (samples.std() + 1e-12), np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--split", default="test", choices=["validation", "test"])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--by-source", action="store_true", help="Test only on other source recordings.")
    arguments = parser.parse_args()
    clips = list_labeled_clips(arguments.data, arguments.split)
    clips = [(name, clip) for name, clip in clips if name in AMBIENCE_CLASSES or name in EVENT_TAGS]
    print("| seed | false positives | detected events | outcome |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_path = ensure_background(arguments.run / "model.zip", arguments.data, Path(temporary_directory))
        incumbent = Tagger.load(model_path, "cpu")
        for seed in arguments.seeds:
            random.seed(seed)
            rng, (labeled, unseen) = (
                np.random.default_rng(seed),
                split_files(clips, arguments.by_source, seed),
            )
            (state_dir := Path(temporary_directory, str(seed))).mkdir()
            settings = Settings(state_dir=state_dir, model=model_path)
            capture_and_label(
                incumbent, mix_scenes(labeled, LABEL_POOL_SIZE, rng), CaptureDirectory(settings.captures_dir)
            )
            result, scenes = (
                run_retraining(settings, promote=False),
                mix_scenes(unseen, TEST_SCENE_COUNT, rng),
            )
            candidate = Tagger.load(state_dir / "retraining/candidate.zip", "cpu")
            (old_false, old_hits), (new_false, new_hits) = (
                count_outcomes(t, scenes) for t in (incumbent, candidate)
            )
            failed_checks = "; ".join(result.decision.failed_checks) if result.decision else result.message
            print(
                f"| {seed} | {old_false} to {new_false} in {len(scenes) // 2} scenes "
                f"| {old_hits} to {new_hits} of {len(scenes) // 2} | {failed_checks or 'promoted'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
