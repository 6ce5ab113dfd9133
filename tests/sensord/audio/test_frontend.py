import librosa
import numpy as np
import pytest
import soxr

from sensord.audio.frontend import FrontEnd, compute_log_mel_windows, compute_mel_power, convert_power_to_db
from sensord.audio.silence import split_on_silence
from tests.support.sounds import make_audio, make_noise, make_tone

LIU, RELATIVE = FrontEnd(), FrontEnd(scale="relative")
CHUNKED = FrontEnd(hop=512, frames=128, overlap=0, pad="minimum")
SAMPLES = make_noise(10, 32_000) + make_tone(700, 10, 32_000) * np.linspace(0, 1, 320_000, dtype=np.float32)


@pytest.mark.parametrize("front_end", [LIU, FrontEnd(window=512, hop=256, low_hz=0, high_hz=16_000)])
def test_log_mel_matches_librosa(front_end):
    expected = librosa.feature.melspectrogram(
        y=SAMPLES - SAMPLES.mean(),
        sr=32_000,
        n_fft=front_end.window,
        hop_length=front_end.hop,
        n_mels=64,
        fmin=front_end.low_hz,
        fmax=front_end.high_hz,
        pad_mode="reflect",
    )
    actual = convert_power_to_db(compute_mel_power(make_audio(SAMPLES, 32_000), front_end), front_end)
    np.testing.assert_allclose(actual, librosa.power_to_db(expected, top_db=None).T, atol=0.01)


@pytest.mark.parametrize(
    ("rate", "bands"), [(16_000, 52), (22_050, 56), (44_100, 64), (48_000, 64), (96_000, 64)]
)
def test_log_mel_is_invariant_to_sample_rate_below_nyquist(rate, bands):
    actual = compute_log_mel_windows(make_audio(soxr.resample(SAMPLES, 32_000, rate), rate), LIU)
    expected = compute_log_mel_windows(make_audio(SAMPLES, 32_000), LIU)
    assert actual.shape == (1, 640, 64)
    np.testing.assert_allclose(actual[0, 2:, :bands], expected[0, 2:, :bands], atol=0.1)


@pytest.mark.parametrize(
    "samples", [SAMPLES * 10, SAMPLES / 316, SAMPLES + 0.3], ids=["+20 dB", "-50 dB", "offset"]
)
def test_relative_scale_is_invariant_to_gain_and_dc_offset(samples):
    expected = compute_log_mel_windows(make_audio(SAMPLES, 32_000), RELATIVE)
    np.testing.assert_allclose(
        compute_log_mel_windows(make_audio(samples, 32_000), RELATIVE), expected, atol=0.01
    )


@pytest.mark.parametrize(
    ("seconds", "count"), [(0.5, 1), (10, 1), (10.05, 1), (10.5, 2), (18, 2), (20, 3), (120, 15)]
)
def test_windows_cover_segment(seconds, count):
    assert compute_log_mel_windows(make_audio(make_noise(seconds, 8_000), 8_000), LIU).shape == (
        count,
        640,
        64,
    )


@pytest.mark.parametrize("rate", [32_000, 44_100, 48_000])
def test_dc_offset_does_not_affect_bands_from_zero_hz(rate):
    front_end, clip = FrontEnd(window=512, hop=256, low_hz=0), make_noise(1, rate)
    expected = compute_log_mel_windows(make_audio(clip, rate), front_end)
    np.testing.assert_allclose(
        compute_log_mel_windows(make_audio(clip + 0.05, rate), front_end), expected, atol=0.01
    )


def test_last_window_is_aligned_with_end():
    clip = make_audio(SAMPLES[:160_000], 32_000)
    spectrogram = convert_power_to_db(compute_mel_power(clip, CHUNKED), CHUNKED)
    np.testing.assert_array_equal(
        compute_log_mel_windows(clip, CHUNKED), [spectrogram[:128], spectrogram[128:256], spectrogram[-128:]]
    )


def test_short_audio_is_padded_with_minimum_or_to_frame_step():
    clip = make_audio(SAMPLES[:32_000], 32_000)
    (chunk,) = compute_log_mel_windows(clip, CHUNKED)
    assert (chunk[63:] == chunk[:63].min()).all()
    assert compute_log_mel_windows(clip, LIU, frame_step=32).shape == (1, 64, 64)


def test_silent_windows_are_dropped():
    assert (
        len(
            compute_log_mel_windows(make_audio(np.r_[SAMPLES[:256_000], np.zeros(650_000)], 32_000), RELATIVE)
        )
        == 1
    )
    assert np.isfinite(compute_log_mel_windows(make_audio(np.zeros(48_000)), RELATIVE)).all()


def get_section_durations(*parts):
    """Return the section durations of a clip built from (seconds, dBFS) parts."""
    clip = np.concatenate(
        [make_tone(1000, seconds, amplitude=2**0.5 * 10 ** (db / 20)) for seconds, db in parts]
    )
    return [round(section.duration_s, 2) for section in split_on_silence(make_audio(clip))]


def test_split_on_silence_applies_minimum_gap_and_margins():
    assert get_section_durations(
        (2, -90), (1, -20), (0.4, -90), (1, -20), (3, -90), (0.6, -20), (0.2, -90)
    ) == [3.4, 1.3]


def test_split_on_silence_uses_lower_threshold_for_transients():
    assert get_section_durations((0.1, -10), (2, -52), (2, -90)) == [2.6]
    assert get_section_durations((1, -10), (2, -52), (2, -90)) == [1.5]


def test_split_on_silence_returns_whole_clip_below_threshold():
    assert get_section_durations((3, -70)) == [3]


@pytest.mark.parametrize(("bands", "empty"), [(186, False), (256, True)])
def test_empty_bands_are_detected_and_give_finite_features(bands, empty):
    front_end = FrontEnd(bands=bands, high_hz=7800)
    assert front_end.has_empty_bands == empty != compute_mel_power(make_audio(make_noise(1)), front_end).all()
    assert np.isfinite(compute_log_mel_windows(make_audio(make_noise(1)), front_end)).all()
