import pytest

from sensord.util.errors import SensordError
from tests.support.labelled import write_files
from trainer.data.overwrite import check_output_file, check_run_directory

LABELS, PREDICTIONS = "file,label\na.wav,dog\n", "audio_filename,1_dog\na.wav,0.5\n"


@pytest.mark.parametrize("name", ["train.csv", "validation.csv", "taxonomy.toml", "a.wav", "link.csv"])
def test_check_output_file_protects_every_file_of_dataset(tmp_path, name):
    write_files(tmp_path, {"train.csv": LABELS, "validation.csv": LABELS, "taxonomy.toml": "", "a.wav": ""})
    (tmp_path / "link.csv").symlink_to("train.csv")
    with pytest.raises(SensordError, match="one of the inputs"):
        check_output_file(tmp_path / name, [None, tmp_path])


def test_check_output_file_allows_replacing_earlier_predictions(tmp_path):
    write_files(tmp_path, {"out.csv": PREDICTIONS})
    check_output_file(tmp_path / "out.csv", [tmp_path])
    with pytest.raises(SensordError, match="one of the inputs"):
        check_output_file(tmp_path / "out.csv", [tmp_path / "out.csv"])


def test_check_run_directory_protects_labels_and_initial_model(tmp_path):
    write_files(tmp_path, {"train.csv": LABELS, "validation.csv": PREDICTIONS, "members/a/model.zip": ""})
    check_run_directory(tmp_path, [tmp_path])
    with pytest.raises(SensordError, match="one of the inputs"):
        check_run_directory(tmp_path, [tmp_path / "members/a/model.zip"])
    write_files(tmp_path, {"validation.csv": LABELS})
    with pytest.raises(SensordError, match="is a label file"):
        check_run_directory(tmp_path, [tmp_path / "train.csv"])
