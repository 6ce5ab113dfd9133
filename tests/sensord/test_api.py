"""The top-level Python API."""

import subprocess
import sys

import numpy as np
import pytest

import sensord
from sensord.audio.decode import decode
from sensord.model.archive import STARTER_MODEL_PATH
from sensord.synth import GENERATORS
from tests.support.sounds import encode_audio, make_noise

RATE = 16_000
SIREN = 0.2 * GENERATORS["siren"](np.random.default_rng(0), 4, RATE)
PCM16 = np.rint(SIREN * 2**15).astype(np.int16)
FLOATS = PCM16 / np.float32(2**15)


@pytest.fixture(scope="module")
def tagger():
    return sensord.Tagger.load(device="cpu")


def test_import_is_lazy():
    script = "import sensord, sys; print(*{'numpy', 'onnxruntime', 'pydantic', 'redis'} & set(sys.modules))"
    assert not subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def test_public_names_resolve_and_unknown_names_raise():
    assert {"Tagger", "load_audio", "Reader", "load_settings"} <= set(sensord.__all__) <= set(dir(sensord))
    assert [getattr(sensord, name).__name__ for name in sensord.__all__] == sensord.__all__
    assert not hasattr(sensord, "Taggr")


def test_load_accepts_str_path_and_rejects_unknown_device(tagger):
    assert sensord.Tagger.load(str(STARTER_MODEL_PATH), "cpu").model_id == tagger.model_id
    with pytest.raises(ValueError, match="auto, cpu, cuda, not 'gpu'"):
        sensord.Tagger.load(device="gpu")


def test_tag_file_matches_tag_for_short_file(tagger, tmp_path):
    (path := tmp_path / "siren.wav").write_bytes(encode_audio(PCM16, RATE))
    (segment,) = tagger.tag_file(str(path))
    assert (segment.start, segment.duration, segment.flags) == (0, 4, ("narrowband",))
    assert segment.tags == tagger.tag(decode(path.read_bytes()))
    assert "coarse.alert-signal" in segment.present
    assert -40 < segment.levels.laeq_dbfs <= segment.levels.lamax_dbfs < 0


def test_long_file_loads_whole_and_tags_equally_as_file_or_samples(tagger, tmp_path):
    expected = make_noise(125, 8_000)
    (path := tmp_path / "night.flac").write_bytes(encode_audio(expected, 8_000, "FLAC"))
    samples, sample_rate = sensord.load_audio(str(path))
    assert (samples.dtype, sample_rate) == (np.float32, 8_000)
    np.testing.assert_allclose(samples, expected, atol=1e-4)
    segments = list(tagger.tag_file(path))
    assert [segment.start for segment in segments] == list(range(0, 125, 10))
    assert segments[-1].duration == 5
    assert tagger.tag_samples(samples, sample_rate) == segments


def test_load_audio_downmixes_to_mono(tmp_path):
    (path := tmp_path / "stereo.wav").write_bytes(encode_audio(np.stack([PCM16, -PCM16], axis=1), RATE))
    np.testing.assert_allclose(sensord.load_audio(path)[0], FLOATS, atol=1e-6)


def test_missing_or_undecodable_file_raises(tagger, tmp_path):
    (tmp_path / "notes.wav").write_text("not audio")
    for name, error_type in {"missing.wav": FileNotFoundError, "notes.wav": sensord.SensordError}.items():
        with pytest.raises(error_type):
            sensord.load_audio(tmp_path / name)
        with pytest.raises(error_type):
            list(tagger.tag_file(tmp_path / name))


EQUIVALENT_SAMPLES = {
    "float64": FLOATS.astype(np.float64),
    "big-endian": FLOATS.astype(">f4"),
    "list": FLOATS.tolist(),
    "strided": FLOATS.repeat(2)[::2],
    "read-only": np.frombuffer(FLOATS.tobytes(), np.float32),
    "int16": PCM16,
    "int32": PCM16.astype(np.int32) << 16,
    "uint16": (PCM16.astype(np.int32) + 2**15).astype(np.uint16),
    "one column": FLOATS[:, None],
    "one row": FLOATS[None],
    "channels last": np.stack([FLOATS, 0 * FLOATS], axis=1),
    "channels first": np.stack([0 * FLOATS, FLOATS]),
}


@pytest.mark.parametrize("name", EQUIVALENT_SAMPLES)
def test_tag_samples_is_invariant_to_dtype_and_layout(tagger, name):
    assert tagger.tag_samples(EQUIVALENT_SAMPLES[name], sample_rate=RATE) == tagger.tag_samples(FLOATS, RATE)


def test_tag_samples_flags_unsigned_8_bit_midpoint_as_silent(tagger):
    (segment,) = tagger.tag_samples(np.full(48_000, 128, np.uint8), sample_rate=48e3)
    assert (segment.flags, segment.present, segment.levels.laeq_dbfs) == (("silent",), (), -150)


@pytest.mark.parametrize(
    ("samples", "sample_rate", "reason"),
    [
        (np.r_[FLOATS, np.nan], RATE, "not_finite"),
        (np.r_[FLOATS, np.inf], RATE, "not_finite"),
        ([], RATE, "empty"),
        (np.zeros((0, 2)), RATE, "empty"),
        (FLOATS[:100], RATE, "too_short"),
        (np.zeros((RATE, 9)), RATE, "bad_channels"),
        (FLOATS, 48, "bad_sample_rate"),
    ],
)
def test_tag_samples_rejects_invalid_audio_with_reason_code(tagger, samples, sample_rate, reason):
    with pytest.raises(sensord.SegmentRejectedError) as exc_info:
        tagger.tag_samples(samples, sample_rate)
    assert exc_info.value.reason == reason


@pytest.mark.parametrize(
    ("samples", "sample_rate", "error_type", "message"),
    [
        (PCM16.tolist(), RATE, TypeError, "not int64"),
        (FLOATS.astype(complex), RATE, TypeError, "not complex128"),
        ("clip.wav", RATE, TypeError, "must be floats"),
        (FLOATS[None, None], RATE, ValueError, "1 or 2 dimensions"),
        (FLOATS, 44.1, ValueError, "whole number of hertz"),
    ],
)
def test_tag_samples_rejects_invalid_arguments(tagger, samples, sample_rate, error_type, message):
    with pytest.raises(error_type, match=message):
        tagger.tag_samples(samples, sample_rate)
