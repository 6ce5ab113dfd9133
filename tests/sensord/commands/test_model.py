import json

import pytest
from typer.testing import CliRunner

from sensord.cli import app
from sensord.model.archive import read_model, write_model
from sensord.model.tagger import Tagger
from tests.support.models import write_test_model

CARD = b"# test\n\n## Scores\n\nMacro 0.81 \x1b[2J\n\n## Build\n\nmake\n\n## Licence\n\nCC BY 4.0\n"


def invoke_model(*arguments, exit_code=0):
    result = CliRunner().invoke(app, ["model", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


@pytest.fixture
def model_path(tmp_path):
    model = read_model(path := write_test_model(tmp_path / "model.zip", thresholds={"coarse.loud": 0.25}))
    write_model(path, model.manifest, {**model.files, "card.md": CARD})
    return path


def test_model_prints_id_thresholds_scores_and_license(model_path):
    output = invoke_model(model_path)
    assert output.startswith(read_model(model_path).id)
    rows = [line.split() for line in output.splitlines()]
    assert ["coarse.loud", "0.250"] in rows
    assert ["fine.louder", "0.500"] in rows
    assert all(text in output for text in ("Macro 0.81", "CC BY 4.0"))
    assert not any(text in output for text in ("coarse.untrained", "## Build", "\x1b"))
    assert "## Build" in invoke_model(model_path, "--card")


@pytest.mark.parametrize("arguments", [[], ["starter"]])
def test_model_defaults_to_starter(arguments):
    fields, tagger = json.loads(invoke_model(*arguments, "--json")), Tagger.load("starter", "cpu")
    assert (fields["id"], tuple(fields["tags"])) == (tagger.model_id, tagger.keys)


def test_model_without_card_says_so(tmp_path):
    output = invoke_model(write_test_model(tmp_path / "model.zip"))
    assert "no held-out scores" in output
    assert "None is stated" in output


def test_model_names_unreadable_file(tmp_path):
    assert "cannot read the model" in invoke_model(tmp_path / "missing.zip", exit_code=1)


def test_model_prints_score_warning_and_added_tags(tmp_path):
    added = {"coarse.loud": {"examples": 20, "recall": 0.75, "false_positive_rate": {"streets": 0.01}}}
    scores = {"warning": "the split is ungrouped", "added_tags": added}
    output = invoke_model(write_test_model(tmp_path / "model.zip", scores=scores))
    assert "Warning: the split is ungrouped" in output
    assert "coarse.loud, added from 20 examples: recall 75%; false positives 1.0% on streets" in output
