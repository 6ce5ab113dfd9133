"""A run's report: one self-contained HTML file without scripts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from sensord.util.files import write_atomically
from trainer.data.dataset import Dataset
from trainer.data.taxonomies import get_categories, get_tag_names
from trainer.scoring.charts import HEIGHT, WIDTH, Chart, Series, build_line_chart
from trainer.scoring.precision import (
    Floats,
    compute_precision_recall,
    compute_tag_scores,
    iter_tag_predictions,
)
from trainer.scoring.ranking import compute_confusion_matrix
from trainer.scoring.scores import (
    METRIC_NAMES,
    compute_scores,
    describe_leakage,
    get_primary_metric_name,
    get_scorable_mask,
)

MAX_DROPPED_CLIP_COUNT = 50
MAX_LINES_PER_CHART = 6


def write_report(
    path: Path,
    title: str,
    dataset: Dataset,
    probabilities: Floats,
    *,
    history: Sequence[Mapping[str, Any]] = (),
    without_context: Floats | None = None,
    baselines: Mapping[str, Floats] | None = None,
    dropped: Mapping[str, float] | None = None,
    training: Dataset | None = None,
    run_metadata: Mapping[str, object] | None = None,
) -> None:
    """Write a report on held-out predictions. `baselines` are other systems' predictions for the same clips.

    A row of `history` has an epoch, and any of fold, train_loss, validation_loss and score.
    `dropped` maps clips of `training` to the fraction of epochs in which the loss monitor excluded them.
    """
    ablation = {} if without_context is None else {"without context": without_context}
    systems = {title: probabilities, **ablation, **(baselines or {})}
    rows = get_scorable_mask(dataset)
    confusion = compute_confusion_matrix(dataset.targets[rows].argmax(axis=1), probabilities[rows])
    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    page = environment.get_template("report.html").render(
        title=title,
        run_metadata=run_metadata or {},
        clip_count=int(rows.sum()),
        verified=dataset.verified.any(),
        leakage_warning=describe_leakage(dataset.select_rows(rows)),
        scores={name: _flatten_scores(compute_scores(dataset, values)) for name, values in systems.items()},
        tags=compute_tag_scores(dataset, probabilities),
        history_charts=_build_history_charts(history, get_primary_metric_name(dataset)),
        curves=_build_precision_recall_charts(dataset, probabilities),
        classes=get_tag_names(dataset.taxonomy),
        confusion=confusion.tolist() if dataset.single_label else None,
        dropped=None if dropped is None else _list_dropped_clips(dropped, training),
        width=WIDTH,
        height=HEIGHT,
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(page, "utf-8")


def _flatten_scores(scores: dict[str, Any]) -> dict[str, float]:
    summary = {"MAP@3": scores["map3"], "accuracy": scores["accuracy"]} if "map3" in scores else {}
    for level in filter(scores.get, ("coarse", "fine")):
        for key, name in METRIC_NAMES.items():
            summary[name if "map3" in scores else f"{level} {name}"] = scores[level][key]
    return summary


def _build_history_charts(history: Sequence[Mapping[str, Any]], metric_name: str) -> list[Chart]:
    """Return charts of loss and score by epoch, with one line per fold."""

    def build_series(label: str, key: str) -> list[Series]:
        points_by_fold = defaultdict(list)
        for row in history:
            if np.isfinite(row.get(key, np.nan)):
                points_by_fold[row.get("fold")].append((row["epoch"], row[key]))
        return [Series(label, *np.transpose(points)) for points in points_by_fold.values()]

    losses = build_series("training", "train_loss") + build_series("validation", "validation_loss")
    charts = {"Loss": losses, f"Validation {metric_name}": build_series("validation", "score")}
    return [build_line_chart(title, "epoch", series) for title, series in charts.items() if series]


def _build_precision_recall_charts(dataset: Dataset, probabilities: Floats) -> list[Chart]:
    """Return precision-recall charts for the coarse tags, then for each category's fine tags."""
    series = {}
    for key, truth, scores in iter_tag_predictions(dataset, probabilities):
        if truth.any():
            precision, recall, _ = compute_precision_recall(truth, scores)
            steps = np.r_[0, np.repeat(recall, 2)[:-1]], np.repeat(precision, 2)
            series[key] = Series(key.partition(".")[2], *steps)
    taxonomy, charts = dataset.taxonomy, []
    groups = {"Coarse tags" if taxonomy.fine else "Tags": list(range(len(taxonomy.coarse)))}
    groups |= {f"Fine tags of {category.name}": category.fine for category in get_categories(taxonomy)}
    for title, columns in groups.items():
        lines = [series[key] for column in columns if (key := taxonomy.keys[column]) in series]
        chart_count = -(-len(lines) // MAX_LINES_PER_CHART)
        for index in range(chart_count):
            subset = lines[len(lines) * index // chart_count : len(lines) * (index + 1) // chart_count]
            charts.append(build_line_chart(title, "recall", subset, unit_square=True))
    return charts


def _list_dropped_clips(dropped: Mapping[str, float], data: Dataset | None) -> list[tuple[str, float, str]]:
    """Return (name, fraction of epochs, labels) for the most frequently dropped clips."""
    names = sorted(filter(dropped.get, dropped), key=lambda name: -dropped[name])[:MAX_DROPPED_CLIP_COUNT]
    labels = {name: data.get_tags(row) for row, name in enumerate(data.names)} if data else {}
    return [(name, dropped[name], ", ".join(labels.get(name, ()))) for name in names]
