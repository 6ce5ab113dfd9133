import json
import zipfile
from functools import partial

import numpy as np
import pytest

from sensord.audio.decode import Audio
from sensord.audio.frontend import FrontEnd
from sensord.model.archive import read_model
from sensord.model.tagger import Tagger
from sensord.util.errors import ModelFileError
from tests.support.models import LOUDNESS_GRAPH, MEMBER, write_test_model
from tests.support.sounds import make_audio, make_noise


@pytest.fixture
def save_model(tmp_path):
    return partial(write_test_model, tmp_path / "model.zip")


def test_cpu_batch_size_exceeds_one_only_for_small_model(save_model, monkeypatch):
    assert Tagger.load(device="cpu").batch_size == 8
    monkeypatch.setattr("sensord.model.backend.SMALL_MODEL_MAX_BYTES", len(LOUDNESS_GRAPH))
    assert Tagger.load(save_model(members=[MEMBER] * 2, head="head"), "cpu").batch_size == 1


def test_tag_omits_untrained_tags_and_clips_to_parents(save_model):
    tags = Tagger.load(save_model(), "cpu").tag(make_audio(make_noise()))
    assert list(tags) == ["coarse.loud", "fine.louder", "fine.orphan"]
    assert 0 < tags["fine.louder"] == tags["coarse.loud"] < tags["fine.orphan"]


def test_tag_returns_zeros_for_digital_silence(save_model):
    silence = Audio(np.zeros(48_000, np.float32), 48_000, ("silent",))
    assert set(Tagger.load(save_model(), "cpu").tag(silence).values()) == {0}


def test_tag_batch_with_mixed_lengths_matches_individual_results(save_model):
    tagger = Tagger.load(save_model(), "cpu")
    clips = [
        make_audio(make_noise(seconds, rms=rms))
        for seconds, rms in [(1, 0.01), (25, 0.3), (1, 0.1), (10, 0.001)]
    ]
    individual_results = [tagger.tag(clip) for clip in clips]
    assert tagger.tag_batch([tagger.preprocess_audio(clip) for clip in clips]) == individual_results
    assert len({tags["coarse.loud"] for tags in individual_results}) == 4


def test_members_share_front_end_and_head_combines_outputs(save_model):
    relative = MEMBER.model_copy(update={"front_end": FrontEnd(scale="relative")})
    clip = make_audio(make_noise())
    individual_results = [
        Tagger.load(save_model(members=[member]), "cpu").tag(clip)["coarse.loud"]
        for member in (MEMBER, relative)
    ]
    tagger = Tagger.load(save_model(members=[MEMBER, relative, MEMBER], head="head"), "cpu")
    preprocessed = tagger.preprocess_audio(clip)
    assert preprocessed.windows[0] is preprocessed.windows[2]
    assert tagger.tag(clip)["coarse.loud"] == pytest.approx(
        (2 * individual_results[0] + individual_results[1]) / 3, abs=0.001
    )


def replace_archive_member(path, name, change):
    with zipfile.ZipFile(path) as archive:
        files = {member_name: archive.read(member_name) for member_name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for member_name, content in (files | {name: change(files[name])}).items():
            archive.writestr(member_name, content)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.unlink(), "cannot read the model"),
        (lambda path: path.write_bytes(path.read_bytes()[:-40]), "corrupt"),
        (lambda path: replace_archive_member(path, "g", lambda graph: graph + b" "), "checksum"),
        (lambda path: replace_archive_member(path, "manifest.json", lambda _: "[]"), "not a model file"),
        (
            lambda path: replace_archive_member(
                path, "manifest.json", lambda _: json.dumps({"format_version": 2})
            ),
            "newer sensord",
        ),
    ],
)
def test_load_rejects_corrupt_or_newer_file(save_model, corrupt, message):
    corrupt(path := save_model())
    with pytest.raises(ModelFileError, match=message):
        Tagger.load(path, "cpu")


def test_load_rejects_graph_that_mismatches_manifest(save_model):
    path = save_model(members=[MEMBER.model_copy(update={"front_end": FrontEnd(bands=40)})])
    with pytest.raises(ModelFileError, match="does not run"):
        Tagger.load(path, "cpu")


def test_model_id_depends_only_on_content(save_model):
    first, repeated, other = (
        read_model(save_model(thresholds={"coarse.loud": p})).id for p in (0.3, 0.3, 0.4)
    )
    assert first == repeated != other
    assert first.startswith("test@")
