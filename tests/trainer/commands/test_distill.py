import json
import shutil

import numpy as np
import pytest
from typer.testing import CliRunner

from sensord.model.archive import read_model
from sensord.model.tagger import Tagger
from tests.support.labelled import write_tones
from tests.support.site import make_tone_audio
from tests.support.training import PITCHES_HZ, TINY_OVERRIDES, to_set_options
from trainer.cli import app
from trainer.data.features import hash_content
from trainer.ensemble.fuse_models import fuse_models

STUDENT_OVERRIDES = [
    *TINY_OVERRIDES,
    "width=0.25",
    "epochs=4",
    "batch_size=16",
    "warmup_steps=0",
    "front_end.hop=520",
]
STUDENT_OPTIONS = to_set_options(STUDENT_OVERRIDES)


@pytest.fixture(scope="module")
def teacher(edge_run, tmp_path_factory):
    """An ensemble whose front end differs from the student's."""
    output_path = tmp_path_factory.mktemp("teacher")
    fuse_models([edge_run / "model.zip"] * 2, [1, 1], output_path / "pair.zip", "pair")
    return output_path / "pair.zip"


def invoke_distill(teacher, output_path, *options):
    return CliRunner().invoke(
        app, ["distill", *map(str, [teacher, "--out", output_path, *STUDENT_OPTIONS, *options])]
    )


def test_distill_retains_ensemble_score_on_held_out_clips(teacher, sonyc_directory, tmp_path):
    # The unlabeled directory also contains the held-out clips.
    result = invoke_distill(
        teacher,
        tmp_path,
        "--data",
        sonyc_directory,
        "--unlabelled",
        sonyc_directory / "audio",
        "--mixtures",
        2,
    )
    assert "On 16 validate clips that neither trained on" in result.output
    [retention] = json.loads((tmp_path / "kept.json").read_text())
    assert retention["teacher"] > 0.7
    assert retention["share"] == pytest.approx(retention["student"] / retention["teacher"], abs=1e-3)
    assert retention["share"] > 0.9

    student, teacher_manifest = read_model(tmp_path / "model.zip"), read_model(teacher).manifest
    assert len(student.manifest.members) == 1
    assert student.manifest.tags == teacher_manifest.tags
    assert student.manifest.training_clips == teacher_manifest.training_clips
    assert (
        hash_content((sonyc_directory / "audio/63.wav").read_bytes()) not in student.manifest.training_clips
    )
    assert read_model(teacher).id in student.files["card.md"].decode()


def test_distill_trains_on_long_unlabeled_recordings(teacher, tmp_path):
    for index in range(8):
        pitches = [hz for bit, hz in enumerate(PITCHES_HZ.values()) if index >> bit & 1]
        write_tones(tmp_path / f"audio/{index}.wav", *pitches, seconds=8, seed=index)
    options = (teacher, tmp_path / "run", "--unlabelled", tmp_path / "audio", "--mixtures", 1)
    assert "not scored" in invoke_distill(*options).output

    student = Tagger.load(tmp_path / "run/model.zip")
    engine, siren = (student.tag(make_tone_audio(99, PITCHES_HZ[tag])) for tag in ("1_engine", "5-3_siren"))
    assert engine["coarse.engine"] > siren["coarse.engine"] + 0.3
    assert siren["fine.siren"] > engine["fine.siren"] + 0.3
    assert student.manifest.thresholds == read_model(teacher).manifest.thresholds

    mtimes_ns = {path: path.stat().st_mtime_ns for path in tmp_path.glob("run/**/*.[nz][pi][zp]")}
    assert invoke_distill(*options).exit_code == 0
    assert mtimes_ns == {path: path.stat().st_mtime_ns for path in mtimes_ns}  # Nothing is recomputed.


def test_distill_does_not_score_teacher_training_clips(teacher, sonyc_directory, tmp_path):
    data = shutil.copytree(sonyc_directory, tmp_path / "data")
    header, *rows = (data / "annotations.csv").read_text().splitlines()
    rows = [row.replace("train", "validate") for row in rows[:8]] + rows[16:24]
    (data / "annotations.csv").write_text("\n".join([header, *rows]))
    assert "not scored" in invoke_distill(teacher, tmp_path / "run", "--data", data, "--mixtures", 0).output


def test_distill_lists_all_unreadable_files_before_inference(teacher, tmp_path):
    write_tones(tmp_path / "audio/good.wav", 200)
    (tmp_path / "audio/empty.wav").write_bytes(b"")
    (tmp_path / "audio/noise.wav").write_bytes(np.arange(999).tobytes())
    result = invoke_distill(teacher, tmp_path / "run", "--unlabelled", tmp_path / "audio")
    assert result.exit_code == 1
    assert "empty.wav" in result.output
    assert "noise.wav" in result.output
    assert not (tmp_path / "run").exists()


def test_distill_refuses_to_overwrite_teacher(teacher, sonyc_directory, tmp_path):
    (tmp_path / "model.zip").write_bytes(teacher.read_bytes())
    assert "is one of the inputs" in (invoke_distill(tmp_path, tmp_path, "--data", sonyc_directory).output)
