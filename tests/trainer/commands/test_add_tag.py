import numpy as np
import onnx
import pytest
import safetensors.numpy
from typer.testing import CliRunner

from sensord.model.archive import STARTER_MODEL_PATH, read_model, write_model
from sensord.model.runtime import CpuGraph
from sensord.model.tagger import Tagger
from tests.support.labelled import write_tones
from tests.support.site import make_tone_audio
from trainer.cli import app
from trainer.data.dataset import Clip
from trainer.ensemble.fuse_models import fuse_models
from trainer.export.background import BACKGROUND_FILENAME, add_background, read_background
from trainer.export.dense_layers import Embedder, read_output_layer

KETTLE_HZ = (2500, 5000, 7500)


def run_add_tag(name, examples, model, output_path, *options):
    arguments = ["add-tag", name, "--examples", examples, "--model", model, "--out", output_path, *options]
    return CliRunner().invoke(app, list(map(str, arguments)))


def write_without_background(source, path):
    model = read_model(source)
    write_model(path, model.manifest, {k: v for k, v in model.files.items() if k != BACKGROUND_FILENAME})
    return path


@pytest.fixture(scope="module", autouse=True)
def short_mixtures():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("trainer.pipelines.add_tag.MIXTURE_S", 1)
        patch.setattr("trainer.pipelines.add_tag.MAX_MIXTURES_PER_EXAMPLE", 2)
        yield


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Examples, background clips, and the starter with those clips as its background."""
    directory = tmp_path_factory.mktemp("add-tag")
    for seed in range(8):
        write_tones(directory / f"kettle/{seed}.wav", *KETTLE_HZ, seconds=1, seed=seed)
    paths = [
        write_tones(directory / f"other/{n}.wav", *[100 + 15 * n][: n % 3], seconds=1, seed=n)
        for n in range(60)
    ]
    base_path = write_without_background(STARTER_MODEL_PATH, directory / "base.zip")
    add_background(base_path, {"streets": [Clip(path.name, path) for path in paths]})
    result = run_add_tag("kettle", directory / "kettle", base_path, directory / "kettle.zip")
    assert "Recall: 8 of 8" in result.output, result.output
    assert "False positives on streets: 0 of 60" in result.output
    return directory


def test_added_tag_detects_unseen_example_with_span_and_ignores_background(directory):
    tagger = Tagger.load(directory / "kettle.zip", "cpu")
    (positive,) = tagger.measure_batch([tagger.preprocess_audio(make_tone_audio(99, *KETTLE_HZ, seconds=1))])
    assert "coarse.kettle" in tagger.present(positive.tags)
    assert "coarse.kettle" in {span.tag for span in positive.spans}
    assert "coarse.kettle" not in tagger.present(tagger.tag(make_tone_audio(99, 333, seconds=1)))


@pytest.mark.parametrize("graph", ["cpu_graph", "gpu_graph"])
def test_other_outputs_and_trunk_are_unchanged(directory, graph):
    old, new = read_model(directory / "base.zip"), read_model(directory / "kettle.zip")
    member, rng = old.manifest.members[0], np.random.default_rng(0)
    features = rng.normal(-30, 10, (2, 96, member.front_end.bands)).astype(np.float32)
    inputs = {"features": features, "context": np.zeros((2, 16), np.float32)}
    before, after = (CpuGraph(m.files[getattr(member, graph)]).compute_outputs(inputs) for m in (old, new))
    for expected, actual in zip(before, after, strict=True):
        for key in old.manifest.tags:
            columns = (model.manifest.taxonomy.keys.index(key) for model in (old, new))
            np.testing.assert_allclose(expected[..., next(columns)], actual[..., next(columns)], atol=1e-6)
            assert new.manifest.get_threshold(key) == old.manifest.get_threshold(key)
    onnx.checker.check_model(new.files[getattr(member, graph)])
    old_weights, new_weights = (safetensors.numpy.load(model.files[member.weights]) for model in (old, new))
    assert all(np.array_equal(old_weights[key], new_weights[key]) for key in old_weights if ".trunk." in key)


def test_stored_weights_reproduce_served_probability(directory):
    model, audio = read_model(directory / "kettle.zip"), make_tone_audio(5, 2500, seconds=2)
    taxonomy, steps = model.manifest.taxonomy, Embedder(model).embed_audio(audio)
    row = read_output_layer(model, taxonomy)[taxonomy.keys.index("coarse.kettle")]
    odds = np.exp(steps @ row[:-1] + row[-1]).mean()
    assert Tagger(model, "cpu").tag(audio)["coarse.kettle"] == pytest.approx(odds / (1 + odds), abs=1e-3)


def test_second_tag_keeps_first_and_card_keeps_license(directory, tmp_path):
    for seed in range(6):
        write_tones(tmp_path / f"chime/{seed}.wav", 1800, 1900, 3700, 6100, seconds=1, seed=seed)
    result = run_add_tag("chime", tmp_path / "chime", directory / "kettle.zip", tmp_path / "two.zip")
    assert result.exit_code == 0, result.output
    audio, model = make_tone_audio(7, *KETTLE_HZ), read_model(tmp_path / "two.zip")
    assert Tagger.load(directory / "kettle.zip").tag(audio).items() < Tagger(model).tag(audio).items()
    assert model.manifest.scores["added_tags"].keys() == {"coarse.kettle", "coarse.chime"}
    card, original = (each.files["card.md"].decode() for each in (model, read_model(STARTER_MODEL_PATH)))
    assert card.partition("## Licence")[2] == original.partition("## Licence")[2]


def test_model_without_background_needs_background_option(directory, edge_run, tmp_path):
    path, output_path = (
        write_without_background(edge_run / "model.zip", tmp_path / "a.zip"),
        tmp_path / "b.zip",
    )
    assert "give --background" in run_add_tag("kettle", directory / "kettle", path, output_path).output
    result = run_add_tag(
        "kettle", directory / "kettle", path, output_path, "--background", directory / "other"
    )
    assert "False positives on --background: 0 of 60" in result.output
    audio = make_tone_audio(9, *KETTLE_HZ)
    assert Tagger.load(path).tag(audio).items() < Tagger.load(output_path).tag(audio).items()


def test_refusals_name_their_cause_and_write_nothing(directory, edge_run, tmp_path):
    base, examples, output_path = directory / "base.zip", directory / "kettle", tmp_path / "out.zip"
    for index in range(6):
        write_tones(tmp_path / f"copies/{index}.wav", 900)
    fuse_models([edge_run / "model.zip"] * 2, [1, 1], tmp_path / "pair.zip", "pair")
    for arguments, cause in [
        (("Dog", examples, base, output_path), "already has coarse.dog"),
        (("a,b", examples, base, output_path), "NAME must be"),
        (("x", tmp_path / "copies", base, output_path), "1 distinct files that are not silent, of 6"),
        (("x", directory / "other", base, output_path), "of the 60 examples, and the minimum is 50%"),
        (("x", examples, tmp_path / "pair.zip", output_path), "is an ensemble"),
        (("x", examples, base, base), "is one of the inputs"),
    ]:
        result = run_add_tag(*arguments)
        assert result.exit_code == 1
        assert cause in " ".join(result.output.split())
    assert not output_path.exists()


def test_background_is_cut_to_size_limit_with_equal_kinds(directory, tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.export.background.MAX_SIZE_BYTES", 10_000)
    path = write_without_background(directory / "base.zip", tmp_path / "model.zip")
    clips = [Clip(each.name, each) for each in sorted(directory.glob("other/*"))]
    add_background(path, {"many": clips[:55], "few": clips[55:]})
    model = read_model(path)
    assert len(model.files[BACKGROUND_FILENAME]) <= 10_000
    kinds = read_background(model).kinds.tolist()
    assert kinds.count("few") == 5 < len(kinds) < 60
