"""`sensord model`: describe a model file."""

import json
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import typer

from sensord.model.archive import STARTER_MODEL_NAME, read_model, resolve_model_path
from sensord.model.card import LICENSE_HEADING, extract_license, extract_scores, read_card
from sensord.util.formatting import escape_unprintable


def run_model(
    file: Annotated[str, typer.Argument(help="A model.zip, or `starter`.")] = STARTER_MODEL_NAME,
    card: Annotated[bool, typer.Option("--card", help="Print the whole model card.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Print a model's id, tags, thresholds, scores and license."""
    model = read_model(resolve_model_path(file), include_weights=False)
    manifest, license_text = model.manifest, extract_license(model)
    thresholds = {key: manifest.get_threshold(key) for key in manifest.taxonomy.keys if key in manifest.tags}
    if as_json:
        fields = {
            "id": model.id,
            "tags": list(thresholds),
            "thresholds": thresholds,
            "scores": manifest.scores,
        }
        typer.echo(json.dumps(fields | {"license": license_text, "card": read_card(model)}))
        return
    width = max(map(len, thresholds))
    rows = (f"{key:{width}}  {threshold:9.3f}" for key, threshold in thresholds.items())
    scores = extract_scores(model) or "## Scores\n\nThe model has no held-out scores."
    sections = (
        [read_card(model)]
        if card
        else [scores, *_format_score_notes(manifest.scores), LICENSE_HEADING, license_text]
    )
    table = "\n".join([f"{'tag':{width}}  threshold", *rows])
    for line in "\n\n".join([model.id, table, *sections]).splitlines():
        typer.echo(escape_unprintable(line))


def _format_score_notes(scores: Mapping[str, Any]) -> Iterator[str]:
    if warning := scores.get("warning"):
        yield f"Warning: {warning}"
    for key, added in scores.get("added_tags", {}).items():
        rates = ", ".join(f"{rate:.1%} on {kind}" for kind, rate in added["false_positive_rate"].items())
        recall = f"recall {added['recall']:.0%}"
        yield f"{key}, added from {added['examples']} examples: {recall}; false positives {rates}"
