import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord.capture.split import GAP_MS, get_split_at
from sensord.domain.taxonomy import SONYC
from sensord.util.errors import DatasetError
from tests.support.labelled import write_files
from tests.support.site import add_labeled_site_clips
from trainer.retrain.labels import read_retraining_labels


@given(st.integers(0, 2 * 10**12), st.integers(0, GAP_MS))
def test_get_split_at_separates_train_and_validate_by_gap(time_ms, offset_ms):
    assert {get_split_at(time_ms), get_split_at(time_ms + offset_ms)} != {"train", "validate"}


def test_get_split_at_holds_out_a_third_of_each_hour_of_day():
    is_held_out = np.array([get_split_at(minute * 60_000) == "validate" for minute in range(5 * 24 * 60)])
    assert is_held_out.reshape(5, 24, 60).mean(axis=(0, 2)) == pytest.approx(1 / 3, abs=0.07)


def test_read_retraining_labels_keeps_splits_when_labels_are_added(tmp_path):
    def read_splits():
        return {
            clip.name: clip.split for clip in read_retraining_labels(tmp_path / "captures", [], SONYC).clips
        }

    add_labeled_site_clips(tmp_path, range(0, 12, 2))
    first = read_splits()
    add_labeled_site_clips(tmp_path, range(1, 12, 2))
    assert first.items() < read_splits().items()
    assert set(first.values()) == {"train", "validate"}


def test_read_retraining_labels_splits_other_captures_by_timestamp(tmp_path):
    add_labeled_site_clips(tmp_path / "other", range(3))
    labels = read_retraining_labels(tmp_path / "captures", [tmp_path / "other/captures"], SONYC)
    assert [(clip.split, clip.capture) for clip in labels.clips] == [
        ("validate", "random"),
        *[("train", "random")] * 2,
    ]


def test_external_dataset_matches_tags_by_name_and_leaves_others_unknown(tmp_path, caplog):
    write_files(tmp_path / "external", {"Car Horn/a.wav": "", "dog/b.wav": "", "kettle/c.wav": ""})
    labels = read_retraining_labels(tmp_path / "captures", [tmp_path / "external"], SONYC)
    assert [labels.get_tags(row) for row in range(3)] == [
        ["coarse.alert-signal", "fine.car-horn"],
        ["coarse.dog"],
        [],
    ]
    assert not labels.labeled[:, SONYC.keys.index("coarse.engine")].any()
    assert "kettle" in caplog.text


def test_external_dataset_keeps_spellings_of_a_group_in_one_split(tmp_path):
    groups = [f"{word} {index}" for index in range(12) for word in ("North", "north")]
    rows = {f"{row}.wav": f"{row}.wav,dog,{group}" for row, group in enumerate(groups)}
    table = "\n".join(["file,labels,group", *rows.values()])
    write_files(tmp_path / "external", dict.fromkeys(rows, "") | {"labels.csv": table})
    splits = [
        clip.split
        for clip in read_retraining_labels(tmp_path / "captures", [tmp_path / "external"], SONYC).clips
    ]
    assert splits[::2] == splits[1::2]
    assert set(splits) == {"train", "validate"}


def test_external_dataset_without_model_tags_is_rejected(tmp_path):
    write_files(tmp_path / "external", {"kettle/a.wav": "", "toaster/b.wav": ""})
    with pytest.raises(DatasetError, match="none of the model's tags"):
        read_retraining_labels(tmp_path / "captures", [tmp_path / "external"], SONYC)
