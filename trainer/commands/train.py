"""`trainer train`: train a recipe on labeled audio and write model.zip."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from sensord.util.cpu import configure_worker_process
from trainer.commands import RunOption, SetOption
from trainer.recipe import load_recipe


def run_train(
    recipe: Annotated[str, Argument(help="A name from `trainer recipes`, or a TOML file.")],
    data: Annotated[Path, Option(help="A directory of labeled audio, or its CSV file.")],
    output_directory: RunOption,
    assignments: SetOption = None,
    init: Annotated[Path | None, Option(help="Initial weights: a model.zip or PANNs' CNN10.")] = None,
    taxonomy: Annotated[Path | None, Option(help="A taxonomy file, for tags other than SONYC's.")] = None,
    cache: Annotated[
        Path | None, Option(help="The feature cache, which runs can share.", show_default="OUT/features")
    ] = None,
) -> None:
    """Train a recipe, on CUDA if there is a GPU, and write OUT/model.zip and OUT/report.html."""
    path_assignments = [f"{key}={path}" for key, path in (("init", init), ("taxonomy", taxonomy)) if path]
    loaded_recipe = load_recipe(recipe, [*(assignments or []), *path_assignments])

    # Importing torch takes seconds, so report recipe errors first.
    from trainer.pipelines.train import train_recipe
    from trainer.training import distributed

    configure_worker_process(trim_threshold_mib=1024)
    with distributed.join_process_group():
        model_path = train_recipe(loaded_recipe, data, output_directory, cache_directory=cache)
        if distributed.is_main_process():
            echo(f"Wrote {model_path}")
