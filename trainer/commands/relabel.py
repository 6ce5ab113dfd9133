"""`trainer relabel`: write a copy of a dataset with its unverified labels corrected."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from trainer.data.runs import resolve_run_directory
from trainer.pipelines.relabel import CHANGES_FILE, RelabelPolicy, relabel_dataset


def run_relabel(
    runs: Annotated[list[Path], Argument(help="Cross-validated runs, whose predictions are averaged.")],
    data: Annotated[Path, Option(help="The training data of the runs. It is not modified.")],
    output_directory: Annotated[Path, Option("--out", help="A new directory for `trainer train --data`.")],
    noise: Annotated[
        float, Option(min=0, max=1, help="The expected fraction of incorrect unverified labels.")
    ] = RelabelPolicy.noise_rate,
    confidence: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            help="The minimum probability for replacing a label; 0 replaces all, as in the paper.",
            show_default="estimated from the verified clips",
        ),
    ] = None,
    promote_at: Annotated[
        float, Option(min=0, help="Give a clip full weight if its label has at least this probability.")
    ] = RelabelPolicy.promotion_threshold,
    weight: Annotated[float, Option(min=0, help="Weight of other unverified clips.")] = RelabelPolicy.weight,
    all_unverified: Annotated[
        bool, Option("--doubt-all", help="Treat every training clip as unverified.")
    ] = False,
) -> None:
    """Replace or promote unverified labels, using only out-of-fold predictions."""
    policy = RelabelPolicy(noise, confidence, promote_at, weight, all_unverified)
    runs = [resolve_run_directory(run) for run in runs]
    clip_count, changes = relabel_dataset(runs, data, output_directory, policy)
    counts = Counter(change.kind for change in changes)
    summary = ", ".join(f"{count} {kind}" for kind, count in counts.items()) or "none changed"
    echo(f"Labels of {clip_count} unverified clips: {summary}. See {output_directory / CHANGES_FILE}.")
    echo(f"Train on the result with --data {output_directory}")
