"""Distillation from an ONNX teacher, frame labels, the fixed split and rate-limited thresholds."""

import numpy as np
import onnx.parser
import onnxruntime
import pytest
import soundfile
import soxr
import torch

from sensord.audio.decode import Audio
from sensord.audio.frontend import FrontEnd, compute_log_mel_windows
from sensord.domain.taxonomy import SONYC, Taxonomy
from sensord.model.archive import read_model
from sensord.model.tagger import Tagger
from sensord.util.errors import ModelFileError, SettingsError
from trainer.data.features import hash_file
from trainer.examples.spectrogram import compute_log_mel
from trainer.examples.teacher_settings import TeacherSettings
from trainer.examples.teachers import Teacher, read_class_names
from trainer.pipelines.thresholds import raise_to_parent_thresholds
from trainer.pipelines.train import train_recipe
from trainer.recipe import load_recipe
from trainer.scenes.settings import validate_scene_settings
from trainer.scenes.split import assign_split
from trainer.scenes.task import build_scene_tasks

SAMPLE_RATE = 32_000
# Each logit is the peak of one half of the bands above that half's mean, less a margin.
TEACHER_GRAPH = """
<ir_version: 9, opset_import: ["" : 17]>
teacher (float[n, 1, 16, 100] features) => (float[n, 2] logits) {
    shape = Constant <value = int64[3] {-1, 2, 800}> ()
    margin = Constant <value = float {4.0}> ()
    halves = Reshape (features, shape)
    peak = ReduceMax <axes = [2], keepdims = 0> (halves)
    mean = ReduceMean <axes = [2], keepdims = 0> (halves)
    contrast = Sub (peak, mean)
    logits = Sub (contrast, margin)
}"""
RECIPE = """
extends = "edge"
width = 0.25
epochs = 3
batch_size = 8
mixup = 0
warmup_steps = 3
best_epochs = 0
context = "none"
front_end.frames = 96
network.frame_output = true
network.time_pool = "odds"

[distillation]
mapping.whistle = ["High"]
weight = 1
share = 0.8
cached_batches = 24
teachers.a = { model = "teacher.onnx", classes = "classes.csv", bands = 16, frames = 100, high_hz = 8000 }

[scenes]
count = 160
short = 0
decay_s = [0.05, 0.1]
reverberant = 0
narrowband = 0
dropouts = 0.05
prominence_db = [25, 35]
events_per_scene = 1
added_tags = ["drone", "whistle"]
validation_share = 0.3
test_share = 0.2
min_threshold = 0.01
false_positives.quiet = { rate = 0, kinds = ["noise"] }
backgrounds.noise = { clips = ["noise"], tags = [] }
events.drones = { clips = ["drones"], tags = ["drone"], bass = true }
events.unlabeled = { clips = ["whistles"], unlabeled = true, near = true }
events.labeled = { clips = ["whistles"], tags = ["whistle"], weight = 1e-9 }
"""


def make_noise(seed, duration_s=1.5):
    return np.random.default_rng(seed).normal(0, 0.003, round(duration_s * SAMPLE_RATE)).astype(np.float32)


def make_tone(frequency_hz, duration_s):
    return 0.2 * np.sin(2 * np.pi * frequency_hz * np.arange(round(duration_s * SAMPLE_RATE)) / SAMPLE_RATE)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("distillation")
    for name in ("noise", "drones", "whistles"):
        (root / name).mkdir()
    for index in range(10):
        soundfile.write(root / f"noise/{index}.wav", make_noise(index), SAMPLE_RATE)
        soundfile.write(root / f"drones/{index}.wav", make_tone(400 + index, 0.4), SAMPLE_RATE)
        soundfile.write(root / f"whistles/{index}.wav", make_tone(4000 + index, 0.4), SAMPLE_RATE)
    onnx.save(onnx.parser.parse_model(TEACHER_GRAPH), root / "teacher.onnx")
    (root / "classes.csv").write_text('index,name\n0,"Low, steady"\n1,High\n')
    (root / "recipe.toml").write_text(RECIPE)
    return root


@pytest.fixture(scope="module")
def model_path(data_directory):
    return train_recipe(load_recipe(data_directory / "recipe.toml"), data_directory, data_directory / "run")


def mix_tone(frequency_hz, start_s):
    samples, start = make_noise(99), round(start_s * SAMPLE_RATE)
    tone = make_tone(frequency_hz, 0.4)
    samples[start : start + len(tone)] += tone
    return Audio(samples, SAMPLE_RATE)


def test_student_learns_unlabeled_tag_from_teacher(model_path):
    tagger = Tagger.load(model_path, "cpu")
    assert tagger.tag(mix_tone(4000, 0.5))["coarse.whistle"] > 0.5
    assert tagger.tag(mix_tone(400, 0.5))["coarse.whistle"] < 0.3


@pytest.mark.parametrize(("start_s", "expected_step"), [(0.05, 0), (1.05, 2)])
def test_frame_output_locates_event(model_path, start_s, expected_step):
    model = read_model(model_path)
    (member,) = model.manifest.members
    inputs = {"features": compute_log_mel_windows(mix_tone(400, start_s), member.front_end)}
    session = onnxruntime.InferenceSession(model.files[member.cpu_graph], providers=["CPUExecutionProvider"])
    (frames,) = session.run(["frame_probabilities"], inputs | {"context": np.zeros((1, 16), np.float32)})
    drone = frames[0, :, model.manifest.taxonomy.keys.index("coarse.drone")]
    assert drone[expected_step] > 0.5 > drone[2 - expected_step]


def test_frame_labels_match_rendered_audio(data_directory):
    recipe = load_recipe(data_directory / "recipe.toml", ["scenes.dropouts=0", "distillation.share=1"])
    (task,) = build_scene_tasks(recipe, data_directory, data_directory / "features")
    plan = task.source.plan_batch(range(32), np.random.default_rng(0))
    batch = task.source.render_batch(plan, torch.device("cpu"))
    low_bands = batch.features[:, :, 4:12].amax(2)
    rise_db = low_bands.unflatten(1, (3, 32)).amax(2) - low_bands.quantile(0.1, 1, keepdim=True)
    labels = batch.frame_labels[:, :, task.taxonomy.keys.index("coarse.drone")]
    assert rise_db[labels == 1].quantile(0.1) > 20 > rise_db[labels == 0].quantile(0.9)


def test_training_uses_only_train_split_and_thresholds_clear_validation(data_directory, model_path):
    settings, tagger = (
        validate_scene_settings(load_recipe(data_directory / "recipe.toml").scenes),
        Tagger.load(model_path),
    )
    splits = {
        path: assign_split(f"noise/{path.name}", settings) for path in (data_directory / "noise").iterdir()
    }
    assert set(splits.values()) == {"train", "validation", "test"}
    for path, split in splits.items():
        assert (hash_file(path) in tagger.manifest.training_clips) == (split == "train")
        if split == "validation":
            assert not tagger.present(tagger.tag(Audio(*soundfile.read(path, dtype="float32"))))
    assert set(tagger.manifest.thresholds) == {"coarse.drone", "coarse.whistle"}


def test_model_file_omits_teacher(data_directory, model_path):
    assert (data_directory / "teacher.onnx").read_bytes() not in read_model(model_path).files.values()


@pytest.mark.parametrize("scale", ["absolute", "relative"])
def test_torch_log_mel_equals_front_end(scale):
    front_end, audio = FrontEnd(scale=scale, frames=96), mix_tone(400, 0.5)
    actual = compute_log_mel(torch.tensor(audio.samples)[None], front_end)
    np.testing.assert_allclose(actual, compute_log_mel_windows(audio, front_end), atol=0.05)


def make_teacher(data_directory, audio_rate=SAMPLE_RATE, mapping=None, **settings):
    settings = TeacherSettings(**{"model": "teacher.onnx", "classes": "classes.csv", **settings})
    return Teacher(settings, mapping or {}, data_directory, Taxonomy.from_names(["whistle"]), audio_rate)


@pytest.mark.parametrize("exponent", [1, 2])
def test_teacher_features_equal_those_at_its_own_sample_rate(data_directory, exponent):
    settings = {
        "sample_rate": 16_000,
        "window": 400,
        "hop": 160,
        "fft_size": 512,
        "bands": 64,
        "low_hz": 125,
        "high_hz": 7000,
        "exponent": exponent,
    }
    native, converted = (make_teacher(data_directory, rate, **settings) for rate in (16_000, SAMPLE_RATE))
    samples = soxr.resample(make_noise(0), SAMPLE_RATE, 16_000)
    expected = native.compute_features(torch.tensor(samples)[None])
    actual = converted.compute_features(torch.tensor(soxr.resample(samples, 16_000, SAMPLE_RATE))[None])
    np.testing.assert_allclose(actual[:, 2:-2], expected[:, 2:-2], atol=0.05)


def test_teacher_errors_name_cause(data_directory):
    with pytest.raises(ModelFileError, match=r"missing\.onnx does not exist"):
        make_teacher(data_directory, model="missing.onnx")
    with pytest.raises(SettingsError, match="no class named 'Hihg'"):
        make_teacher(data_directory, mapping={"whistle": ["Hihg"]})
    with pytest.raises(ModelFileError, match=r"does not map \(1, 128, 1000\) to 2 logits"):
        make_teacher(data_directory).predict_logits(torch.tensor(make_noise(0))[None])


def test_read_class_names_rejects_missing_index(tmp_path):
    (tmp_path / "classes.csv").write_text("0,Speech\n2,Dog\n")
    with pytest.raises(SettingsError, match="counting from 0"):
        read_class_names(tmp_path / "classes.csv")


def test_fine_threshold_is_at_least_that_of_its_parent():
    thresholds = {"coarse.alert-signal": 0.6, "fine.siren": 0.3, "fine.car-horn": 0.7}
    assert raise_to_parent_thresholds(thresholds, SONYC) == thresholds | {"fine.siren": 0.6}
