"""Scene mixing. Events are pure tones, so the mel bands show which events a scene contains."""

import shutil

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

from sensord.audio.decode import Audio, decode
from sensord.audio.frontend import FrontEnd, compute_mel_power
from sensord.domain.taxonomy import SONYC
from sensord.model.archive import read_model
from sensord.model.tagger import Tagger
from sensord.util.errors import SensordError
from trainer.cli import app
from trainer.data.dataset import ABSENT, PRESENT, UNKNOWN
from trainer.data.features import hash_content
from trainer.data.read import read_dataset
from trainer.export.background import read_background
from trainer.pipelines.train import train_recipe
from trainer.recipe import load_recipe
from trainer.scenes.labels import combine_labels, make_labels
from trainer.scenes.library import load_library
from trainer.scenes.mixer import Mixer
from trainer.scenes.settings import validate_scene_settings
from trainer.scenes.task import build_scene_tasks
from trainer.scenes.waveform import render_scene

SAMPLE_RATE_HZ = 16_000
FRONT_END = FrontEnd(scale="relative", frames=128)
PITCHES_HZ = {"siren": 500, "drone": 3000}
SCENE_TABLE = {"events": {"own": {"clips": ["events"]}}, "backgrounds": {"streets": {"clips": ["streets"]}}}
RECIPE = """
extends = "edge"
width = 0.25
epochs = 3
batch_size = 8
mixup = 0
warmup_steps = 3
context = "none"
front_end.frames = 128

[scenes]
count = 128
held_out = "streets"
prominence_db = [12, 20]
events.own.clips = ["events"]
backgrounds.streets.clips = ["streets"]
"""


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    """Five recordings of each event, and two clips from each of five sensors. Sensor s0 is labeled dog."""
    root, rng = tmp_path_factory.mktemp("sounds"), np.random.default_rng(0)
    for name, frequency_hz in PITCHES_HZ.items():
        (root / "events" / name).mkdir(parents=True)
        for index in range(5):
            soundfile.write(
                root / "events" / name / f"{index}.wav", make_tone(frequency_hz + index), SAMPLE_RATE_HZ
            )
    (root / "streets").mkdir()
    rows = ["audio_filename,sensor_id,hour,5_alert-signal_presence,8_dog_presence"]
    for index in range(10):
        soundfile.write(
            root / "streets" / f"{index}.wav", rng.normal(0, 0.01, 2 * SAMPLE_RATE_HZ), SAMPLE_RATE_HZ
        )
        rows.append(f"{index}.wav,s{index // 2},{index},0,{int(index < 2)}")
    (root / "streets" / "annotations.csv").write_text("\n".join(rows))
    (root / "own.toml").write_text(RECIPE)
    return root


def make_tone(frequency_hz):
    return 0.3 * np.sin(2 * np.pi * frequency_hz * np.arange(SAMPLE_RATE_HZ) / SAMPLE_RATE_HZ)


def make_mixer(root, **overrides):
    scenes = validate_scene_settings(SCENE_TABLE | {"prominence_db": (12, 20)} | overrides)
    return Mixer(load_library(scenes, root, FRONT_END), scenes, FRONT_END)


def has_peak_at(power, frequency_hz):
    """Return whether the power near `frequency_hz` is far above the median of the bands without events."""
    band = (
        compute_mel_power(Audio(make_tone(frequency_hz).astype(np.float32), SAMPLE_RATE_HZ), FRONT_END)
        .mean(0)
        .argmax()
    )
    return power[:, band - 4 : band + 5].max() > 18 * np.median(power[:, :50])


def invoke_mix(*arguments):
    return CliRunner().invoke(app, ["mix", *map(str, arguments)])


def test_make_labels_applies_hierarchy():
    def get_labels(name):
        return {
            key: value
            for key, value in zip(SONYC.keys, make_labels(SONYC, [name], PRESENT), strict=True)
            if value
        }

    assert get_labels("Car horn") == {"coarse.alert-signal": PRESENT, "fine.car-horn": PRESENT}
    assert get_labels("dog") == {"coarse.dog": PRESENT, "fine.dog-barking-whining": PRESENT}
    assert np.isnan(get_labels("powered-saw")["fine.chainsaw"])


def test_combine_labels_prefers_present_then_unknown():
    values = np.array([ABSENT, UNKNOWN, PRESENT], np.float32)
    expected = [[ABSENT, UNKNOWN, PRESENT], [UNKNOWN, UNKNOWN, PRESENT], [PRESENT, PRESENT, PRESENT]]
    np.testing.assert_array_equal(combine_labels(values[:, None], values), expected)


def test_mix_writes_labels_that_match_audio(data_dir, tmp_path):
    result = invoke_mix(
        *("--events", data_dir / "events", "--backgrounds", data_dir / "streets", "--out", tmp_path / "out"),
        *("--count", 30, "--set", "front_end.frames=128", "--set", "scenes.prominence_db=[14,20]"),
        *("--set", "scenes.close=0"),  # The onset of a much louder tone is broadband.
    )
    assert result.exit_code == 0, result.output
    scenes = read_dataset(tmp_path / "out")
    for row, clip in enumerate(scenes.clips):
        power, tags = compute_mel_power(decode(clip.path.read_bytes()), FRONT_END), scenes.get_tags(row)
        assert ("fine.siren" in tags) == ("coarse.alert-signal" in tags) == has_peak_at(power, 500)
        assert ("coarse.drone" in tags) == has_peak_at(power, 3000)
        assert ("coarse.dog" in tags) == (clip.group == "s0")
        assert clip.context.hour // 2 == int(clip.group[1])
    assert not scenes.labeled[:, scenes.taxonomy.keys.index("coarse.music")].any()
    train, validate = (
        {scenes.clips[row].group for row in scenes.get_split_rows(split)} for split in ("train", "validate")
    )
    assert len(scenes.get_split_rows("validate")) == 6
    assert not train & validate


@pytest.mark.parametrize("steady", [False, True])
def test_render_scene_matches_mel_power(data_dir, steady):
    # Use broadband events: a random impulse response deviates widely from its mean at a single frequency.
    events = {"noises": {"clips": ["synth:hiss", "synth:rotating_saw"], "tags": ["dog"], "variants": 2}}
    streets = {"clips": ["streets"], "steady": steady, "doubled": 0.5}
    mixer = make_mixer(data_dir, events=events, backgrounds={"streets": streets})
    for rng in map(np.random.default_rng, range(6)):
        scene = mixer.draw_scene(640, rng)
        # Mel power models the expected reverberation, so average over random impulse responses.
        renderings = (
            Audio(render_scene(scene, mixer.renderer, rng), FRONT_END.sample_rate) for _ in range(4)
        )
        audio_power = np.mean([compute_mel_power(audio, FRONT_END) for audio in renderings], axis=0)
        difference_db = 10 * np.log10(audio_power[:640, :50].mean(0) / scene.power[:, :50].mean(0))
        assert np.median(abs(difference_db - np.median(difference_db))) < 0.5


def test_event_level_is_independent_of_source_gain(data_dir, tmp_path):
    shutil.copytree(data_dir, tmp_path, dirs_exist_ok=True)
    for path in (tmp_path / "events").rglob("*.wav"):
        soundfile.write(path, soundfile.read(path)[0] / 1024, SAMPLE_RATE_HZ, "FLOAT")
    loud, quiet = (
        make_mixer(root, events_per_scene=5).draw_scene(128, np.random.default_rng(0))
        for root in (data_dir, tmp_path)
    )
    assert len(loud.layers) > 1
    np.testing.assert_allclose(quiet.power, loud.power, rtol=0.01)


def test_muffled_event_is_low_pass_filtered(data_dir):
    def measure_treble_db(muffled):
        events = {"own": {"clips": ["synth:hiss"], "tags": [], "variants": 1, "muffled": muffled}}
        scene = make_mixer(data_dir, events=events, events_per_scene=20).draw_scene(
            128, np.random.default_rng(0)
        )
        return np.median([10 * np.log10(layer.gains[40] / layer.gains[1]) for layer in scene.layers[1:]])

    assert measure_treble_db(1) < measure_treble_db(0) - 20


def test_background_excerpt_has_unknown_labels(data_dir):
    mixer, dog, rng = make_mixer(data_dir), SONYC.keys.index("coarse.dog"), np.random.default_rng(0)
    for frames, expected in (128, PRESENT), (64, UNKNOWN):
        scenes = [mixer.draw_scene(frames, rng) for _ in range(40)]
        labels = [scene.labels[dog] for scene in scenes if scene.background.group == "s0"]
        np.testing.assert_array_equal(np.unique(labels), [expected])
        assert labels


def test_build_scene_tasks_validates_each_clip_once_without_leakage(data_dir, tmp_path):
    tasks = build_scene_tasks(load_recipe(data_dir / "own.toml", ["folds=2"]), data_dir, tmp_path)
    assert sorted(name for task in tasks for name in task.validation.dataset.names) == [
        f"{n}.wav" for n in range(10)
    ]
    for task in tasks:
        held_out = task.validation.dataset.clips
        training_groups = {item.recording.clip.group for item in task.source.mixer.library.items}
        assert not training_groups & {clip.group for clip in held_out}
        assert not set(task.clip_hashes) & {hash_content(clip.path.read_bytes()) for clip in held_out}
        first, second = (task.source.get_batch(range(4), np.random.default_rng(5)) for _ in range(2))
        assert np.array_equal(
            [example.features for example in first], [example.features for example in second]
        )


def test_model_trained_on_scenes_separates_events(data_dir, tmp_path):
    tagger = Tagger.load(train_recipe(load_recipe(data_dir / "own.toml"), data_dir, tmp_path), "cpu")
    noise = np.random.default_rng(1).normal(0, 0.05, 2 * SAMPLE_RATE_HZ)
    siren, drone = (
        tagger.tag(
            Audio(
                (noise + np.pad(make_tone(frequency_hz), SAMPLE_RATE_HZ // 2)).astype(np.float32),
                SAMPLE_RATE_HZ,
            )
        )
        for frequency_hz in PITCHES_HZ.values()
    )
    assert siren["fine.siren"] > drone["fine.siren"] + 0.2
    assert drone["coarse.drone"] > siren["coarse.drone"] + 0.2
    assert "coarse.music" not in siren


def test_mix_accepts_one_long_unlabeled_background(data_dir, tmp_path, caplog):
    soundfile.write(tmp_path / "yard: night.flac", np.random.default_rng(0).normal(0, 0.01, 130 * 8000), 8000)
    result = invoke_mix(
        "--events",
        data_dir / "events",
        "--backgrounds",
        tmp_path / "yard: night.flac",
        "--out",
        tmp_path / "out",
        "--count",
        4,
    )
    assert result.exit_code == 0, result.output
    assert "too few recordings" in caplog.text
    assert [decode(clip.path.read_bytes()).duration_s for clip in read_dataset(tmp_path / "out").clips] == [
        10
    ] * 4


def test_mix_rejects_non_empty_output_directory(data_dir):
    before = (data_dir / "streets" / "annotations.csv").read_text()
    result = invoke_mix(
        "--events", data_dir / "events", "--backgrounds", data_dir / "streets", "--out", data_dir / "streets"
    )
    assert result.exit_code == 1
    assert (data_dir / "streets" / "annotations.csv").read_text() == before


@pytest.mark.parametrize(
    ("sounds", "message"),
    [
        ({"clips": ["events"], "tags": ["sirene"]}, "not in the taxonomy: 'sirene'"),
        ({"clips": ["events:cat"], "tags": []}, "events.*'cat'"),
        ({"clips": ["missing/*.wav"], "tags": []}, "does not exist"),
        ({"clips": ["synth:kazoo"], "tags": []}, "no synthetic sound called 'kazoo'"),
        ({"clips": ["events"], "wieght": 2}, "wieght: unknown key"),
    ],
)
def test_load_library_reports_invalid_scene_table(data_dir, sounds, message):
    with pytest.raises(SensordError, match=message):
        make_mixer(data_dir, events={"own": sounds})


def test_load_library_lists_all_unreadable_files(data_dir, tmp_path):
    for name in "one.wav", "two.wav":
        (tmp_path / name).write_text("not audio")
    with pytest.raises(SensordError, match=r"(?s)one\.wav.*two\.wav"):
        make_mixer(data_dir, events={"own": {"clips": [str(tmp_path)], "tags": ["dog"]}})


def test_pretraining_runs_once_and_initializes_second_stage(data_dir, tmp_path, caplog):
    assignments = [
        "epochs=1",
        "scenes.count=16",
        "pretrain.scenes.count=24",
        "pretrain.scenes.held_out=",
        'pretrain.scenes.backgrounds.streets.clips=["synth:hiss"]',
        "pretrain.scenes.backgrounds.streets.variants=2",
        "precision=float32",
    ]
    for name, folds in ("one", 1), ("two", 2):
        path = train_recipe(
            load_recipe(data_dir / "own.toml", [*assignments, f"folds={folds}"]), data_dir, tmp_path / name
        )
    first = read_model(tmp_path / "one" / "pretrain" / "model.zip")
    assert first.manifest.members[0].recipe["scenes"]["count"] == "24"
    assert first.id in read_model(path).files["card.md"].decode()
    assert "own-pretrain is already trained" in caplog.text


def test_open_starter_excludes_non_commercial_data():
    esc_10 = "dog chainsaw clock_tick crackling_fire crying_baby helicopter rain rooster sea_waves sneezing"
    recipe = load_recipe("starter-open")
    for stage in recipe, recipe.build_pretrain_recipe():
        scenes = validate_scene_settings(stage.scenes)
        entries = [
            entry
            for sounds in (*scenes.events.values(), *scenes.backgrounds.values())
            for entry in scenes.get_active_entries(sounds)
        ]
        for location, _, labels in (entry.partition(":") for entry in entries):
            assert location not in ("urbansound8k", "fsdkaggle2018")
            assert location != "esc50" or set(labels.split(",")) <= set(esc_10.split())


def test_refit_trains_on_all_sensors_with_thresholds_and_scores_of_folds(data_dir, tmp_path):
    (tmp_path / "recipe.toml").write_text(RECIPE)
    overrides = ["folds=2", "refit=true", "epochs=1", "scenes.count=16", "precision=float32"]
    model = read_model(
        train_recipe(load_recipe(tmp_path / "recipe.toml", overrides), data_dir, tmp_path / "run")
    )
    folds = read_model(tmp_path / "run/folds/model.zip").manifest
    assert (len(model.manifest.members), len(folds.members)) == (1, 2)
    assert (model.manifest.thresholds, model.manifest.scores) == (folds.thresholds, folds.scores)
    street_hashes = {
        hash_content(clip.path.read_bytes()) for clip in read_dataset(data_dir / "streets").clips
    }
    assert street_hashes <= set(model.manifest.training_clips)
    assert read_background(model) is not None
