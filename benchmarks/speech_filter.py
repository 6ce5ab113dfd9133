"""Measure the capture speech filter's pass rate for clips with and without a voice.

python -m benchmarks.speech_filter ANNOTATIONS.csv PREDICTIONS.csv...

The predictions must come from models that did not train on those clips.
"""

from pathlib import Path

import numpy as np
import typer
from scipy.stats import binomtest

from sensord.capture.sampling import is_speech_possible
from sensord.settings import CaptureSettings
from trainer.data.read import read_labels
from trainer.scoring.predictions import read_predictions

VOICE_KEY = "coarse.human-voice"
THRESHOLDS = {0.02, 0.05, 0.1, 0.2, 0.3, 0.5, CaptureSettings().speech_threshold}


def main(annotations: Path, predictions: list[Path]) -> None:
    dataset = read_labels(annotations)
    keys = dataset.taxonomy.keys
    has_voice = dict(zip(dataset.names, dataset.targets[:, keys.index(VOICE_KEY)] > 0, strict=True))
    tags_by_clip = {
        name: dict(zip(keys, row, strict=True))
        for file in (read_predictions(path, dataset.taxonomy) for path in predictions)
        for name, row in zip(file.names, file.probabilities, strict=True)
    }
    is_voice = np.array([has_voice[name] for name in tags_by_clip])
    print("| threshold | voice clips passed | 95% interval | other clips passed |")
    print("|---|---|---|---|")
    for threshold in sorted(THRESHOLDS):
        settings = CaptureSettings(speech_threshold=threshold)
        passed = np.array([not is_speech_possible(tags, settings) for tags in tags_by_clip.values()])
        low, high = binomtest(int(passed[is_voice].sum()), int(is_voice.sum())).proportion_ci()
        voice_rate, other_rate = format_pass_rate(passed[is_voice]), format_pass_rate(passed[~is_voice])
        print(f"| {threshold} | {voice_rate} | {low:.0%} to {high:.0%} | {other_rate} |")


def format_pass_rate(passed: np.ndarray) -> str:
    return f"{passed.sum()} of {len(passed)} ({passed.mean():.0%})"


if __name__ == "__main__":
    typer.run(main)
