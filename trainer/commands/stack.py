"""`trainer stack`: one model from several cross-validated runs."""

from pathlib import Path
from typing import Annotated

import typer

from sensord.model.archive import read_model
from sensord.util.errors import SensordError
from trainer.data.overwrite import check_run_directory
from trainer.data.read import read_labels
from trainer.data.runs import MODEL_FILE, resolve_run_directory
from trainer.scoring.scores import describe_leakage, get_primary_metric_name


def run_stack(
    runs: Annotated[list[Path], typer.Argument(help="Directories of cross-validated runs.")],
    data: Annotated[Path, typer.Option(help="The runs' training data. Only its labels are read.")],
    out: Annotated[Path, typer.Option(help="Directory for model.zip, report.html and out_of_fold.csv.")],
    c: Annotated[float, typer.Option("--c", min=1e-6, help="The inverse strength of the L2 penalty.")] = 1,
) -> None:
    """Combine runs by logistic regression on their out-of-fold predictions."""
    runs = [resolve_run_directory(run) for run in runs]
    if out.suffix == ".zip":
        raise SensordError(f"--out is the directory for model.zip; try {out.with_suffix('')}")
    if out.resolve() in {run.resolve() for run in runs}:
        raise SensordError(f"{out} is one of the runs; choose another --out")
    check_run_directory(out, [data])
    dataset = read_labels(data, read_model(runs[0] / MODEL_FILE, include_weights=False).manifest.taxonomy)

    # Deferred, so that argument errors are reported before the slow torch import.
    from trainer.ensemble.stack import stack_runs

    scores = stack_runs(runs, dataset, out / MODEL_FILE, c=c)
    typer.echo(f"Cross-validated {get_primary_metric_name(dataset)}:")
    for name, score in scores.items():
        typer.echo(f"  {score:.3f}  {name}")
    if warning := describe_leakage(dataset.select_rows(dataset.get_split_rows("train"))):
        typer.echo(warning)
    typer.echo(f"Wrote {out / MODEL_FILE}")
