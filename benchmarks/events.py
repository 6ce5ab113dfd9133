"""Measure event detection on scenes mixed from recordings and streets that the starter did not train on.

Usage: python -m benchmarks.events DATA RUN [--yamnet yamnet.tflite] [--split validation]

RUN is the output of `trainer train starter`. A scene is two street clips without the tag, with one recording
added at a random time, 0 to 15 dB(A) above the street. It is tagged by the fold that held out that sensor.
"""

import argparse
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr

from benchmarks.starter import print_table, read_audio, read_recordings, select_recordings
from sensord.analytics.events import join_spans
from sensord.domain.measurement import TagSpan
from sensord.model.archive import read_model
from trainer.examples.teachers import read_class_names
from trainer.pipelines.thresholds import split_members
from trainer.recipe import validate_recipe
from trainer.scenes.settings import validate_scene_settings
from trainer.scenes.split import assign_split
from trainer.scenes.task import read_held_out_folds

# The dataset labels, the tag and YAMNet's classes of each sound.
SOUNDS = {
    "bark": (["dog", "dog_bark"], "coarse.dog", ["Dog", "Bark", "Yip", "Bow-wow"]),
    "siren": (
        ["siren"],
        "coarse.alert-signal",
        ["Siren", "Emergency vehicle", "Police car (siren)", "Ambulance (siren)"],
    ),
    "jackhammer": (["jackhammer"], "coarse.machinery-impact", ["Jackhammer", "Drill", "Power tool", "Tools"]),
}
SAMPLE_RATE, SCENES_PER_SOUND, SNR_RANGE_DB = 48_000, 90, (0, 15)
BLOCK_S, ACTIVE_RANGE_DB = 0.05, 15  # The reference is the blocks within this range of the recording's peak.
COLLAR_S = 1.0
YAMNET_RATE, YAMNET_WINDOW, YAMNET_HOP_S = 16_000, 15_600, 0.5


@dataclass(frozen=True)
class Scene:
    fold: int
    samples: np.ndarray
    reference: list[TagSpan]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--yamnet", type=Path)
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    options = parser.parse_args()
    taggers = split_members(read_model(options.run / "folds/model.zip"))
    recipe = validate_recipe(taggers[0].manifest.members[0].recipe)
    folds = read_held_out_folds(recipe, options.data / "sonyc", taggers[0].manifest.taxonomy)
    street_audio = [read_audio(fold.clips) for fold in folds]
    recordings, settings = read_recordings(options.data), validate_scene_settings(recipe.scenes)
    splits = np.array([assign_split(clip.group, settings) for clip, _ in recordings])

    def mix_scenes(split, names, tag):
        clips, labels = select_recordings(recordings, splits == split)
        sources = read_audio([clip for clip, label in zip(clips, labels, strict=True) if label in names])
        rng, column = np.random.default_rng(0), taggers[0].manifest.taxonomy.keys.index(tag)
        for index in range(SCENES_PER_SOUND):
            fold = index % len(folds)
            rows = rng.choice(np.flatnonzero(~folds[fold].present[:, column]), 2, replace=False)
            streets = [street_audio[fold][row].samples for row in rows]
            yield Scene(fold, *mix_scene(streets, sources[rng.integers(len(sources))], tag, taggers[0], rng))

    rows = []
    for sound, (names, tag, yamnet_classes) in SOUNDS.items():
        scenes = list(mix_scenes(options.split, names, tag))
        detections = [detect_events(taggers[scene.fold], scene.samples, tag) for scene in scenes]
        rows.append([sound, "starter", *format_scores(score_events(scenes, detections))])
        if options.yamnet:
            yamnet = Yamnet(options.yamnet, options.data / "teachers/yamnet_class_map.csv", yamnet_classes)
            threshold = yamnet.fit_threshold(list(mix_scenes("validation", names, tag)))
            detections = [
                to_events(yamnet.score_frames(scene.samples) >= threshold, YAMNET_HOP_S) for scene in scenes
            ]
            rows.append([sound, "YAMNet", *format_scores(score_events(scenes, detections))])
    print_table(["sound", "model", "events", "found", "median edge error", "false events", "event F1"], rows)


def mix_scene(streets, source, tag, tagger, rng):
    """Return the samples and the reference events."""

    def measure_level(samples):
        return tagger.tag_samples(samples, SAMPLE_RATE)[0].levels.laeq_dbfs

    background = np.concatenate(
        [samples * 10 ** (-(measure_level(samples) + 50) / 20) for samples in streets]
    )
    sound, block_size = (
        soxr.resample(source.samples, source.sample_rate, SAMPLE_RATE),
        round(BLOCK_S * SAMPLE_RATE),
    )
    blocks = sound[: len(sound) // block_size * block_size].reshape(-1, block_size)
    power = np.diff(blocks).var(axis=1)  # Differencing removes rumble.
    is_active = power >= power.max() * 10 ** (-ACTIVE_RANGE_DB / 10)
    active_level = measure_level(np.resize(blocks[is_active], SAMPLE_RATE * 2))
    first_block = rng.integers(20, len(background) // block_size - len(blocks) - 20)
    gain = 10 ** ((rng.uniform(*SNR_RANGE_DB) - 50 - active_level) / 20)
    background[first_block * block_size :][: blocks.size] += gain * blocks.ravel()
    return background, to_events(np.pad(is_active, (first_block, 0)), BLOCK_S, tag)


def to_events(is_active, step_s, tag=""):
    steps = np.flatnonzero(is_active).tolist()
    return join_spans(TagSpan(tag, step * step_s, (step + 1) * step_s, 1, 0, 0) for step in steps)


def detect_events(tagger, samples, tag):
    """Tag 10 s segments separately, as the daemon receives them, and join their spans."""
    spans = []
    for index, part in enumerate(np.split(samples, 2)):
        (segment,) = tagger.tag_samples(part, SAMPLE_RATE)
        spans += [
            TagSpan(tag, span.start + 10 * index, span.end + 10 * index, 1, 0, 0)
            for span in segment.events
            if span.tag == tag
        ]
    return join_spans(spans)


def score_events(scenes, detections):
    """A reference event is found if a detection overlaps it. For F1, both edges must be within the collar."""
    edge_errors, match_count, false_count = [], 0, 0
    for scene, events in zip(scenes, detections, strict=True):
        overlapped, matched = set(), set()
        for reference in scene.reference:
            overlapping = [
                event for event in events if event.start < reference.end and reference.start < event.end
            ]
            overlapped.update(overlapping)
            if overlapping:
                errors = {
                    each: (abs(each.start - reference.start), abs(each.end - reference.end))
                    for each in overlapping
                }
                best = min(errors, key=lambda each: sum(errors[each]))
                edge_errors.append(errors[best])
                matched.update([best] if max(errors[best]) <= COLLAR_S else [])
        match_count, false_count = match_count + len(matched), false_count + len(events) - len(overlapped)
    reference_count = sum(len(scene.reference) for scene in scenes)
    f1 = 2 * match_count / (reference_count + sum(map(len, detections)))
    return (
        reference_count,
        len(edge_errors) / reference_count,
        np.median(edge_errors or [np.nan]),
        false_count,
        f1,
    )


def format_scores(scores):
    reference_count, recall, edge_error_s, false_count, f1 = scores
    return reference_count, f"{recall:.0%}", f"{edge_error_s:.2f} s", false_count, f"{f1:.2f}"


class Yamnet:
    """YAMNet's frames, as the highest score among some classes."""

    def __init__(self, model_path, classes_path, class_names):
        from ai_edge_litert.interpreter import Interpreter

        self.interpreter = Interpreter(str(model_path), num_threads=1)
        self.interpreter.allocate_tensors()
        self.columns = list(map(read_class_names(classes_path).index, class_names))

    def score_frames(self, samples):
        """Return one score per hop, from a window centered on it, for audio scaled to a peak of 1."""
        hop, interpreter = round(YAMNET_HOP_S * YAMNET_RATE), self.interpreter
        samples = np.pad(
            soxr.resample(samples / abs(samples).max(), SAMPLE_RATE, YAMNET_RATE), (YAMNET_WINDOW - hop) // 2
        )
        scores = []
        for window in np.lib.stride_tricks.sliding_window_view(samples, YAMNET_WINDOW)[::hop]:
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], window.copy())
            interpreter.invoke()
            scores.append(
                interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0, self.columns].max()
            )
        return np.array(scores)

    def fit_threshold(self, scenes):
        """Return the threshold with the best event F1 on `scenes`."""
        frames = [self.score_frames(scene.samples) for scene in scenes]

        def compute_f1(threshold):
            return score_events(scenes, [to_events(each >= threshold, YAMNET_HOP_S) for each in frames])[-1]

        return max(np.geomspace(0.004, 0.8, 24), key=compute_f1)


if __name__ == "__main__":
    main()
