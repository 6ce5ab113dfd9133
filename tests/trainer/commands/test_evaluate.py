import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sensord.model.archive import STARTER_MODEL_PATH, read_model, write_model
from tests.support.labelled import write_files
from trainer.cli import app
from trainer.data.features import hash_content
from trainer.scoring.provenance import write_training_names

LABELS = """\
split,audio_filename,annotator_id,1_engine_presence,8_dog_presence
train,t.wav,0,1,1
validate,a.wav,0,1,0
validate,b.wav,0,0,0
validate,crowd.wav,5,1,1
"""


def invoke_evaluate(directory, *options):
    arguments = [
        "evaluate",
        directory / "predictions.csv",
        "--annotations",
        directory / "annotations.csv",
        *options,
    ]
    return CliRunner().invoke(app, list(map(str, arguments)))


def write_inputs(directory, rows, labels=LABELS):
    return write_files(directory, {"annotations.csv": labels, "predictions.csv": rows})


@pytest.mark.parametrize("case", ["published", "synthetic"])
def test_evaluate_matches_official_evaluator(shared, case):
    expected = json.loads((shared / "golden" / case / "expected.json").read_text())
    actual = json.loads(invoke_evaluate(shared / "golden" / case, "--json").stdout)
    assert actual.keys() - {"warning"} == expected.keys()
    for level, scores in expected.items():
        assert actual[level].keys() == scores.keys()
        for metric, value in scores.items():
            # The official micro area depends on how numpy orders points of equal recall.
            assert actual[level][metric] == pytest.approx(
                value, abs=2e-4 if metric == "micro_auprc" else 5e-6
            )


def test_evaluate_ignores_other_splits_and_unverified_clips(tmp_path):
    write_inputs(tmp_path, "audio_filename,1_engine\nt.wav,0\na.wav,0.9\nb.wav,0.1\ncrowd.wav,0\n")
    result = invoke_evaluate(tmp_path, "--json")
    assert json.loads(result.stdout)["coarse"]["micro_f1"] == 1
    assert "2 verified clips" in result.stderr
    assert "no positives" in invoke_evaluate(tmp_path).stdout
    assert "scored as zeros: coarse.dog" in invoke_evaluate(tmp_path, "--split", "all").stderr


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ("a.wav,1\n", [], "lacks clips: b.wav"),
        ("a.wav,1\nb.wav,1\nz.wav,1\n", [], "has unknown clips: z.wav"),
        ("a.wav,1\nb.wav,1\n", ["--split", "test"], "no split called 'test'; it has train, validate"),
    ],
)
def test_evaluate_rejects_mismatched_clips(tmp_path, rows, options, message):
    result = invoke_evaluate(write_inputs(tmp_path, "audio_filename,1_engine\n" + rows), *options)
    assert result.exit_code == 1
    assert message in result.stderr


def test_map3_ranks_predicted_classes_without_positives(tmp_path):
    rows = "audio_filename,1_cat,2_cow,3_dog\na.wav,0.3,0.6,0.1\nb.wav,0.1,0.2,0.7\n"
    scores = json.loads(
        invoke_evaluate(write_inputs(tmp_path, rows, "fname,label\na.wav,cat\nb.wav,dog\n"), "--json").stdout
    )
    assert (scores["map3"], scores["accuracy"]) == (0.75, 0.5)


def test_evaluate_does_not_import_torch():
    check = "import sys, trainer.cli, trainer.commands.evaluate; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", check], check=True)


def test_evaluate_rejects_annotations_without_verified_rows(tmp_path):
    result = invoke_evaluate(
        write_inputs(tmp_path, "fname,8_dog\na.wav,1\n", LABELS.replace(".wav,0,", ".wav,3,"))
    )
    assert (result.exit_code, "no verified rows" in result.stderr) == (1, True)


def test_evaluate_excludes_clips_listed_as_training_clips(tmp_path):
    labels = "audio_filename,1_engine_presence\na.wav,1\nb.wav,0\nseen.wav,1\n"
    write_inputs(tmp_path, "audio_filename,1_engine\nx/a.flac,0.2\nx/b.flac,0.4\nx/seen.flac,1\n", labels)
    inflated = json.loads(invoke_evaluate(tmp_path, "--json").stdout)["coarse"]["micro_auprc"]
    write_training_names(tmp_path / "predictions.csv", ["x/seen.flac"])
    result = invoke_evaluate(tmp_path, "--json")
    assert "Excluded 1 clips" in result.stderr
    assert json.loads(result.stdout)["coarse"]["micro_auprc"] == 0.25 < inflated
    write_training_names(tmp_path / "predictions.csv", ["x/a.flac", "x/b.flac", "x/seen.flac"])
    assert "trained on all 3 clips" in invoke_evaluate(tmp_path).output


def test_evaluate_excludes_training_clips_of_given_model(tmp_path):
    write_inputs(tmp_path, "audio_filename,1_engine\na.wav,0.9\nb.wav,0.1\n")
    write_files(tmp_path, {"a.wav": "first", "b.wav": "second"})
    model = read_model(STARTER_MODEL_PATH)
    manifest = model.manifest.model_copy(update={"training_clips": (hash_content(b"second"),)})
    write_model(tmp_path / "model.zip", manifest, model.files)
    assert "Scored the 1 verified clips" in invoke_evaluate(tmp_path, "--model", tmp_path).stderr


def test_ungrouped_split_is_marked_in_table_json_and_report(tmp_path):
    write_inputs(tmp_path, "audio_filename,1_engine\na.wav,0.9\nb.wav,0.1\n")
    assert "Ungrouped split: 2 of the 2" in invoke_evaluate(tmp_path, "--report", tmp_path / "r.html").stdout
    assert "Ungrouped split" in json.loads(invoke_evaluate(tmp_path, "--json").stdout)["warning"]
    assert "Ungrouped split" in (tmp_path / "r.html").read_text()
    write_files(
        tmp_path, {"annotations.csv": "split,file,group,1_engine_presence\nval,a.wav,x,1\nval,b.wav,y,0\n"}
    )
    assert "warning" not in json.loads(invoke_evaluate(tmp_path, "--json").stdout)


@pytest.mark.parametrize("name", ["predictions.csv", "annotations.csv"])
def test_report_does_not_overwrite_input(tmp_path, name):
    write_inputs(tmp_path, "audio_filename,1_engine\na.wav,0.9\nb.wav,0.1\n")
    content = (tmp_path / name).read_bytes()
    assert invoke_evaluate(tmp_path, "--report", tmp_path / name).exit_code == 1
    assert (tmp_path / name).read_bytes() == content
