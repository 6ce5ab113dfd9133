import shutil

from tests.support.training import load_tiny_recipe
from trainer.data.read import read_dataset
from trainer.examples.task import build_dataset_tasks


def test_build_dataset_tasks_excludes_duplicates_of_validation_clips(
    sonyc_directory, feature_cache, tmp_path, caplog
):
    data = shutil.copytree(sonyc_directory, tmp_path / "data")
    shutil.copy(data / "audio/63.wav", data / "audio/7.wav")
    (task,) = build_dataset_tasks(load_tiny_recipe("edge"), read_dataset(data), feature_cache)
    assert (len(task.training_dataset), len(task.validation.dataset)) == (47, 16)
    assert not set(task.clip_hashes) & set(task.validation.features.hashes)
    assert "such as 7.wav" in caplog.text
