import numpy as np
import pytest

from sensord.audio.decode import Audio, decode
from sensord.audio.encode import encode_audio
from sensord.audio.levels import LEVELS_MEL_CONFIG, compute_levels
from sensord.audio.spectrum import compute_spectrogram
from sensord.synth.ambience import synthesize_street_ambience
from tests.support.sounds import encode_audio as encode_with_sndfile
from tests.support.sounds import encode_with_ffmpeg


def generate_white_noise(rate, seconds=1):
    return np.random.default_rng(0).normal(0, 0.1, rate * seconds).astype(np.float32)


@pytest.mark.parametrize("bits", [16, 24])
def test_flac_is_lossless_for_integer_samples(bits):
    step = np.float32(2.0 ** (1 - bits))
    samples = np.r_[np.rint(generate_white_noise(8000) / step) * step, -1, 1 - step].astype(np.float32)
    data = encode_audio(Audio(samples, 8000))
    assert np.array_equal(decode(data).samples, samples)
    assert len(data) < len(samples) * bits / 8


def test_encode_does_not_clip_samples_above_full_scale():
    samples = 100 * generate_white_noise(8000)
    assert np.array_equal(decode(encode_audio(Audio(samples, 8000))).samples, samples)


@pytest.mark.parametrize(("rate", "flags"), [(16_000, ("narrowband",)), (44_100, ())])
def test_opus_bit_rate_is_about_24_kbps(rate, flags):
    data = encode_audio(Audio(generate_white_noise(rate, 5), rate), "opus")
    assert 18_000 < len(data) * 8 / 5 < 28_000
    assert (decode(data).duration_s, decode(data).flags) == (pytest.approx(5, abs=0.01), flags)


def test_opus_preserves_silent_flag():
    assert "silent" in decode(encode_audio(Audio(np.zeros(48_000, np.float32), 48_000), "opus")).flags


def test_opus_preserves_level_and_is_deterministic():
    ambience = Audio(0.01 * synthesize_street_ambience(np.random.default_rng(0), 5, 48_000), 48_000)
    data = encode_audio(ambience, "opus")
    before, after = (
        compute_levels(compute_spectrogram(audio, LEVELS_MEL_CONFIG)).laeq_dbfs
        for audio in (ambience, decode(data))
    )
    assert after == pytest.approx(before, abs=0.3)
    assert encode_audio(ambience, "opus") == data


@pytest.mark.parametrize("codec", ["flac", "opus"])
def test_encode_preserves_silent_flag_of_dead_stereo_microphone(codec):
    samples = np.random.default_rng(0).integers(-1, 1, (48_000, 2), np.int16, endpoint=True)
    audio = decode(encode_with_sndfile(samples))
    assert audio.flags == decode(encode_audio(audio, codec)).flags == ("silent",)


def test_encode_preserves_clipped_flag_of_lossy_source():
    audio = decode(encode_with_ffmpeg(np.clip(20 * generate_white_noise(48_000), -1, 1), "adts", "aac"))
    assert audio.flags == decode(encode_audio(audio)).flags == ("clipped",)


def test_encode_preserves_dropouts_of_lossy_source():
    samples = generate_white_noise(48_000, 2)
    samples[40_000:60_000] = 0
    audio = decode(encode_with_ffmpeg(samples, "adts", "aac"))
    assert len(audio.dropouts) == 1
    assert decode(encode_audio(audio)).dropouts == audio.dropouts
