import numpy as np
import pytest
import soxr
from scipy import signal

from sensord.audio.decode import decode
from sensord.audio.levels import LEVELS_MEL_CONFIG, compute_levels, select_levels_mel_config
from sensord.audio.spectrum import MelConfig, compute_spectrogram
from tests.support.levels import PERCENTILES, find_histogram_percentiles
from tests.support.sounds import make_audio, make_noise, make_tone

# IEC 61672-1, table 3, by band number, at the exact center frequencies.
STANDARD_DB = {15: -39.4, 16: -34.6, 17: -30.2, 18: -26.2, 19: -22.5, 20: -19.1, 21: -16.1, 24: -8.6}
STANDARD_DB |= {27: -3.2, 30: 0.0, 33: 1.2, 36: 1.0, 39: -1.1}


def measure_levels(samples, rate=48_000):
    return compute_levels(compute_spectrogram(make_audio(samples, rate), LEVELS_MEL_CONFIG))


def measure_reference_levels(samples, rate):
    """Return LAeq, LAmax, L10, L50 and L90 from a time-domain meter, oversampled to match analog filters."""
    samples, rate = soxr.resample(samples.astype(np.float64), rate, 4 * rate), 4 * rate
    poles = -2 * np.pi * np.array([20.6, 20.6, 107.7, 737.9, 12194, 12194])
    sections = signal.zpk2sos(*signal.bilinear_zpk([0] * 4, poles, poles[-1] ** 2 * 10**0.1, rate))
    power = 2 * signal.sosfilt(sections, samples) ** 2
    decay = np.exp(-1 / (0.125 * rate))
    fast = signal.lfilter([1 - decay], [1, -decay], power)[::100]
    charged = fast + power[: rate // 8].mean() * np.exp(-np.arange(0, len(power), 100) / (0.125 * rate))
    return 10 * np.log10([power.mean(), fast.max(), *np.percentile(charged, np.subtract(100, PERCENTILES))])


@pytest.mark.parametrize("rate", [32_000, 44_100, 48_000, 96_000])
def test_laeq_matches_iec_61672_from_31_hz_to_8_khz(rate):
    for band, weight_db in STANDARD_DB.items():
        measured = measure_levels(make_tone(10 ** (band / 10), 3, rate, amplitude=1), rate)
        assert measured.laeq_dbfs == pytest.approx(weight_db, abs=0.2), band


@pytest.mark.parametrize(
    ("burst_s", "expected_db", "class_1_limit_db"),
    [(1, 0, 0.5), (0.2, -1, 0.5), (0.02, -8.3, 1), (0.002, -18, 1)],
)
def test_lamax_matches_iec_61672_tone_bursts_at_any_offset(burst_s, expected_db, class_1_limit_db):
    for start in range(24_000, 24_750, 125):
        burst = np.r_[np.zeros(start), make_tone(4000, burst_s, amplitude=1), np.zeros(24_000)]
        measured = measure_levels(burst)
        assert measured.lamax_dbfs - 1.0 == pytest.approx(expected_db, abs=class_1_limit_db)
        assert measured.laeq_dbfs - 1.0 == pytest.approx(
            10 * np.log10(burst_s * 48_000 / len(burst)), abs=0.3
        )


def test_levels_match_time_domain_meter_on_real_clips(shared):
    for path in sorted((shared / "data/sonyc/audio").iterdir())[::6]:
        clip = decode(path.read_bytes())
        measured = measure_levels(clip.samples, clip.sample_rate)
        laeq, lamax, *percentiles = measure_reference_levels(clip.samples, clip.sample_rate)
        assert measured.laeq_dbfs == pytest.approx(laeq, abs=0.3), path.name
        assert measured.lamax_dbfs == pytest.approx(lamax, abs=0.5), path.name
        actual = find_histogram_percentiles(measured.fast_histogram_ms)
        assert actual == pytest.approx(percentiles, abs=0.5), path.name


def test_fast_histogram_separates_bursts_from_background():
    samples = make_tone(1000, 10, amplitude=0.01)
    samples[2 * 48_000 : 4 * 48_000] *= 10
    levels = measure_levels(samples)
    assert find_histogram_percentiles(levels.fast_histogram_ms) == pytest.approx([-20, -40, -40], abs=0.26)
    assert sum(levels.fast_histogram_ms.values()) == 10_000
    assert levels.step_laeq_dbfs[5:7] + levels.step_laeq_dbfs[9:] == pytest.approx(
        [-20] * 2 + [-40] * 11, abs=0.1
    )
    assert levels.step_lamax_dbfs[0] == pytest.approx(-40, abs=0.1)
    assert max(levels.step_lamax_dbfs) == levels.lamax_dbfs


def test_fast_level_decays_at_34_7_db_per_second():
    steps = measure_levels(np.r_[make_tone(1000, 1), np.zeros(3 * 48_000)]).step_lamax_dbfs
    assert np.diff(steps[3:6]) == pytest.approx([-17.37] * 2, abs=0.1)


@pytest.mark.parametrize("rate", [44_100, 48_000])
def test_levels_are_invariant_to_dc_offset(rate):
    quiet = make_noise(2, rate, rms=1e-4)
    assert measure_levels(quiet + 0.3, rate) == measure_levels(quiet, rate)


def test_infrasound_does_not_lower_laeq():
    quiet = make_noise(5, rms=1e-3)
    for hz in 1, 2, 3, 5, 7:
        assert (
            -0.1
            < measure_levels(quiet + make_tone(hz, 5, amplitude=0.1)).laeq_dbfs
            - measure_levels(quiet).laeq_dbfs
            < 0.5
        )


def test_levels_of_silence_are_finite():
    assert measure_levels(np.zeros(48_000)).laeq_dbfs == measure_levels(np.zeros(48_000)).lamax_dbfs == -150


def test_select_levels_mel_config_requires_same_framing():
    finer, longer, sound = (
        MelConfig(bands=96, high_hz=7800),
        MelConfig(window=2048),
        make_audio(make_noise(1)),
    )
    assert (select_levels_mel_config([longer, finer]), select_levels_mel_config([longer])) == (
        finer,
        LEVELS_MEL_CONFIG,
    )
    assert compute_levels(compute_spectrogram(sound, finer)) == compute_levels(
        compute_spectrogram(sound, LEVELS_MEL_CONFIG)
    )
