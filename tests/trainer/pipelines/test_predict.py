import json
import shutil

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from sensord.audio.decode import read_segments
from sensord.model.archive import read_model
from sensord.model.tagger import Tagger
from trainer.cli import app
from trainer.data.read import read_clips
from trainer.pipelines.predict import predict_clips
from trainer.scoring.predictions import read_predictions


def invoke_trainer(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def test_predict_matches_validation_predictions_of_run(edge_run, sonyc_directory, tmp_path):
    output_path = tmp_path / "predictions.csv"
    assert (
        "trained on 48 of them"
        in invoke_trainer("predict", edge_run, "--data", sonyc_directory, "--out", output_path).output
    )
    assert output_path.read_text().startswith(
        "audio_filename,1_engine,5_alert-signal,8_dog,5-1_car-horn,5-3_siren"
    )
    expected = read_predictions(edge_run / "validation.csv").probabilities
    assert read_predictions(output_path).probabilities[48:] == pytest.approx(expected, abs=0.02, nan_ok=True)
    scores = json.loads(
        invoke_trainer("evaluate", output_path, "--annotations", sonyc_directory, "--json").stdout
    )
    manifest_scores = read_model(edge_run / "model.zip").manifest.scores
    assert scores["coarse"]["micro_auprc"] == pytest.approx(
        manifest_scores["coarse"]["micro_auprc"], abs=0.01
    )


@pytest.mark.parametrize("batch_size", [1, 2])
def test_predict_clips_max_pools_segments_of_long_file(
    edge_run, sonyc_directory, tmp_path, batch_size, monkeypatch
):
    (quiet, rate), (horn, _) = (soundfile.read(sonyc_directory / f"audio/{name}.wav") for name in (0, 2))
    soundfile.write(tmp_path / "long.wav", np.concatenate([*[quiet] * 250, horn, *[quiet] * 9]), rate)
    shutil.copy(sonyc_directory / "audio/0.wav", tmp_path / "short.wav")
    tagger = Tagger.load(edge_run / "model.zip", "cpu")
    monkeypatch.setattr(Tagger, "batch_size", batch_size)
    long, short = predict_clips(tagger, read_clips(tmp_path)).probabilities
    segments = tagger.predict_probabilities(
        [tagger.preprocess_audio(audio) for _, audio in read_segments(tmp_path / "long.wav")]
    )
    np.testing.assert_array_equal(long, segments.max(axis=0))
    column = tagger.manifest.taxonomy.keys.index("fine.car-horn")
    assert short[column] < 0.5 < long[column]


def test_predict_lists_all_unreadable_files_and_writes_nothing(edge_run, sonyc_directory, tmp_path):
    shutil.copy(sonyc_directory / "audio/1.wav", tmp_path)
    for name in ("empty.wav", "text.wav"):
        (tmp_path / name).write_text(name[5:-4])
    result = invoke_trainer("predict", edge_run, "--data", tmp_path, "--out", tmp_path / "out.csv")
    assert result.exit_code == 1
    assert [name in result.output for name in ("empty.wav", "text.wav", "1.wav")] == [True, True, False]
    assert not (tmp_path / "out.csv").exists()


def test_predict_refuses_to_overwrite_labels(edge_run, sonyc_directory):
    result = invoke_trainer(
        "predict", edge_run, "--data", sonyc_directory, "--out", sonyc_directory / "annotations.csv"
    )
    assert (result.exit_code, "is one of the inputs" in result.output) == (1, True)
