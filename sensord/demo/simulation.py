"""The simulated sensors: their positions, sound sources and synthetic audio."""

from collections.abc import Container
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.random import Generator

from sensord.audio.decode import Audio, Samples
from sensord.audio.levels import LEVELS_MEL_CONFIG, compute_levels
from sensord.audio.spectrum import compute_spectrogram
from sensord.synth import GENERATORS

SAMPLE_RATE_HZ = 32_000
SEGMENT_S = 10
CALIBRATION_DB = 120.0
VARIANT_COUNT = 8  # Renderings are cached per sound, because synthesis is far slower than tagging.


@dataclass(frozen=True)
class SoundSource:
    """A sound with its typical LAeq and duration. `generator` is a key of `GENERATORS`, if it is played."""

    name: str
    generator: str
    level_db: float
    tags: tuple[str, ...]
    duration_s: float


@dataclass(frozen=True)
class Schedule:
    """The probability that a segment contains `source` during the local `hours`."""

    source: SoundSource
    probability: float
    hours: Container[int] = range(24)
    weekends: bool = True


@dataclass(frozen=True)
class SimulatedSensor:
    id: str
    latitude: float
    longitude: float
    background_db: float
    schedules: tuple[Schedule, ...]
    label: str | None = None


ENGINE = SoundSource("engine", "engine", 72, ("coarse.engine",), 40)
HORN = SoundSource("horn", "horn", 72, ("coarse.alert-signal", "fine.car-horn"), 2)
SIREN = SoundSource("siren", "siren", 78, ("coarse.alert-signal", "fine.siren"), 20)
BEEPER = SoundSource("reverse beeper", "beeper", 68, ("coarse.alert-signal", "fine.reverse-beeper"), 15)
JACKHAMMER = SoundSource("jackhammer", "jackhammer", 82, ("coarse.machinery-impact", "fine.jackhammer"), 200)
SAW = SoundSource("saw", "rotating_saw", 76, ("coarse.powered-saw",), 60)
MUSIC = SoundSource("busker", "tune", 63, ("coarse.music",), 200)
IMPACT = SoundSource("bangs", "impact", 66, ("coarse.non-machinery-impact",), 2)

TRAFFIC = Schedule(ENGINE, 0.7, range(6, 22)), Schedule(HORN, 0.3, range(7, 20))
CONSTRUCTION = Schedule(JACKHAMMER, 0.7, range(7, 17), weekends=False), Schedule(ENGINE, 0.4, range(6, 19))
DELIVERIES = Schedule(BEEPER, 0.5, range(4, 11)), Schedule(IMPACT, 0.4, range(4, 14))
SENSORS = (
    SimulatedSensor("avenue", 40.7312, -73.9915, 62, TRAFFIC),
    SimulatedSensor("building-site", 40.7268, -73.9982, 57, CONSTRUCTION),
    SimulatedSensor("hospital", 40.7354, -73.9836, 56, (Schedule(SIREN, 0.4), Schedule(ENGINE, 0.2))),
    SimulatedSensor("depot", 40.7335, -74.0071, 55, DELIVERIES),
    SimulatedSensor("workshop", 40.7231, -73.9899, 54, (Schedule(SAW, 0.6, range(9, 18), weekends=False),)),
    SimulatedSensor("park", 40.7308, -73.9973, 49, (Schedule(MUSIC, 0.5, range(12, 20)),), "Park View flats"),
)


def synthesize_street_scene(sensor: SimulatedSensor, rng: Generator) -> tuple[str, Audio]:
    """Return (description, audio) for one segment, with all of the sensor's schedules active."""
    sources = [schedule.source for schedule in sensor.schedules if rng.random() < schedule.probability]
    layers = [_render_variant("street_bed", 0)]
    layers += [_render_variant(source.generator, int(rng.integers(VARIANT_COUNT))) for source in sources]
    levels_db = [sensor.background_db, *(source.level_db for source in sources)]
    gains = [10 ** ((level_db + rng.normal(0, 2) - CALIBRATION_DB) / 20) for level_db in levels_db]
    samples = np.sum([gain * layer for gain, layer in zip(gains, layers, strict=True)], axis=0)
    name = " and ".join(source.name for source in sources) or "background"
    return f"synthetic {name}", Audio(samples, SAMPLE_RATE_HZ)


@cache
def _render_variant(generator: str, seed: int) -> Samples:
    """Return one rendering of a sound, normalized to an LAeq of 0 dBFS."""
    samples = GENERATORS[generator](np.random.default_rng(seed), SEGMENT_S, SAMPLE_RATE_HZ)
    levels = compute_levels(compute_spectrogram(Audio(samples, SAMPLE_RATE_HZ), LEVELS_MEL_CONFIG))
    return samples * np.float32(10 ** (-levels.laeq_dbfs / 20))
