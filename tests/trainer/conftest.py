import pytest


@pytest.fixture(scope="session")
def sonyc_directory(tmp_path_factory):
    """A small dataset of tones in SONYC's layout."""
    from tests.support.training import write_sonyc_dataset

    return write_sonyc_dataset(tmp_path_factory.mktemp("sonyc"))


@pytest.fixture(scope="session")
def feature_cache(tmp_path_factory):
    """A feature cache directory that all runs share."""
    return tmp_path_factory.mktemp("features")


@pytest.fixture(scope="session")
def edge_run(sonyc_directory, feature_cache, tmp_path_factory):
    """The run directory of an `edge` model trained on `sonyc_directory`."""
    from tests.support.training import load_tiny_recipe
    from trainer.pipelines.train import train_recipe

    overrides = ["width=0.25", "epochs=25", "learning_rate=0.03", "warmup_steps=5", "best_epochs=0"]
    recipe, directory = load_tiny_recipe("edge", *overrides), tmp_path_factory.mktemp("edge")
    return train_recipe(recipe, sonyc_directory, directory, cache_directory=feature_cache).parent
