import pytest

from sensord.domain.taxonomy import SONYC, Taxonomy
from sensord.util.errors import DatasetError
from tests.support.labelled import write_files
from trainer.data.folds import partition_dataset
from trainer.data.read import read_clips, read_dataset, read_labels
from trainer.data.table import read_table, write_table
from trainer.data.taxonomies import read_taxonomy, write_taxonomy


def get_tags_by_clip(dataset):
    return {
        name: [key.partition(".")[2] for key in dataset.get_tags(row)]
        for row, name in enumerate(dataset.names)
    }


def test_read_dataset_parses_kaggle_verified_flags_and_test_split(tmp_path):
    files = {
        "FSDKaggle2018.meta/train_post_competition.csv": "fname,label,manually_verified,freesound_id\n"
        "a.wav,Hi-hat,0,7\nb.wav,Cello,1,8\n",
        "FSDKaggle2018.meta/test_post_competition.csv": "fname,label,usage\n"
        "c.wav,Cello,Private\nd.wav,None,Ignored\n",
        "FSDKaggle2018.meta/sample_submission.csv": "fname,label\nc.wav,Cello Hi-hat\n",
        **dict.fromkeys(
            ["audio_train/a.wav", "audio_train/b.wav", "audio_test/c.wav", "audio_test/d.wav"], ""
        ),
    }
    dataset = read_dataset(write_files(tmp_path, files))
    assert dataset.single_label
    assert get_tags_by_clip(dataset) == {"a.wav": ["Hi-hat"], "b.wav": ["Cello"], "c.wav": ["Cello"]}
    assert [(clip.split, clip.group) for clip in dataset.clips] == [
        ("train", "7"),
        ("train", "8"),
        ("test", ""),
    ]
    assert dataset.compute_weights(0.7) == pytest.approx([0.7, 1, 1])
    assert [clip.name for clip in read_clips(tmp_path, "test")] == ["c.wav", "d.wav"]


@pytest.mark.parametrize(
    ("name", "clips", "tags", "groups"),
    [("esc50", 916, 30, True), ("urbansound8k", 3010, 10, True), ("fsdkaggle2018", 300, 10, False)],
)
def test_read_dataset_parses_public_datasets(shared, name, clips, tags, groups):
    dataset = read_dataset(shared / "data" / name)
    assert (len(dataset), len(dataset.trainable_keys), dataset.single_label) == (clips, tags, True)
    assert all(bool(clip.group) == (clip.fold is not None) == groups for clip in dataset.clips)


def test_read_dataset_parses_class_directories_under_splits(tmp_path):
    names = ["test/dog/1.wav", "train/Car horn/1.wav", "train/dog/old/1.WAV"]
    dataset = read_dataset(
        write_files(tmp_path, dict.fromkeys([*names, "train/dog/._1.wav", "notes.txt"], ""))
    )
    assert get_tags_by_clip(dataset) == dict(zip(names, [["dog"], ["Car horn"], ["dog"]], strict=True))
    assert [clip.split for clip in dataset.clips] == ["test", "train", "train"]
    assert dataset.single_label


def test_read_dataset_rejects_file_outside_class_directories(tmp_path):
    with pytest.raises(DatasetError, match=r"loose\.wav: not in a class directory"):
        read_dataset(write_files(tmp_path, dict.fromkeys(["dog/1.wav", "cat/1.wav", "loose.wav"], "")))


def test_read_dataset_rejects_misspelled_label_column(tmp_path):
    files = {"mine.csv": "file,lable\n1.wav,dog\n", "may/1.wav": "", "june/2.wav": ""}
    with pytest.raises(DatasetError, match=r"mine\.csv has no labels"):
        read_dataset(write_files(tmp_path, files))


def test_read_dataset_rejects_ambiguous_label_files(tmp_path):
    write_files(
        tmp_path, {"a.csv": "file,label\n1.wav,dog\n", "b.csv": "file,label\n1.wav,cat\n", "1.wav": ""}
    )
    with pytest.raises(DatasetError, match="several label files"):
        read_dataset(tmp_path)
    assert get_tags_by_clip(read_dataset(tmp_path / "b.csv")) == {"1.wav": ["cat"]}


def test_read_labels_merges_label_spellings(tmp_path):
    text = "File,Label\n1,Car Horn \n2,car_horn\n3,car_horn\n4,None\n"
    assert read_labels(write_files(tmp_path, {"x.csv": text})).trainable_keys == (
        "coarse.car_horn",
        "coarse.None",
    )


def test_read_labels_detects_multi_label_data(tmp_path):
    text = 'file,label\n1,"dog, siren"\n2,dog\n2,music\n3,\n'
    dataset = read_labels(write_files(tmp_path, {"x.csv": text}))
    assert get_tags_by_clip(dataset) == {"1": ["dog", "siren"], "2": ["dog", "music"], "3": []}
    assert not dataset.single_label


def test_read_labels_rejects_empty_label_in_single_label_data(tmp_path):
    with pytest.raises(DatasetError, match="line 3: no label"):
        read_labels(write_files(tmp_path, {"x.csv": "file,label\n1,dog\n2,\n3,cat\n"}))


def test_read_labels_applies_hierarchy_to_tag_names(tmp_path):
    dataset = read_labels(write_files(tmp_path, {"x.csv": "file,label\n1,Siren\n2,alert signal\n"}), SONYC)
    assert get_tags_by_clip(dataset) == {"1": ["alert-signal", "siren"], "2": ["alert-signal"]}
    assert dataset.mask[:, SONYC.keys.index("fine.car-horn")].tolist() == [True, False]


def test_read_labels_lists_all_labels_outside_taxonomy(tmp_path):
    files = {"x.csv": "file,label\n1,dgo\n2,dog\n3,cow\n4,cow\n", "taxonomy.toml": 'coarse = ["dog", "cat"]'}
    with pytest.raises(DatasetError, match=r"(?s)line 2: the label 'dgo'.*line 4: the label 'cow'.*2 clips"):
        read_labels(write_files(tmp_path, files))


def test_read_labels_infers_taxonomy_from_presence_columns(tmp_path):
    text = "file,1_bird_presence,2_boat_presence,2-1_ferry_presence\n1,1,0,0\n"
    expected = Taxonomy(coarse={"1": "bird", "2": "boat"}, fine={"2-1": "ferry"})
    assert read_labels(write_files(tmp_path, {"x.csv": text})).taxonomy == expected


@pytest.mark.parametrize(
    ("listed_path", "expected_path"),
    [
        ("audio\\may\\1.wav", "audio/may/1.wav"),
        ("C:\\Users\\me\\may\\1.wav", "audio/may/1.wav"),
        ("TWO.WAV", "audio/Two.wav"),
        ("3.wav", "audio/3.flac"),
        ("3", "audio/3.flac"),
        ("caf\u00e9.wav", "audio/cafe\u0301.wav"),
    ],
)
def test_read_dataset_resolves_audio_path_variants(tmp_path, listed_path, expected_path):
    audio = ["audio/may/1.wav", "audio/june/1.wav", "audio/Two.wav", "audio/3.flac", "audio/cafe\u0301.wav"]
    write_files(tmp_path, {"x.csv": f"file,label\n{listed_path},dog\n", **dict.fromkeys(audio, "")})
    assert read_dataset(tmp_path).clips[0].path.samefile(tmp_path / expected_path)


def test_read_dataset_rejects_ambiguous_audio_name(tmp_path):
    write_files(tmp_path, {"x.csv": "file,label\n1.wav,dog\n", "may/1.wav": "", "june/1.wav": ""})
    with pytest.raises(DatasetError, match=r"could be june/1\.wav or may/1\.wav"):
        read_dataset(tmp_path)


def test_read_dataset_rejects_two_names_for_one_file(tmp_path):
    write_files(tmp_path, {"x.csv": "file,label\n1.wav,dog\n1.flac,cat\n", "1.wav": ""})
    with pytest.raises(DatasetError, match=r"1\.flac: the same file as 1\.wav"):
        read_dataset(tmp_path)


def test_read_dataset_follows_directory_symlinks(tmp_path):
    write_files(tmp_path, {"data/x.csv": "file,label\n1.wav,dog\n", "disk/1.wav": ""})
    (tmp_path / "data/audio").symlink_to(tmp_path / "disk")
    assert read_dataset(tmp_path / "data").clips[0].path.samefile(tmp_path / "disk/1.wav")


def test_read_clips_ignores_prediction_files(tmp_path):
    write_files(tmp_path, {"out.csv": "audio_filename,8_dog\n1.wav,0.5\n", "1.wav": "", "new/2.wav": ""})
    assert [clip.name for clip in read_clips(tmp_path)] == ["1.wav", "new/2.wav"]


def test_read_clips_parses_context_without_labels(tmp_path):
    write_files(tmp_path, {"where.csv": "file,hour\n1.wav,3\n", "1.wav": ""})
    assert read_clips(tmp_path)[0].context.hour == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("t.yaml", "coarse:\n  1: no\n  2: boat\nfine:\n  2:\n    1: ferry\n    x: other\n"),
        ("t.toml", '\ufeffcoarse = ["no", "boat"]\n[fine]\n2-1 = "ferry"\n2-X = "other"\n'),
    ],
)
def test_taxonomy_file_round_trips_from_yaml_and_toml(tmp_path, name, text):
    expected = Taxonomy(coarse={"1": "no", "2": "boat"}, fine={"2-1": "ferry", "2-X": "other"})
    assert read_taxonomy(write_files(tmp_path, {name: text}) / name) == expected
    write_taxonomy(tmp_path / "copy.yaml", expected)
    assert read_taxonomy(tmp_path / "copy.yaml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("coarse: [a\n", "cannot be parsed"),
        ("- a\n- b\n", "under `coarse`"),
        ("coarse: [a, a]\n", "duplicate tag names"),
        ("coarse: [a]\nfine: {2: [b]}\n", "under no coarse tag"),
        ("coarse: [a]\nfien: {1: [b]}\n", "fien"),
    ],
)
def test_read_taxonomy_reports_cause_of_invalid_file(tmp_path, text, message):
    with pytest.raises(DatasetError, match=message):
        read_taxonomy(write_files(tmp_path, {"t.yaml": text}) / "t.yaml")


def test_write_table_escapes_formulas_and_round_trips(tmp_path):
    names = ["=1+1.wav", "'=quoted.wav", "-2+cmd|x.wav", "-0RWZT.wav", 'a,"b".wav']
    write_table(tmp_path / "x.csv", ["file"], [[name] for name in names])
    assert (tmp_path / "x.csv").read_text().split()[1:5] == [*(f"'{name}" for name in names[:3]), names[3]]
    assert read_table(tmp_path / "x.csv").get_strings("file") == names


def test_read_labels_warns_of_typos_and_rejects_control_characters(tmp_path, caplog):
    text = "file,label\n1,jackhammer\n2,jackhammer\n3,jackhammer\n4,Jackhammer.\n5,jackhamer\n"
    assert len(read_labels(write_files(tmp_path, {"x.csv": text})).trainable_keys) == 2
    assert "Is it a typo for 'jackhammer'?" in caplog.text
    with pytest.raises(DatasetError, match="control characters"):
        read_labels(write_files(tmp_path, {"x.csv": text + "6,dog\0\n"}))


def get_classes(dataset):
    return {clip.name: (clip.split, *dataset.get_tags(row)) for row, clip in enumerate(dataset.clips)}


def test_read_dataset_treats_train_and_test_as_classes_beside_other_classes(tmp_path):
    write_files(tmp_path, {"train/a.wav": "", "train/freight/b.wav": "", "test/c.wav": "", "car/d.wav": ""})
    assert get_classes(read_dataset(tmp_path)) == {
        "car/d.wav": ("train", "coarse.car"),
        "test/c.wav": ("train", "coarse.test"),
        "train/a.wav": ("train", "coarse.train"),
        "train/freight/b.wav": ("train", "coarse.train"),
    }


def test_read_dataset_parses_class_named_train_under_splits(tmp_path):
    write_files(tmp_path, {"train/train/a.wav": "", "train/car/b.wav": "", "test/train/c.wav": ""})
    assert get_classes(read_dataset(tmp_path))["test/train/c.wav"] == ("test", "coarse.train")


def test_read_dataset_rejects_splits_beside_other_directories(tmp_path):
    write_files(tmp_path, {"train/dog/a.wav": "", "train/cat/b.wav": "", "extra/dog/c.wav": ""})
    with pytest.raises(DatasetError, match="train/dog looks like SPLIT/CLASS, but extra is not a split"):
        read_dataset(tmp_path)


def test_read_dataset_accepts_one_class_but_training_needs_negatives(tmp_path):
    dataset = read_dataset(write_files(tmp_path, {"dog/a.wav": "", "dog/b.wav": ""}))
    assert (dataset.taxonomy.keys, dataset.single_label) == (("coarse.dog",), False)
    with pytest.raises(DatasetError, match="add clips of other sounds"):
        partition_dataset(dataset, 1, 0)
    assert get_classes(read_dataset(tmp_path / "dog", SONYC))["a.wav"] == ("train", "coarse.dog")


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        (["train,", "train,", "validate,"], [True, True, True]),
        (["train,a", "train,b", "validate,c"], [False, False, False]),
        (["train,a", "train,b", "validate,A"], [False, False, True]),
        (["train,a", "train,a", "validate,b"], [True, True, False]),
    ],
)
def test_read_labels_marks_clips_that_groups_do_not_protect(tmp_path, rows, expected):
    text = "file,label,split,group\n" + "".join(
        f"{index}.wav,c{index},{row}\n" for index, row in enumerate(rows)
    )
    dataset = read_labels(write_files(tmp_path, {"labels.csv": text}))
    assert [clip.may_leak for clip in dataset.clips] == expected


def test_read_dataset_lists_each_file_once_despite_repeated_and_looping_symlinks(tmp_path):
    write_files(tmp_path, {"data/dog/a.wav": "", "elsewhere/b.wav": "", "unrelated/c.wav": ""})
    links = {
        "alias": "dog",
        "dog/loop": "..",
        "dog/up": "../..",
        "cat": "../elsewhere",
        "kitten": "../elsewhere",
    }
    for name, target in links.items():
        (tmp_path / "data" / name).symlink_to(target)
    assert read_dataset(tmp_path / "data").names == ("cat/b.wav", "dog/a.wav")
