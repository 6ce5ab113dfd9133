"""`trainer predict`: write a model's predictions for a dataset."""

from itertools import compress
from pathlib import Path
from typing import Annotated, Literal

from typer import Option, echo

from sensord.model.runtime import Device
from sensord.model.tagger import Tagger
from sensord.util.cpu import configure_worker_process
from trainer.commands import ModelArgument
from trainer.data.overwrite import check_output_file
from trainer.data.read import read_clips
from trainer.data.runs import resolve_model_path
from trainer.pipelines.predict import predict_clips
from trainer.scoring.predictions import write_predictions, write_submission
from trainer.scoring.provenance import write_training_names


def run_predict(
    model: ModelArgument,
    data: Annotated[Path, Option(help="A directory of audio, labeled or not, or its CSV file.")],
    output_path: Annotated[Path, Option("--out", help="The CSV file to write.")],
    split: Annotated[str | None, Option(help="train, validate or test.", show_default="all clips")] = None,
    output_format: Annotated[
        Literal["dcase", "kaggle"], Option("--format", help="One column per tag, or the top 3 tags.")
    ] = "dcase",
    device: Annotated[Device, Option(help="The inference device.")] = "auto",
) -> None:
    """Predict as the daemon does, with each clip's position and time if the data has them."""
    clips = read_clips(data, split)
    check_output_file(output_path, [data, resolve_model_path(model)])
    tagger = Tagger.load(resolve_model_path(model), device)
    configure_worker_process()
    predictions = predict_clips(tagger, clips)
    write_csv = write_submission if output_format == "kaggle" else write_predictions
    write_csv(output_path, [clip.name for clip in clips], tagger.manifest.taxonomy, predictions.probabilities)
    write_training_names(output_path, (clip.name for clip in compress(clips, predictions.is_training_clip)))
    training_count = predictions.is_training_clip.sum()
    warning = f" The model trained on {training_count} of them." if training_count else ""
    echo(f"Wrote {len(clips)} clips to {output_path}.{warning}")
