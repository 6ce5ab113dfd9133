"""`trainer evaluate`: score a prediction file against verified labels."""

import json
from pathlib import Path
from typing import Annotated, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text
from typer import Argument, Option, echo

from sensord.util.errors import DatasetError
from trainer.data.overwrite import check_output_file
from trainer.data.runs import resolve_model_path
from trainer.data.taxonomies import read_taxonomy
from trainer.scoring.evaluation import find_training_clips, find_unpredicted_tags, load_evaluation_split
from trainer.scoring.scores import METRIC_NAMES, compute_scores


def run_evaluate(
    predictions: Annotated[Path, Argument(help="A CSV file in the format of `trainer predict`.")],
    annotations: Annotated[Path, Option(help="The labels: a CSV file, or a data directory.")],
    split: Annotated[
        str | None,
        Option(help="train, validate, test or all.", show_default="the first of validate, test, train"),
    ] = None,
    taxonomy: Annotated[Path | None, Option(help="A taxonomy file, for tags other than SONYC's.")] = None,
    model: Annotated[
        Path | None,
        Option(help="The model, to exclude its training clips. Not needed for files from `trainer predict`."),
    ] = None,
    report: Annotated[Path | None, Option(help="Also write an HTML report to this file.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score predictions with the DCASE 2020 task 5 metrics, and with MAP@3 for single-label data."""
    model_path = model and resolve_model_path(model)
    if report:
        check_output_file(report, [predictions, annotations, taxonomy, model_path], "--report")
    custom_taxonomy = read_taxonomy(taxonomy) if taxonomy else None
    split, truth, probabilities = load_evaluation_split(predictions, annotations, split, custom_taxonomy)
    is_training = find_training_clips(truth, predictions, annotations, model_path)
    if is_training.all():
        raise DatasetError(
            f"the model trained on all {len(truth)} clips of the split {split!r}, so none can be scored"
        )
    if is_training.any():
        echo(f"Excluded {is_training.sum()} clips that the model trained on.", err=True)
    truth, probabilities = truth.select_rows(~is_training), probabilities[~is_training]
    if not (scores := compute_scores(truth, probabilities)):
        raise DatasetError(f"the split {split!r} has no positives at any level that {predictions} predicts")

    echo(f"Scored the {len(truth)} verified clips of the split {split!r}.", err=True)
    if keys := [key for key in find_unpredicted_tags(truth, probabilities) if key.split(".")[0] in scores]:
        echo(f"Missing columns, scored as zeros: {', '.join(keys)}.", err=True)
    if report:
        from trainer.scoring.report import write_report

        write_report(report, predictions.name, truth, probabilities)
    if as_json:
        echo(json.dumps(scores, indent=2))
    else:
        _print_scores(scores)


def _print_scores(scores: dict[str, Any]) -> None:
    levels = [level for level in ("coarse", "fine") if level in scores]
    table = Table("", *levels, box=None, pad_edge=False)
    for key, title in METRIC_NAMES.items():
        table.add_row(title, *(f"{scores[level][key]:.4f}" for level in levels), style="bold")
    for name in scores[levels[0]]["class_auprc"] if levels else ():
        areas = [scores[level]["class_auprc"].get(name) for level in levels]
        cells = ["no positives" if area is None else f"{area:.4f}" for area in areas]
        table.add_row(Text(f"  {name}"), *cells)
    Console().print(table)
    if "map3" in scores:
        echo(f"MAP@3 {scores['map3']:.4f}, accuracy {scores['accuracy']:.4f}")
    if "warning" in scores:
        echo(scores["warning"])
