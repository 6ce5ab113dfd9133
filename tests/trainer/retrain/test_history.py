import shutil

import pytest

from sensord.model.archive import STARTER_MODEL_PATH, read_model, write_model
from sensord.settings import Settings
from sensord.util.errors import SensordError
from trainer.retrain.history import MAX_EARLIER_MODEL_COUNT, open_history


@pytest.fixture
def history(tmp_path):
    with open_history(Settings(state_dir=tmp_path)) as history:
        yield history


def promote_copy(history, name):
    starter, path = read_model(STARTER_MODEL_PATH), history.directory / "candidate.zip"
    write_model(path, starter.manifest.model_copy(update={"name": name}), starter.files)
    history.promote_model(path, read_model(history.live_model_path).id)


def get_live_model_name(history):
    return read_model(history.live_model_path).manifest.name


def test_roll_back_undoes_promotions_in_reverse_order(history):
    promote_copy(history, "first")
    promote_copy(history, "second")
    history.roll_back()
    assert get_live_model_name(history) == "first"
    assert read_model(history.directory / "withdrawn.zip").manifest.name == "second"
    assert history.roll_back() == read_model(STARTER_MODEL_PATH).id
    with pytest.raises(SensordError, match="no earlier model"):
        history.roll_back()


def test_roll_back_replaces_corrupt_live_model(history):
    promote_copy(history, "first")
    history.live_model_path.write_bytes(b"not a model")
    history.roll_back()
    assert history.live_model_path.read_bytes() == STARTER_MODEL_PATH.read_bytes()


def test_roll_back_rejects_corrupt_earlier_model(history):
    promote_copy(history, "first")
    history.list_earlier_models()[-1].write_bytes(b"not a model")
    with pytest.raises(SensordError, match="corrupt"):
        history.roll_back()
    assert get_live_model_name(history) == "first"


def test_roll_back_skips_archive_of_interrupted_promotion(history):
    promote_copy(history, "first")
    shutil.copy(history.live_model_path, history.directory / "earlier/2.zip")
    assert history.roll_back() == read_model(STARTER_MODEL_PATH).id
    assert not history.list_earlier_models()


def test_promote_model_keeps_model_installed_during_retraining(history):
    promote_copy(history, "installed")
    with pytest.raises(SensordError, match="changed during retraining"):
        history.promote_model(STARTER_MODEL_PATH, read_model(STARTER_MODEL_PATH).id)
    assert get_live_model_name(history) == "installed"


def test_promote_model_prunes_oldest_archives(history):
    for index in range(MAX_EARLIER_MODEL_COUNT + 1):
        promote_copy(history, f"model{index}")
    names = [read_model(path, include_weights=False).manifest.name for path in history.list_earlier_models()]
    assert names == [f"model{index}" for index in range(MAX_EARLIER_MODEL_COUNT)]


def test_open_history_rejects_concurrent_retraining(history):
    with pytest.raises(SensordError, match="a retraining is running"), open_history(history.settings):
        pass
