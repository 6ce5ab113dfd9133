"""The model card: a model's description, training data, scores and license, in Markdown."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from sensord.model.card import LICENSE_HEADING, UNKNOWN_LICENSE
from sensord.model.manifest import Manifest
from trainer.data.dataset import Dataset
from trainer.scoring.precision import compute_tag_scores

Array = NDArray[np.floating]


def render_model_card(
    manifest: Manifest, paragraphs: Iterable[str], license_text: str, held_out: tuple[Dataset, Array] | None
) -> bytes:
    untrained_tags = [key for key in manifest.taxonomy.keys if key not in manifest.tags]
    sections = [
        f"# {manifest.name}",
        *paragraphs,
        f"It outputs {len(manifest.tags)} tags, and was trained on {len(manifest.training_clips)} clips. "
        "Their hashes are in the manifest. Never score it on them, or on a split that contains them.",
        f"Not trained, and so never reported: {', '.join(untrained_tags)}." if untrained_tags else "",
        *(_render_scores(manifest, *held_out) if held_out else ()),
        LICENSE_HEADING,
        license_text or UNKNOWN_LICENSE,
    ]
    return ("\n\n".join(section.strip() for section in sections if section) + "\n").encode()


def _render_scores(manifest: Manifest, dataset: Dataset, probabilities: Array) -> Iterator[str]:
    yield "## Scores"
    yield (
        f"On {len(dataset)} held-out clips. They also selected the epoch, the fusion and the thresholds, "
        "unless the recipe set those, so a separate test set will score slightly lower."
    )
    yield manifest.scores.get("warning", "")
    if "map3" in manifest.scores:
        yield f"MAP@3 {manifest.scores['map3']:.3f}, accuracy {manifest.scores['accuracy']:.3f}."
    for level in ("coarse", "fine"):
        if auprc := manifest.scores.get(level):
            yield f"{level.title()} AUPRC: {auprc['macro_auprc']:.3f} macro, {auprc['micro_auprc']:.3f} micro"
    rows = ["| tag | positives | average precision (95% interval) | threshold |", "|---|---|---|---|"]
    for tag in compute_tag_scores(dataset, probabilities):
        name, threshold, score = tag.key.replace("|", r"\|"), manifest.get_threshold(tag.key), "no positives"
        if tag.positive_count:
            score = f"{tag.average_precision:.2f} ({tag.low:.2f} to {tag.high:.2f})"
        rows.append(f"| {name} | {tag.positive_count} | {score} | {threshold:.3f} |")
    yield "\n".join(rows)
