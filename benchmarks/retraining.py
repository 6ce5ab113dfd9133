"""Measure the effect of `trainer retrain` on SONYC sensors that are not in a model's training data.

    python -m benchmarks.retraining MODEL.zip SONYC_DIR SENSOR... [--trial true shuffled no-speech]

The sensors' clips become labeled captures. The same model is retrained three times, each time with
another third of the days held out, so that every clip is scored once.

true        the data set's labels
shuffled    the training clips' labels are permuted at random
no-speech   one retraining on the clips with no voice, as under the speech filter; the others are held out
"""

import argparse
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sensord.audio.decode import decode
from sensord.capture.clip import CapturedClip
from sensord.capture.directory import CaptureDirectory
from sensord.capture.split import PERIOD_MS, get_split_at
from sensord.model.tagger import Tagger
from sensord.settings import Settings
from sensord.util.cpu import configure_worker_process
from trainer.data.dataset import Clip, Dataset
from trainer.data.read import read_dataset
from trainer.pipelines.predict import predict_clips
from trainer.retrain.pipeline import run_retraining
from trainer.scoring.precision import compute_average_precision

VOICE_KEY, MIN_POSITIVE_COUNT = "coarse.human-voice", 5


def get_day_indices(clips: Sequence[Clip]):
    days = [(clip.context.year, clip.context.week, clip.context.day) for clip in clips]
    return np.unique(days, axis=0, return_inverse=True)[1]


def assign_times_ms(clips, held_out):
    """Return times in one period per day, in each clip's split. SONYC's own times have only the hour."""
    return get_day_indices(clips) * PERIOD_MS + ~held_out * PERIOD_MS // 2


def train_candidate(options, dataset: Dataset, times, label_rows) -> Tagger | None:
    """Capture clip i at `times[i]` with the labels of `label_rows[i]`. Returns the candidate, or None."""
    with tempfile.TemporaryDirectory() as name:
        state_dir = Path(name)
        shutil.copy(options.model, state_dir / "model.zip")
        captures = CaptureDirectory(state_dir / "captures")
        for clip, time_ms, row in zip(dataset.clips, times.tolist(), label_rows, strict=True):
            labeled_columns = np.flatnonzero(dataset.labeled[row])
            record = CapturedClip(
                name=clip.path.stem.replace("_", "-"),
                sensor_id=clip.group,
                recorded_at=time_ms,
                captured_at=time_ms,
                timezone="UTC",
                context=clip.context,
                reason="random",
                model="",
                probabilities={},
                suggested=(),
                labels={dataset.taxonomy.keys[k]: bool(dataset.present[row, k]) for k in labeled_columns},
            )
            captures.add_clip(record, decode(clip.path.read_bytes()))
        start_s = time.process_time()
        outcome = run_retraining(Settings(state_dir=state_dir), assignments=options.set, promote=False)
        splits = [get_split_at(time_ms) for time_ms in times]
        print(f"  {splits.count('train')} to train, {splits.count('validate')} held out: {outcome.message}")
        if not (decision := outcome.decision):
            return None
        print(
            f"  {decision.before:.3f} -> {decision.after:.3f}, at least {decision.gain_lower_bound:+.3f};"
            f" {time.process_time() - start_s:.0f} s of CPU"
        )
        return Tagger.load(state_dir / "retraining/candidate.zip")


def compute_metrics(truth, probabilities, scored_columns):
    macro = np.nanmean([compute_average_precision(truth[:, k], probabilities[:, k]) for k in scored_columns])
    return macro, compute_average_precision(truth, probabilities), np.mean((truth - probabilities) ** 2)


def run_cross_validation(options, dataset: Dataset, before, shuffled):
    after, rng = before.copy(), np.random.default_rng(0)
    days = get_day_indices(dataset.clips)
    thirds = np.sort(days).searchsorted(days) * 3 // len(days)  # Chronological, and split between days.
    for third in range(3):
        held_out, rows = thirds == third, np.arange(len(dataset))
        if shuffled:
            rows[~held_out] = rng.permutation(rows[~held_out])
        if candidate := train_candidate(options, dataset, assign_times_ms(dataset.clips, held_out), rows):
            after[held_out] = predict_clips(candidate, dataset.select_rows(held_out).clips).probabilities

    coarse_count = len(dataset.taxonomy.coarse)
    truth, pair = dataset.present[:, :coarse_count], [before[:, :coarse_count], after[:, :coarse_count]]
    scored_columns = np.flatnonzero(truth.sum(0) >= MIN_POSITIVE_COUNT)
    resamples = rng.integers(len(truth), size=(1000, len(truth)))
    changes = [
        np.diff([compute_metrics(truth[d], p[d], scored_columns) for p in pair], axis=0)[0] for d in resamples
    ]
    names = (
        f"macro average precision, {len(scored_columns)} tags",
        "micro average precision",
        "squared error",
    )
    columns = (
        *(compute_metrics(truth, p, scored_columns) for p in pair),
        *np.percentile(changes, [2.5, 97.5], axis=0),
    )
    for name, old, new, low, high in zip(names, *columns, strict=True):
        print(f"  {name}: {old:.3f} -> {new:.3f} (change, 95% interval: {low:+.3f} to {high:+.3f})")


def run_without_speech(options, dataset: Dataset, before):
    column = dataset.taxonomy.keys.index(VOICE_KEY)
    has_voice = dataset.present[:, column]
    if candidate := train_candidate(
        options, dataset, assign_times_ms(dataset.clips, has_voice), range(len(dataset))
    ):
        pair = (
            before[has_voice, column],
            predict_clips(candidate, dataset.clips).probabilities[has_voice, column],
        )
        threshold = Settings().capture.speech_threshold
        for name, probabilities in zip(("before", "after"), pair, strict=True):
            print(
                f"  {name}: mean {VOICE_KEY} {probabilities.mean():.3f}"
                f" on {len(probabilities)} clips with a voice,"
                f" of which the speech filter misses {np.sum(probabilities < threshold)}"
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("sensors", nargs="+")
    parser.add_argument("--trial", nargs="+", choices=["true", "shuffled", "no-speech"], default=["true"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()

    configure_worker_process()
    tagger = Tagger.load(options.model)
    dataset = read_dataset(options.data, tagger.manifest.taxonomy)
    dataset = dataset.select_rows([clip.group in options.sensors and clip.verified for clip in dataset.clips])
    before = predict_clips(tagger, dataset.clips)
    if before.is_training_clip.any():
        parser.error(f"the model has trained on {before.is_training_clip.sum()} of these sensors' clips")
    for trial in options.trial:
        print(f"{trial}: {tagger.model_id}, {len(dataset)} clips")
        if trial == "no-speech":
            run_without_speech(options, dataset, before.probabilities)
        else:
            run_cross_validation(options, dataset, before.probabilities, trial == "shuffled")


if __name__ == "__main__":
    main()
