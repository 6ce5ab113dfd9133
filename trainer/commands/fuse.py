"""`trainer fuse`: the weighted geometric mean of prediction files or of models."""

import math
import re
import zipfile
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from sensord.util.errors import SensordError
from trainer.data.overwrite import check_output_file
from trainer.data.runs import MODEL_FILE, resolve_model_path
from trainer.ensemble.fuse import fuse_prediction_files


def run_fuse(
    inputs: Annotated[list[Path], Argument(help="Prediction files, or model files or run directories.")],
    out: Annotated[Path, Option(help="A CSV file for predictions; a .zip file or a directory for models.")],
    weights: Annotated[
        str | None, Option(help="Such as 0.4,0.2,0.4.", show_default="fitted on --data, or else equal")
    ] = None,
    data: Annotated[
        Path | None,
        Option("--data", "--annotations", help="Labels to fit weights and thresholds on. Models need audio."),
    ] = None,
    split: Annotated[str, Option(help="The split of --data to fit on.")] = "validate",
) -> None:
    """Combine systems by a weighted geometric mean. Fusing models writes one deployable model.zip."""
    paths = [resolve_model_path(path) for path in inputs]
    is_model = [path.suffix.lower() == ".zip" or zipfile.is_zipfile(path) for path in paths]
    if len(paths) < 2 or len(set(is_model)) > 1:
        raise SensordError("expected two or more prediction files, or two or more models, but not both kinds")
    parsed_weights = _parse_weights(weights, len(paths)) if weights else None
    if all(is_model) and out.suffix.lower() != ".zip":
        out /= MODEL_FILE
    check_output_file(out, [*paths, data])
    if all(is_model):
        from trainer.pipelines.fuse import fuse_model_files  # Deferred, because it imports torch.

        final_weights = fuse_model_files(paths, parsed_weights, data, split, out)
    else:
        final_weights = fuse_prediction_files(paths, parsed_weights, data, split, out)
    for path, weight in zip(paths, final_weights, strict=True):
        echo(f"{weight / sum(final_weights):.3f}  {path}")
    echo(f"Wrote {out}")


def _parse_weights(text: str, count: int) -> list[float]:
    try:
        weights = [float(part) for part in re.split(r"[,\s]+", text.strip("[]() "))]
    except ValueError:
        weights = []
    if len(weights) != count or not any(weights) or not all(0 <= weight < math.inf for weight in weights):
        raise SensordError(f"--weights needs {count} comma-separated numbers >= 0, not all 0: {text!r}")
    return weights
