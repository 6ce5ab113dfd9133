"""Writing model.zip from members and a head."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from sensord.model.archive import CARD_FILENAME, ModelFile, write_model
from sensord.model.manifest import Manifest
from sensord.model.tagger import Tagger
from trainer.data.dataset import Dataset
from trainer.export.card import render_model_card
from trainer.export.graphs import trace_module
from trainer.scoring.precision import fit_thresholds, iter_tag_predictions
from trainer.scoring.scores import compute_scores, describe_leakage

HEAD_FILENAME = "head.onnx"
MIN_POSITIVE_COUNT = 5  # For a tag's error rates to be stated.

HeldOutPredictions = tuple[Dataset, NDArray[np.floating]]  # By networks that did not train on the clips.


class MeanHead(nn.Module):
    """The head of a cross-validated model: (n, members, keys) -> (n, keys)."""

    def forward(self, members: Tensor) -> Tensor:
        return members.mean(1)


def export_head_graph(head: nn.Module, member_count: int, key_count: int) -> onnx.ModelProto:
    return trace_module(head, {"members": torch.full((1, member_count, key_count), 0.5)})


def save_model(
    path: Path,
    manifest: Manifest,
    files: Mapping[str, bytes],
    paragraphs: Sequence[str],
    license_text: str = "",
    held_out: HeldOutPredictions | None = None,
) -> None:
    """Add scores, missing thresholds and the model card, verify that the model runs, and write it."""
    if held_out:
        thresholds = fit_thresholds(*held_out) | manifest.thresholds
        scores = compute_scores(*held_out) | {"error_rates": _compute_error_rates(*held_out, thresholds)}
        manifest = manifest.model_copy(update={"thresholds": thresholds, "scores": scores})
    Tagger(ModelFile(manifest, files, manifest.name), "cpu")  # A daemon may hot-reload `path`.
    card = render_model_card(manifest, paragraphs, license_text, held_out)
    write_model(path, manifest, {**files, CARD_FILENAME: card})


def _compute_error_rates(
    dataset: Dataset, probabilities: NDArray[np.floating], thresholds: Mapping[str, float]
) -> dict[str, Any]:
    """Return each tag's precision and recall at its threshold, for `sensord report`."""
    tags = {}
    for key, truth, scores in iter_tag_predictions(dataset, probabilities):
        is_raised, positive_count = scores >= thresholds[key], int(truth.sum())
        if positive_count >= MIN_POSITIVE_COUNT:
            precision = round(float(truth[is_raised].mean()), 3) if is_raised.any() else None
            recall = round(float(is_raised[truth].mean()), 3)
            tags[key] = {"precision": precision, "recall": recall, "positives": positive_count}
    description = f"{len(dataset)} held-out clips, which also set the thresholds. {describe_leakage(dataset)}"
    return {"dataset": description.strip(), "tags": tags}
