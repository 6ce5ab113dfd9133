"""Fusing model files, with weights and thresholds optionally fitted on labeled audio."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from sensord.model.tagger import Tagger
from sensord.util.errors import DatasetError
from trainer.data.read import read_dataset, select_split_rows
from trainer.ensemble.fuse import fit_weights, fuse_predictions
from trainer.ensemble.fuse_models import fuse_models
from trainer.ensemble.join import get_shared_taxonomy
from trainer.pipelines.predict import predict_clips


def fuse_model_files(
    paths: Sequence[Path], weights: list[float] | None, data: Path | None, split: str, output_path: Path
) -> list[float]:
    """Write the fused model, and return its weights: `weights`, else fitted on `data`, else equal."""
    held_out = None
    if data:
        taggers = [Tagger.load(path) for path in paths]
        dataset = read_dataset(data, get_shared_taxonomy([tagger.manifest for tagger in taggers]))
        dataset = dataset.select_rows(select_split_rows(dataset.clips, split, data))
        results = [predict_clips(tagger, dataset.clips) for tagger in taggers]
        is_held_out = ~np.any([result.is_training_clip for result in results], 0)
        if not is_held_out.any():
            raise DatasetError(f"the models trained on every clip of the split {split!r}; none is held out")
        truth = dataset.select_rows(is_held_out)
        systems = np.stack([result.probabilities[is_held_out] for result in results], 1)
        weights = weights or fit_weights(systems, truth)
        single_label = all(tagger.manifest.single_label for tagger in taggers)
        held_out = truth, fuse_predictions(systems, weights, dataset.taxonomy, single_label)
    weights = weights or [1.0] * len(paths)
    fuse_models(paths, weights, output_path, "fused", held_out)
    return weights
