"""Score the starter on recordings and sensors that it did not train on, through the daemon's Tagger.

Usage: python -m benchmarks.starter DATA RUN [--previous MODEL] [--split validation] [--no-teachers]

RUN is the output of `trainer train starter`. Recordings are scored with RUN/model.zip, and each street clip
with the network in RUN/folds/model.zip that held out its sensor. It prints Markdown.
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np
import soxr
import torch

from sensord.audio.decode import Audio, decode
from sensord.model.archive import read_model
from sensord.model.tagger import Tagger
from sensord.synth import GENERATORS
from sensord.util.parallel import map_in_parallel
from trainer.data.dataset import concatenate_datasets
from trainer.data.features import hash_file
from trainer.data.read import read_dataset
from trainer.data.taxonomies import get_tag_names
from trainer.examples.teacher_settings import validate_distillation_settings
from trainer.examples.teachers import TeacherEnsemble
from trainer.pipelines.thresholds import split_members
from trainer.recipe import validate_recipe
from trainer.scenes.settings import validate_scene_settings
from trainer.scenes.split import assign_split
from trainer.scenes.task import read_held_out_folds
from trainer.scoring.precision import compute_average_precision

DATASETS = ["urbansound8k", "esc50", "outdoor/esc50", "outdoor/urbansound8k_8khz", "outdoor/fsc22"]
BIRDS = ["chirping_birds", "crow", "hen", "rooster"]
NATURE = [
    *BIRDS,
    "rain",
    "wind",
    "thunderstorm",
    "sea_waves",
    "crickets",
    "insects",
    "frog",
    "quiet",
    "water_drops",
]
# Each sound's dataset labels, and the coarse tag that must be raised.
URBAN_EVENTS = {
    "jackhammer": (["jackhammer"], "machinery-impact"),
    "siren": (["siren"], "alert-signal"),
    "horn": (["car_horn"], "alert-signal"),
    "dog": (["dog", "dog_bark"], "dog"),
    "engine": (["engine", "engine_idling", "generator"], "engine"),
    "music": (["street_music"], "music"),
    "voice": (["children_playing", "speech"], "human-voice"),
}
URBAN = [label for labels, _ in URBAN_EVENTS.values() for label in labels]
ADDED_TAGS = {
    "wind": ["wind"],
    "rain": ["rain"],
    "bird": BIRDS,
    "aircraft": ["airplane", "helicopter"],
    "bell": ["church_bells"],
}
SONYC_TAGS = [
    "engine",
    "machinery-impact",
    "non-machinery-impact",
    "powered-saw",
    "alert-signal",
    "music",
    "human-voice",
    "dog",
]
TAGS = [*SONYC_TAGS, *ADDED_TAGS]
COMMON_COLUMNS = [0, 2, 4, 5, 6, 7]  # The SONYC tags with at least ten positives.
SAMPLE_RATE, MAX_CLIPS_PER_SOURCE, RESAMPLE_COUNT = 32_000, 3, 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--previous", type=Path, help="another model file to compare with")
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--no-teachers", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    tagger = Tagger.load(options.run / "model.zip", "cpu")
    recipe = validate_recipe(tagger.manifest.members[0].recipe)
    scenes = validate_scene_settings(recipe.scenes)
    fold_taggers = split_members(read_model(options.run / "folds/model.zip"))
    print("CPU graphs:", *(each.manifest.members[0].cpu_precision for each in [tagger, *fold_taggers]))

    folds = read_held_out_folds(recipe, options.data / "sonyc", tagger.manifest.taxonomy)
    streets = concatenate_datasets(folds)
    truth = streets.present[:, : len(SONYC_TAGS)]
    street_audio = [read_audio(fold.clips) for fold in folds]

    def tag_streets(transform):
        return np.concatenate(
            [
                tag_audio(each, map(transform, audio))
                for each, audio in zip(fold_taggers, street_audio, strict=True)
            ]
        )

    recordings = read_recordings(options.data)
    splits = np.array([assign_split(clip.group, scenes) for clip, _ in recordings])
    clips, labels = select_recordings(recordings, splits == options.split)
    assert not {hash_file(clip.path) for clip in clips} & set(tagger.manifest.training_clips)
    audio, groups = read_audio(clips), np.array([clip.group for clip in clips])
    street_scores = tag_streets(lambda clip: clip)
    columns = {
        "starter": measure_recordings(tag_audio(tagger, audio) >= get_thresholds(tagger), labels, groups)
        | measure_streets(truth, street_scores)
    }

    if options.previous:
        previous = Tagger.load(options.previous, "cpu")
        hashes = set(previous.manifest.training_clips)
        trained_groups = [clip.group for clip, _ in recordings if hash_file(clip.path) in hashes]
        is_unseen = ~np.isin(groups, trained_groups)
        for name, each in (("starter, unseen by both", tagger), ("previous, unseen by both", previous)):
            is_raised = tag_audio(each, audio) >= get_thresholds(each)
            columns[name] = measure_recordings(is_raised[is_unseen], labels[is_unseen], groups[is_unseen])
    if not options.no_teachers:
        settings = validate_distillation_settings(recipe.distillation)
        teachers = TeacherEnsemble(settings, options.data, tagger.manifest.taxonomy, SAMPLE_RATE).teachers
        fit_clips, fit_labels = select_recordings(recordings, splits == "validation")
        for name, teacher in zip(settings.teachers, teachers, strict=True):
            scores, fit_scores, teacher_streets = (
                score_with_teacher(teacher, each)
                for each in (audio, read_audio(fit_clips), read_audio(streets.clips))
            )
            thresholds = fit_teacher_thresholds(scenes, fit_scores, fit_labels, teacher_streets, truth)
            columns[name] = measure_recordings(scores > thresholds, labels, groups) | measure_streets(
                truth, teacher_streets
            )
    print_table(
        ["measure", *columns],
        [[row, *(column.get(row, "") for column in columns.values())] for row in columns["starter"]],
    )
    print_street_tags(truth, street_scores, get_thresholds(tagger))
    print_robustness(tagger, truth, street_scores, tag_streets)


def read_recordings(data_directory):
    """Return every (clip, dataset label) pair."""
    datasets = [read_dataset(data_directory / name) for name in DATASETS]
    return [
        (clip, get_tag_names(dataset.taxonomy)[row.argmax()].replace("-", "_"))
        for dataset in datasets
        for clip, row in zip(dataset.clips, dataset.present, strict=True)
    ]


def select_recordings(recordings, is_selected):
    """Return the scored clips and their labels, with a few clips per source so that no source dominates."""
    scored_labels = {*NATURE, *URBAN, *(label for labels in ADDED_TAGS.values() for label in labels)}
    by_source = {}
    for (clip, label), selected in zip(recordings, is_selected, strict=True):
        if selected and label in scored_labels:
            by_source.setdefault((clip.group, label), []).append((clip, label))
    clips, labels = zip(
        *(pair for pairs in by_source.values() for pair in pairs[:MAX_CLIPS_PER_SOURCE]), strict=True
    )
    return clips, np.array(labels)


def read_audio(clips):
    return [decode(clip.path.read_bytes()) for clip in clips]


def tag_audio(tagger, clips):
    """Return (clips, TAGS), with NaN for a tag that the model lacks."""
    results = map_in_parallel(tagger.tag, list(clips), "Tagging")
    return np.array([[tags.get(f"coarse.{name}", np.nan) for name in TAGS] for tags in results])


def get_thresholds(tagger):
    return np.array([tagger.manifest.get_threshold(f"coarse.{name}") for name in TAGS])


def score_with_teacher(teacher, clips):
    def score_clip(clip):
        samples = torch.tensor(resample_audio(clip, SAMPLE_RATE).samples)
        samples = samples.repeat(1 + SAMPLE_RATE // len(samples))[None]
        return teacher.map_to_tags(teacher.predict_logits(samples))[0, : len(TAGS)].sigmoid().numpy()

    return np.array([score_clip(clip) for clip in clips])


def fit_teacher_thresholds(scenes, scores, labels, street_scores, street_truth):
    """Apply the recipe's false-positive rates to a teacher, on validation recordings and all streets."""
    thresholds = []
    for column, tag in enumerate(TAGS):
        own_labels = list_possible_labels(scenes, tag)
        negatives = {"urban": scores[np.isin(labels, URBAN) & ~np.isin(labels, own_labels), column]}
        if tag in SONYC_TAGS:
            negatives["nature"] = scores[np.isin(labels, NATURE), column]
            is_exempt = tag in scenes.false_positives["streets"].exempt
            negatives["common_street_sounds" if is_exempt else "streets"] = street_scores[
                ~street_truth[:, column], column
            ]
        thresholds.append(
            max(
                np.quantile(values, 1 - scenes.false_positives[name].rate, method="higher")
                for name, values in negatives.items()
                if len(values)
            )
        )
    return np.array(thresholds)


def list_possible_labels(scenes, tag):
    """Return the dataset labels in which `tag` is present or unsure, which are no negatives for it."""
    own_labels = [label for names, name in URBAN_EVENTS.values() if name == tag for label in names]
    entries = [entry for pool in scenes.events.values() if tag in pool.unsure for entry in pool.clips]
    return own_labels + [label for entry in entries for label in entry.partition(":")[2].split(",")]


def measure_recordings(is_raised, labels, groups):
    """Return each measure with a 95% interval from resampling the source recordings."""
    unique_groups, group_indices = np.unique(groups, return_inverse=True)
    counts = np.random.default_rng(0).poisson(1, (RESAMPLE_COUNT, len(unique_groups)))
    weights = np.vstack([np.ones(len(unique_groups)), counts])[:, group_indices]

    def compute_rate(names, columns):
        rows = np.isin(labels, names)
        with np.errstate(invalid="ignore"):
            return weights[:, rows] @ is_raised[rows][:, columns].any(axis=1) / weights[:, rows].sum(axis=1)

    def describe_rate(names, columns):
        source_count = len(set(groups[np.isin(labels, names)]))
        return f"{format_interval(compute_rate(names, columns))}, {source_count} sources"

    recalls = [compute_rate(names, [TAGS.index(tag)]) for names, tag in URBAN_EVENTS.values()]
    measures = {
        "nature raises a SONYC tag": describe_rate(NATURE, range(len(SONYC_TAGS))),
        "mean recall of urban events": format_interval(np.mean(recalls, axis=0)),
        **{
            f"recall: {name}": describe_rate(names, [TAGS.index(tag)])
            for name, (names, tag) in URBAN_EVENTS.items()
        },
    }
    for tag, names in ADDED_TAGS.items():
        measures[f"recall: {tag}"] = describe_rate(names, [TAGS.index(tag)])
        measures[f"false {tag} on urban events"] = describe_rate(URBAN, [TAGS.index(tag)])
    return measures


def measure_streets(truth, scores):
    rows = np.random.default_rng(0).integers(len(truth), size=(RESAMPLE_COUNT, len(truth)))
    values = np.array([compute_macro_and_micro(truth[each], scores[each]) for each in [slice(None), *rows]])
    return {
        "streets, macro": format_interval(values[:, 0], 3),
        "streets, micro": format_interval(values[:, 1], 3),
    }


def compute_macro_and_micro(truth, scores):
    per_tag = [compute_average_precision(truth[:, column], scores[:, column]) for column in COMMON_COLUMNS]
    return np.mean(per_tag), compute_average_precision(truth, scores[:, : len(SONYC_TAGS)])


def print_street_tags(truth, scores, thresholds):
    rows = []
    for column, tag in enumerate(TAGS):
        is_raised = scores[:, column] >= thresholds[column]
        cells = ["not labeled", f"{is_raised.sum()} of {len(truth)} raised", ""]
        if tag in SONYC_TAGS:
            is_present = truth[:, column]
            precision = compute_average_precision(is_present, scores[:, column])
            cells = [
                f"{precision:.2f}",
                f"{(is_raised & is_present).sum()} of {is_present.sum()}",
                (is_raised & ~is_present).sum(),
            ]
        rows.append([tag, thresholds[column], *cells])
    print_table(["tag", "threshold", "average precision on streets", "found", "false"], rows)


def print_robustness(tagger, truth, scores, tag_streets):
    transforms = {
        "at 16 kHz": lambda clip: resample_audio(clip, 16_000),
        "at 8 kHz": lambda clip: resample_audio(clip, 8000),
        "50 dB quieter": lambda clip: replace(clip, samples=clip.samples * 10**-2.5),
        "with ten clicks a second": add_clicks,
    }
    rows = []
    for name, transform in transforms.items():
        changed = tag_streets(transform)
        figures = (
            *compute_macro_and_micro(truth, changed),
            abs(changed - scores).mean(),
            changed[:, 1].mean(),
        )
        rows.append([name, *(f"{figure:.3f}" for figure in figures)])
    print_table(["street clips", "macro", "micro", "mean change", "mean machinery-impact"], rows)
    rng = np.random.default_rng(1)
    for name in ("hum", "hiss", "clicks"):
        clips = [
            Audio(
                GENERATORS[name](rng, 10, SAMPLE_RATE) + rng.normal(0, 1e-3, 10 * SAMPLE_RATE).astype("f"),
                SAMPLE_RATE,
            )
            for _ in range(25)
        ]
        is_raised = (tag_audio(tagger, clips) >= get_thresholds(tagger)).any(axis=1)
        print(f"Synthetic {name}: {is_raised.sum()} of 25 raise a tag")


def add_clicks(clip):
    """Add 1 ms pulses at 10 Hz, 26 dB above the clip's RMS, as from Wi-Fi interference."""
    is_pulse = np.arange(len(clip.samples)) % (clip.sample_rate // 10) < clip.sample_rate // 1000
    return replace(clip, samples=clip.samples + is_pulse * np.float32(20 * clip.samples.std()))


def resample_audio(clip, sample_rate):
    return Audio(soxr.resample(clip.samples, clip.sample_rate, sample_rate), sample_rate)


def format_interval(values, decimals=2):
    """The first value is the estimate, and the rest are its resamples."""
    low, high = np.nanpercentile(values[1:], [2.5, 97.5])
    return f"{values[0]:.{decimals}f} ({low:.2f} to {high:.2f})"


def print_table(titles, rows):
    lines = [titles, ["---"] * len(titles), *rows]
    print("", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)


if __name__ == "__main__":
    main()
