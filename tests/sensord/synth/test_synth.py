import numpy as np
import pytest
from scipy.signal import periodogram

from sensord.synth import GENERATORS, machines, music

RELEASED_NAMES = """babble band bark beeper birdsong brakes car_alarm drips engine hiss hoe_ram horn hum
impact insects jackhammer passing rotating_saw shout siren street_bed tune wind"""


def test_generators_keep_released_names():
    assert set(RELEASED_NAMES.split()) <= GENERATORS.keys()


@pytest.mark.parametrize("generator", GENERATORS.values(), ids=GENERATORS.keys())
def test_generator_is_deterministic_with_requested_length(generator):
    for duration_s, rate in (0.5, 8000), (1.3, 44_100):
        first, repeated, other = (generator(np.random.default_rng(s), duration_s, rate) for s in (1, 1, 2))
        assert (first.dtype, len(first)) == (np.float32, round(duration_s * rate))
        assert abs(first).max() == pytest.approx(1)
        assert np.array_equal(first, repeated)
        assert not np.allclose(first, other)


@pytest.mark.parametrize("seed", range(4))
def test_jackhammer_strike_rate_is_13_to_30_hz(seed):
    envelope = abs(machines.synthesize_jackhammer(np.random.default_rng(seed), 4, 16_000))
    bins_hz, power = periodogram(envelope, 16_000)
    assert 12 < bins_hz[np.argmax(power * (bins_hz > 4))] < 33


def test_tune_transposes_recorded_note_within_scale():
    note = np.sin(2 * np.pi * 440 * np.arange(16_000) / 16_000).astype(np.float32)
    bins_hz, power = periodogram(music.synthesize_tune(np.random.default_rng(0), 6, 16_000, [note]), 16_000)
    semitones = set(np.round(12 * np.log2(bins_hz[power > 0.2 * power.max()] / 440)))
    assert len(semitones) > 1
    assert semitones <= {-7, -5, -3, -2, 0, 2, 4, 5, 7}
