import numpy as np
import pytest
from scipy import signal

from sensord.audio import extended_levels
from sensord.audio.decode import decode
from sensord.audio.extended_levels import EXACT_CENTERS_HZ, compute_extended_levels
from sensord.model.tagger import Tagger
from tests.support.sounds import encode_audio, make_audio, make_noise, make_tone

# IEC 61672-1, table 3, by band number, at the exact center frequencies.
C_WEIGHTING_DB = {14: -4.4, 15: -3.0, 18: -0.8, 21: -0.2, 30: 0.0, 36: -0.8, 39: -3.0, 40: -4.4}


@pytest.mark.parametrize("rate", [44_100, 48_000, 96_000])
def test_tone_levels_match_iec_61672_and_fall_in_their_band(rate):
    for band, weight_db in C_WEIGHTING_DB.items():
        tone = make_tone(10 ** (band / 10) * 1.001, 4, rate, amplitude=1) + 0.2
        levels = compute_extended_levels(make_audio(tone, rate))
        assert levels.lceq_dbfs == pytest.approx(weight_db, abs=0.1), band
        assert levels.lcpeak_dbfs == pytest.approx(weight_db + 3.01, abs=0.4), band
        assert levels.third_octaves_dbfs[band - 14] == pytest.approx(0, abs=0.1), band
        assert max(np.delete(levels.third_octaves_dbfs, band - 14)) < -20, band


# IEC 61672-1, table 5, with the class 1 limits: LCpeak of a burst minus the level of the steady tone.
@pytest.mark.parametrize(
    ("hz", "cycles", "expected_db", "limit_db"),
    [(31.5, 1, 2.5, 2), (500, 1, 3.5, 1), (8000, 1, 3.4, 2), (500, 0.5, 2.4, 1)],
)
def test_lcpeak_matches_iec_61672_bursts(hz, cycles, expected_db, limit_db):
    burst = np.pad(make_tone(hz, cycles / hz), 24_000)
    steady_db = compute_extended_levels(make_audio(make_tone(hz, 2))).lceq_dbfs
    assert compute_extended_levels(make_audio(burst)).lcpeak_dbfs - steady_db == pytest.approx(
        expected_db, abs=limit_db
    )


def test_lcpeak_has_no_transient_when_segment_starts_in_infrasound():
    levels = compute_extended_levels(make_audio(make_tone(4, 3, amplitude=1)[3000:-9000]))
    assert levels.lcpeak_dbfs < -22  # The weighting is -29 dB at 4 Hz. A step would give 3 dB.


def test_third_octaves_match_time_domain_filters_on_real_clips(shared):
    for path in sorted((shared / "data/sonyc/audio").iterdir())[::50]:
        clip = decode(path.read_bytes())
        # The fades and the trailing zeros remove the filters' transients at both ends from the comparison.
        samples = (clip.samples - clip.samples.mean()) * signal.windows.tukey(len(clip.samples), 0.05)
        actual = compute_extended_levels(make_audio(samples, clip.sample_rate)).third_octaves_dbfs
        for hz, level in zip(EXACT_CENTERS_HZ, actual, strict=True):
            edges = hz * 10 ** np.array([-0.05, 0.05])
            sections = signal.butter(6, edges, "bandpass", fs=clip.sample_rate, output="sos")
            band = signal.sosfilt(sections, np.r_[samples, np.full(clip.sample_rate, 1e-9)])
            assert level == pytest.approx(10 * np.log10(2 * band @ band / len(samples)), abs=0.5), (
                path.name,
                hz,
            )


@pytest.mark.parametrize(("rate", "band_count"), [(4000, 19), (16_000, 25), (44_100, 29), (48_000, 30)])
@pytest.mark.parametrize("samples", [np.zeros(1536), make_noise(0.032)])
def test_shortest_audio_has_finite_bands_below_nyquist(rate, band_count, samples):
    levels = compute_extended_levels(make_audio(samples[: round(0.032 * rate)], rate))
    assert len(levels.third_octaves_dbfs) == band_count
    assert np.isfinite([levels.lceq_dbfs, levels.lcpeak_dbfs, *levels.third_octaves_dbfs]).all()


def test_levels_do_not_depend_on_block_size(monkeypatch):
    audio = make_audio(make_noise(12, 16_000), 16_000)
    expected = compute_extended_levels(audio)
    monkeypatch.setattr(extended_levels, "BLOCK_SAMPLES", 2**16)
    actual = compute_extended_levels(audio)
    assert actual.lcpeak_dbfs == expected.lcpeak_dbfs
    assert actual.third_octaves_dbfs == pytest.approx(expected.third_octaves_dbfs, abs=0.3)


def test_tagger_gives_extended_levels_on_request_and_without_dropouts():
    tagger, noise = Tagger.load(device="cpu"), make_noise(2)
    clean, damaged = (decode(encode_audio(samples)) for samples in (noise, np.r_[np.zeros(96_000), noise]))
    assert tagger.tag_segment(0, clean).levels.extended is None
    expected, actual = (tagger.tag_segment(0, each, extended_levels=True).levels for each in (clean, damaged))
    assert (actual.laeq_dbfs, actual.extended) == (expected.laeq_dbfs, expected.extended)
