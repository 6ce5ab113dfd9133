"""`trainer distill`: distill a model or an ensemble into one small network."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from sensord.util.cpu import configure_worker_process
from sensord.util.errors import SensordError
from trainer.commands import ModelArgument, RunOption, SetOption
from trainer.data.overwrite import check_run_directory
from trainer.data.runs import MODEL_FILE, resolve_model_path
from trainer.recipe import load_recipe


def run_distill(
    teacher: ModelArgument,
    output_directory: RunOption,
    data: Annotated[Path | None, Option(help="Labeled audio. Its held-out clips score both models.")] = None,
    unlabeled: Annotated[
        list[Path] | None, Option("--unlabelled", help="A directory of audio of any length. Repeatable.")
    ] = None,
    recipe: Annotated[str, Option(help="The student's recipe.")] = "edge",
    assignments: SetOption = None,
    label_weight: Annotated[
        float, Option(min=0, max=1, help="The label's weight in a target; the teacher has the remainder.")
    ] = 0.5,
    mixtures: Annotated[
        int | None, Option(min=0, help="Mixtures per clip.", show_default="1 to 20, more if few clips")
    ] = None,
) -> None:
    """Train a small network on the outputs of a model or an ensemble, and write OUT/model.zip."""
    student_recipe = load_recipe(recipe, assignments or [])
    teacher, student_path = resolve_model_path(teacher), output_directory / MODEL_FILE
    check_run_directory(output_directory, [teacher, data, student_recipe.init])
    if not (data or unlabeled):
        raise SensordError("no training audio: give --data, --unlabelled or both")

    # Importing torch takes seconds, so report option errors first.
    from trainer.pipelines.distill import distill_model, measure_score_retention
    from trainer.training import distributed

    configure_worker_process()
    with distributed.join_process_group():
        held_out_splits = distill_model(
            teacher, student_recipe, data, unlabeled or [], output_directory, label_weight, mixtures
        )
        if not distributed.is_main_process():
            return
    results = measure_score_retention(teacher, output_directory, held_out_splits)
    echo(f"Wrote {student_path}")
    for result in results:
        echo(
            f"On {result['clips']} {result['split']} clips that neither trained on, {result['measure']} is "
            f"{result['teacher']:.3f} for the teacher and {result['student']:.3f} for the student, which "
            f"retains {result['share']:.0%} (95% interval: {result['low']:.0%} to {result['high']:.0%})."
        )
        if warning := result.get("warning"):
            echo(warning)
    if not results:
        echo("The student is not scored: that needs labeled clips that the teacher did not train on.")
