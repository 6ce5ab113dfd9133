"""Training resumes from a version 1 checkpoint.

Commit 6790f67 trained `fixtures/v1/model/recipe.toml` on `write_sonyc_dataset`'s tones. `checkpoint.zip`
is an archive of the checkpoint directory after epoch 5 of 6.
"""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.training import write_sonyc_dataset
from trainer.data.read import read_dataset
from trainer.examples.task import build_dataset_tasks
from trainer.recipe import load_recipe
from trainer.training.loop import train_network

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/v1"
# The directory name that commit 6790f67 derives from the recipe and the task below.
V1_FINGERPRINT = "91843676d7b4f8ff"


def test_training_resumes_from_v1_checkpoint(tmp_path):
    recipe = load_recipe(FIXTURE_DIRECTORY / "model/recipe.toml")
    (task,) = build_dataset_tasks(
        recipe, read_dataset(write_sonyc_dataset(tmp_path / "data")), tmp_path / "features"
    )
    directory = tmp_path / "checkpoints" / V1_FINGERPRINT
    shutil.unpack_archive(FIXTURE_DIRECTORY / "checkpoint/checkpoint.zip", directory)
    v1_state = torch.load(directory / "state.pt", weights_only=True)

    history = train_network(recipe, replace(task, data_hash="data"), directory.parent).history

    assert history[:5] == v1_state["history"]
    assert history[5].keys() == history[4].keys()
    assert history[5]["train_loss"] == pytest.approx(0.202, abs=0.005)
    state = torch.load(directory / "state.pt", weights_only=True)
    assert list(state) == list(v1_state) == ["parts", "history", "dropped"]
    assert len(state["parts"]) == len(v1_state["parts"])
    assert state["parts"][0].keys() == v1_state["parts"][0].keys()
