import numpy as np
import pytest

from sensord.domain.taxonomy import SONYC, Taxonomy
from sensord.util.errors import DatasetError
from tests.support.labelled import write_files
from trainer.scoring.predictions import read_predictions, write_predictions, write_submission


def parse_predictions(directory, text, taxonomy=None):
    return read_predictions(write_files(directory, {"p.csv": text}) / "p.csv", taxonomy)


def test_predictions_round_trip_without_untrained_tags(tmp_path):
    probabilities = np.full((2, len(SONYC.keys)), np.nan)
    probabilities[:, [SONYC.codes.index("1"), SONYC.codes.index("5-X")]] = [[0.25, 1e-9], [1, 0]]
    write_predictions(tmp_path / "p.csv", ["a.wav", "b.wav"], SONYC, probabilities)
    assert (
        (tmp_path / "p.csv")
        .read_text()
        .startswith("audio_filename,1_engine,5-X_other-unknown-alert-signal\n")
    )
    predictions = read_predictions(tmp_path / "p.csv")
    assert predictions.taxonomy == SONYC
    np.testing.assert_array_equal(predictions.align_rows(["b.wav", "a.wav"]), probabilities[::-1])


def test_submission_lists_top_three_classes(tmp_path):
    taxonomy = Taxonomy.from_names(["Bass drum", "Cello", "Flute", "Oboe"])
    write_submission(tmp_path / "s.csv", ["a.wav"], taxonomy, np.array([[0.2, 0.1, np.nan, 0.7]]))
    assert (tmp_path / "s.csv").read_text() == "fname,label\na.wav,Oboe Bass_drum Cello\n"


def test_flat_classes_match_by_name_regardless_of_code(tmp_path):
    predictions = parse_predictions(
        tmp_path, "fname,1_dog,2_cat\na,0.9,0.1\n", Taxonomy.from_names(["cat", "dog"])
    )
    assert predictions.probabilities.tolist() == [[0.1, 0.9]]


def test_align_rows_matches_stems_unless_ambiguous(tmp_path):
    predictions = parse_predictions(tmp_path, "fname,8_dog\naudio/a.flac,0.9\naudio/b.flac,0.1\n")
    assert predictions.align_rows(["b.wav", "a.wav"])[:, 7].tolist() == [0.1, 0.9]
    with pytest.raises(DatasetError, match="ambiguous without their directories"):
        predictions.align_rows(["x/a.wav", "y/a.wav", "x/b.wav"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("fname,8_dog\na,1.5\n", "a probability from 0 to 1"),
        ("fname,8_dog\na,nan\n", "a probability from 0 to 1"),
        ("fname,8_dog\na,0.5\na,0.6\n", "line 3: .* unique name"),
        ("fname,8_dgo\na,0.5\n", "8_dgo, which is not in the taxonomy"),
        ("fname,label\na,dog\n", "no column of probabilities"),
    ],
)
def test_read_predictions_rejects_invalid_file(tmp_path, text, message):
    with pytest.raises(DatasetError, match=message):
        parse_predictions(tmp_path, text, SONYC)


def test_read_predictions_ignores_categories_added_to_taxonomy(tmp_path):
    (tmp_path / "predictions.csv").write_text("audio_filename,8_dog,9_wind\na.wav,0.25,0.9\n")
    (row,) = read_predictions(tmp_path / "predictions.csv", SONYC).probabilities
    assert row[~np.isnan(row)].tolist() == [0.25]
