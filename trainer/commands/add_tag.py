"""`trainer add-tag`: add a coarse tag to a model from a few examples."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from sensord.model import archive
from sensord.util.cpu import configure_worker_process
from sensord.util.errors import SensordError
from trainer.data.overwrite import check_output_file
from trainer.data.runs import resolve_model_path
from trainer.pipelines.add_tag import DEFAULT_FALSE_POSITIVE_RATE, add_tag

MAX_LISTED_MISS_COUNT = 10


def run_add_tag(
    name: Annotated[str, Argument(help="The new tag is coarse.NAME.")],
    examples: Annotated[list[Path], Option(help="A directory of about 20 clips of the sound. Repeatable.")],
    output_path: Annotated[Path, Option("--out", help="The model file to write.")],
    model: Annotated[Path | None, Option(help="The model to extend.", show_default="the starter")] = None,
    background: Annotated[
        list[Path] | None, Option(help="A directory of your site's audio without the sound. Repeatable.")
    ] = None,
    false_positive_rate: Annotated[
        float,
        Option(min=0, max=0.2, help="The fraction of street and --background clips that may get the tag."),
    ] = DEFAULT_FALSE_POSITIVE_RATE,
) -> None:
    """Add a tag from about 20 examples. The model's other tags are unchanged."""
    model_path = resolve_model_path(archive.resolve_model_path(model))
    if output_path.is_dir():
        raise SensordError(f"--out is the model file to write; try {output_path / 'model.zip'}")
    check_output_file(output_path, [model_path, archive.STARTER_MODEL_PATH, *examples])
    configure_worker_process()
    name = name.removeprefix("coarse.")
    fitted, missed_paths = add_tag(
        archive.read_model(model_path), name, examples, background or [], output_path, false_positive_rate
    )
    echo(f"coarse.{name}, cross-validated at its threshold of {fitted.threshold:.3f}:")
    for line in fitted.describe_scores():
        echo(f"  {line}")
    for path in missed_paths[:MAX_LISTED_MISS_COUNT]:
        echo(f"  Missed: {path}")
    echo("The examples have no groups, so recall is inflated if several are cut from one recording.")
    echo(f"Wrote {output_path}. The other tags are unchanged.")
