import re

import numpy as np
import pytest

from sensord.domain.context import Context
from sensord.domain.taxonomy import SONYC
from sensord.util.errors import DatasetError
from tests.support.labelled import write_files
from trainer.data.read import read_dataset, read_ground_truth, read_labels
from trainer.data.write import write_dataset

CLEAN_CSV = """\
split,sensor_id,audio_filename,annotator_id,latitude,longitude,year,week,day,hour,5-1_car-horn_presence,\
5-3_siren_presence,5-X_other-unknown-alert-signal_presence,5-1_car-horn_proximity,5_alert-signal_presence,\
8_dog_presence
train,4,a.wav,11,40.73,-73.99,2019,53,0,23,1,0,0,near,1,0
train,4,a.wav,12,40.73,-73.99,2019,53,0,23,0,0,0,-1,0,0
train,4,a.wav,13,40.73,-73.99,2019,53,0,23,0,0,0,-1,0,1
train,4,a.wav,-2,40.73,-73.99,2019,53,0,23,-1,-1,-1,-1,-1,1
train,4,b.wav,11,40.73,-73.99,2018,1,6,0,1,0,1,far,1,-1
validate,7,c.wav,11,0,0,,,,,1,0,0,notsure,1,1
validate,7,c.wav,0,0,0,,,,,0,0,0,-1,0,0
"""
HORN, SIREN, OTHER, ALERT, DOG = (SONYC.codes.index(code) for code in ("5-1", "5-3", "5-X", "5", "8"))


def parse_csv(directory, text=CLEAN_CSV):
    return read_labels(write_files(directory, {"annotations.csv": text}))


def assert_datasets_equal(actual, expected):
    assert actual.taxonomy == expected.taxonomy
    assert actual.clips == expected.clips
    np.testing.assert_allclose(actual.labels, expected.labels, atol=1e-6)


def test_read_labels_averages_annotators_and_skips_unknown_votes(tmp_path):
    dataset = parse_csv(tmp_path)
    assert dataset.targets[0, [HORN, ALERT, DOG]] == pytest.approx([1 / 3, 1 / 3, 2 / 4])
    assert np.isnan(dataset.labels[1, DOG])
    assert not dataset.labeled[1, DOG]
    assert dataset.targets[1, DOG] == 0


def test_read_labels_prefers_verified_row(tmp_path):
    dataset = parse_csv(tmp_path)
    assert dataset.verified.tolist() == [False, False, True]
    assert dataset.has_tags.tolist() == [True, True, False]


def test_read_labels_parses_split_group_and_context(tmp_path):
    first, _, last = parse_csv(tmp_path).clips
    assert (first.split, first.group, first.context) == (
        "train",
        "4",
        Context(2019, 53, 0, 23, 40.73, -73.99),
    )
    assert (last.split, last.context) == ("validate", Context())


def test_threshold_labels_accepts_one_vote_in_three(tmp_path):
    dataset = parse_csv(tmp_path)
    assert dataset.threshold_labels().targets[0, [HORN, SIREN]].tolist() == [1, 0]
    assert np.isnan(dataset.threshold_labels().labels[1, DOG])
    assert dataset.threshold_labels(0.4).targets[0, [HORN, DOG]].tolist() == [0, 1]


def test_mask_excludes_absent_siblings_of_other_tag(tmp_path):
    dataset = parse_csv(tmp_path)
    assert dataset.mask[1, [HORN, SIREN, OTHER, ALERT]].tolist() == [True, False, True, True]
    assert dataset.mask[0, SIREN]


def test_trainable_keys_excludes_unlabeled_tags(tmp_path):
    dataset = parse_csv(tmp_path, "audio_filename,1_engine_presence,8_dog_presence\na.wav,1,0\nb.wav,0,1\n")
    assert dataset.taxonomy == SONYC
    assert dataset.trainable_keys == ("coarse.engine", "coarse.dog")
    assert dataset.mask.sum(axis=1).tolist() == [2, 2]


def test_read_labels_derives_parent_only_from_positive_child(tmp_path):
    dataset = parse_csv(tmp_path, "audio_filename,5-3_siren_presence\na.wav,1\nb.wav,0\n")
    assert dataset.targets[0, ALERT] == 1
    assert dataset.labeled[:, ALERT].tolist() == [True, False]


def test_read_dataset_finds_audio_in_several_directories(tmp_path):
    files = {"annotations.csv": CLEAN_CSV, "audio-0/a.wav": "", "audio-1/b.wav": "", "eval/deep/c.wav": ""}
    paths = [clip.path for clip in read_dataset(write_files(tmp_path, files)).clips]
    assert paths == [tmp_path / name for name in list(files)[1:]]


SPREADSHEET_VARIANTS = {
    "BOM": "\ufeff" + CLEAN_CSV,
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "line breaks in a cell": CLEAN_CSV.replace("near", '"near\rthe\r\nkerb"'),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "semicolons and decimal commas": CLEAN_CSV.replace(",", ";").replace(".73", ",73").replace(".99", ",99"),
    "other letter case": re.sub(r"\w\.WAV", lambda name: name[0].lower(), CLEAN_CSV.upper()),
    "empty rows": CLEAN_CSV.replace("\n", "\n\n,,,\n"),
    "a title": "Street labels, 2019\n,,\n" + CLEAN_CSV,
    "a sep line": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "quotes and spaces": "\n".join(
        '"' + '", "'.join(line.split(",")) + '"' for line in CLEAN_CSV.splitlines()
    ),
    "empty columns": CLEAN_CSV.replace("\n", ",,\n"),
    "integers with decimals": CLEAN_CSV.replace(",0,", ",0.0,").replace(",2019,", ",2019.0,"),
    "a repeated header": CLEAN_CSV + CLEAN_CSV.splitlines()[0],
}


@pytest.mark.parametrize("variant", SPREADSHEET_VARIANTS)
def test_read_labels_parses_spreadsheet_exports(tmp_path, variant):
    assert_datasets_equal(parse_csv(tmp_path / "saved", SPREADSHEET_VARIANTS[variant]), parse_csv(tmp_path))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("near,1,0", "near,2,0", "line 2: 5_alert-signal_presence is '2', but must be from 0 to 1"),
        ("far,1,-1", "far,maybe,-1", "line 6: 5_alert-signal_presence is 'maybe'"),
        ("2018,1,6,0", "2018,1,7,0", "line 6: day is '7', but must be an integer from 0 to 6"),
        ("2018,", '"2,018",', "year is '2,018'"),
        ("train,4,b", "trian,4,b", "must be train, validate or test"),
        ("validate,7,c.wav,0", "train,7,c.wav,0", "equal in all rows of a clip"),
        ("b.wav,11,40.73", "b.wav,11,40,73", "line 6: 17 cells for 16 columns"),
        ("b.wav,11,40.73", "b.wav,11,4073", "latitude is '4073'"),
        ("b.wav", "", "the name of an audio file"),
        ("audio_filename", "recording", "no audio file column"),
        ("8_dog_presence", "5_Alert-Signal_presence", "several columns called"),
    ],
)
def test_read_labels_reports_cause_of_invalid_file(tmp_path, old, new, message):
    with pytest.raises(DatasetError, match=message):
        parse_csv(tmp_path, CLEAN_CSV.replace(old, new))


def test_read_labels_rejects_column_of_only_positives_and_blanks(tmp_path):
    with pytest.raises(DatasetError, match=r"line 3: .* 0 for absent, or -1 for unlabeled"):
        parse_csv(tmp_path, "audio_filename,8_dog_presence\na.wav,1\nb.wav,\n")


def test_cell_error_reports_file_line_number_after_filtering(tmp_path):
    rows = [f"{row}.wav,{row % 2},{'often' if row == 900 else row / 1000}\n\n" for row in range(1000)]
    write_files(tmp_path, {"annotations.csv": "".join(["file,annotator_id,8_dog_presence\n", *rows])})
    for read in read_labels, read_ground_truth:
        with pytest.raises(DatasetError, match="line 1802: 8_dog_presence is 'often'"):
            read(tmp_path)


def test_read_labels_rejects_non_utf8_encoding(tmp_path):
    (tmp_path / "annotations.csv").write_text(CLEAN_CSV, "utf-16")
    with pytest.raises(DatasetError, match="not UTF-8"):
        read_labels(tmp_path)


def test_read_dataset_lists_missing_audio_and_invalid_labels_together(tmp_path):
    write_files(tmp_path, {"annotations.csv": CLEAN_CSV.replace("8_dog", "9_cat"), "audio/b.wav": ""})
    with pytest.raises(DatasetError) as error:
        read_dataset(tmp_path)
    assert all(part in str(error.value) for part in ("(3)", "9_cat_presence", "a.wav: not", "c.wav: not"))


def test_write_dataset_round_trips(tmp_path):
    write_files(tmp_path / "data", {"annotations.csv": CLEAN_CSV, "a.wav": "", "b.wav": "", "c.wav": ""})
    dataset = read_dataset(tmp_path / "data")
    write_dataset(dataset, tmp_path / "copy")
    assert_datasets_equal(read_dataset(tmp_path / "copy"), dataset)


def test_read_dataset_parses_real_sonyc_files(shared):
    dataset = read_dataset(shared / "data/sonyc")
    assert (len(dataset), len(dataset.get_split_rows("validate")), len(dataset.trainable_keys)) == (
        148,
        50,
        8,
    )
    assert dataset.taxonomy == SONYC

    full = read_labels(shared / "data/sonyc/full_format_sample.csv")
    assert full.labeled[full.verified].all()
    assert full.get_tags(full.names.index("00_000118.wav")) == [
        "coarse.engine",
        "coarse.human-voice",
        "fine.medium-sounding-engine",
        "fine.person-or-small-group-shouting",
    ]
