"""The `retraining/` directory of commit 6790f67 stays readable.

The fixture was written by that commit's `trainer.retrain.history`: starting from a model named "first", it
promoted "second", "third" and "fourth", recorded each attempt with the label hashes of dataset/labels.csv,
and rolled back once. Each model is a two-node ONNX graph written by that commit's `write_model`.
"""

import csv
import json
import shutil
from pathlib import Path

import pytest

from sensord.capture.split import get_split_at
from sensord.domain.taxonomy import Taxonomy
from sensord.model.archive import read_model
from sensord.settings import Settings
from sensord.util.errors import SensordError
from trainer.retrain.history import open_history
from trainer.retrain.labels import hash_labels, read_retraining_labels

FIXTURE = Path(__file__).parent / "fixtures/v1/retrain_history"
STORED_ATTEMPT = json.loads((FIXTURE / "site/retraining/tried.json").read_text())
FIRST_ID, SECOND_ID = "first@f79209287011", "second@ccfc026f247c"
THIRD_ID, FOURTH_ID = "third@c32c7970aac8", "fourth@857814b03031"


@pytest.fixture
def history(tmp_path):
    with open_history(Settings(state_dir=shutil.copytree(FIXTURE / "site", tmp_path / "state"))) as history:
        yield history


@pytest.fixture
def dataset(tmp_path):
    directory = shutil.copytree(FIXTURE / "dataset", tmp_path / "dataset")
    for row in csv.DictReader((directory / "labels.csv").read_text("utf-8").splitlines()):
        (directory / row["file"]).touch()
    return read_retraining_labels(tmp_path / "captures", [directory], Taxonomy.from_names(["engine", "dog"]))


def test_last_attempt_matches_current_label_hashes(history, dataset):
    attempt = history.read_last_attempt()
    assert attempt.label_hashes == hash_labels(dataset)
    assert attempt.model_ids == {THIRD_ID, FOURTH_ID}


def test_last_attempt_is_written_with_released_keys(history):
    attempt = history.read_last_attempt()
    history.write_last_attempt(attempt.label_hashes, attempt.model_ids)
    written = json.loads((history.directory / "tried.json").read_text())
    assert written.keys() == STORED_ATTEMPT.keys()
    assert written["version"] == 1
    assert all(sorted(written[key]) == sorted(STORED_ATTEMPT[key]) for key in ("labels", "models"))


@pytest.mark.parametrize("text", ['{"version": 2}', '{"labels": "abc"}', '{"models": [1]}', "[]", "{"])
def test_last_attempt_rejects_corrupt_or_newer_file(history, text):
    (history.directory / "tried.json").write_text(text)
    with pytest.raises(SensordError, match="delete it"):
        history.read_last_attempt()


def test_rollback_restores_released_models_in_order(history):
    assert read_model(history.live_model_path).id == THIRD_ID
    assert read_model(history.directory / "withdrawn.zip").id == FOURTH_ID
    assert [history.roll_back(), history.roll_back()] == [SECOND_ID, FIRST_ID]
    assert read_model(history.directory / "withdrawn.zip").id == SECOND_ID


def test_promotion_continues_released_numbering(history):
    history.promote_model(history.directory / "candidate.zip", THIRD_ID)
    assert read_model(history.directory / "earlier/3.zip").id == THIRD_ID
    assert read_model(history.live_model_path).id == FOURTH_ID


def test_split_assignment_is_unchanged(dataset):
    """A clip that changed splits would leak from training into validation."""
    assert [clip.split for clip in dataset.clips] == ["train"] * 4 + ["validate", "train", "validate"]
    splits = [get_split_at(1_750_000_000_000 + minute * 60_000) for minute in range(0, 150, 10)]
    assert splits == ["train"] * 8 + ["test"] + ["validate"] * 5 + ["test"]
