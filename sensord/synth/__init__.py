"""Synthetic street sounds, for the demo and for training scenes.

A generator is called as `generator(rng, duration_s, sample_rate)` and returns float32 samples with a peak
of 1. Each call draws a new pitch, rhythm and timbre from `rng`.
"""

from collections.abc import Callable

from numpy.random import Generator

from sensord.audio.decode import Samples
from sensord.synth import ambience, machines, music, vocalizations

SoundGenerator = Callable[[Generator, float, int], Samples]

# The keys are the `synth:NAME` values that recipes store, so they must not change.
GENERATORS: dict[str, SoundGenerator] = {
    "babble": vocalizations.synthesize_babble,
    "band": music.synthesize_band,
    "bark": vocalizations.synthesize_bark,
    "beeper": machines.synthesize_beeper,
    "birdsong": vocalizations.synthesize_birdsong,
    "brakes": machines.synthesize_brakes,
    "car_alarm": machines.synthesize_car_alarm,
    "clicks": ambience.synthesize_clicks,
    "drips": ambience.synthesize_drips,
    "engine": machines.synthesize_engine,
    "hiss": ambience.synthesize_hiss,
    "hoe_ram": machines.synthesize_hoe_ram,
    "horn": machines.synthesize_horn,
    "hum": ambience.synthesize_hum,
    "impact": machines.synthesize_impact,
    "insects": vocalizations.synthesize_insects,
    "jackhammer": machines.synthesize_jackhammer,
    "passing": machines.synthesize_pass_by,
    "rotating_saw": machines.synthesize_rotating_saw,
    "shout": vocalizations.synthesize_shout,
    "siren": machines.synthesize_siren,
    "street_bed": ambience.synthesize_street_ambience,
    "tune": music.synthesize_tune,
    "wind": ambience.synthesize_wind,
}
