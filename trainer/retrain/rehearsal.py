"""Synthetic sounds that substitute for the original training data, to limit and detect forgetting."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from sensord.audio.decode import Audio
from sensord.domain.context import Context
from sensord.model.tagger import Tagger
from sensord.synth import GENERATORS
from sensord.util.parallel import map_in_parallel
from trainer.data.features import hash_content
from trainer.examples.sources import FloatArray
from trainer.examples.teacher_targets import Recording

SAMPLE_RATE_HZ, MAX_DURATION_S = 32_000, 5
PROMINENCE_DB = (-8, 15)
# Speech is oversampled: captures exclude it, and the filter that excludes it depends on the speech tag.
SOUNDS = (
    *("babble", "babble", "babble", "tune", "band", "bark", "bark", "engine", "horn", "siren", "beeper"),
    *("car_alarm", "impact", "jackhammer", "hoe_ram", "rotating_saw", "hum", "wind"),
)
REHEARSAL_COUNT, PROBE_COUNT = 8 * len(SOUNDS), 6 * len(SOUNDS)


def make_rehearsal_recordings(contexts: Sequence[Context], duration_s: float) -> list[Recording]:
    """Return training sounds. They reuse the clips' `contexts`, so context cannot identify them."""
    return [
        Recording(
            hash_content(f"rehearsal {seed}".encode()),
            contexts[seed % len(contexts)],
            partial(lambda seed: [_synthesize_scene(seed, duration_s)], seed),
        )
        for seed in range(REHEARSAL_COUNT)
    ]


def probe_models(
    taggers: Sequence[Tagger], contexts: Sequence[Context], duration_s: float
) -> list[FloatArray]:
    """Return each model's (probes, keys) probabilities for sounds disjoint from the rehearsal set."""

    def predict_probe(seed: int) -> list[FloatArray]:
        audio, context = _synthesize_scene(seed, duration_s), contexts[seed % len(contexts)]
        return [model.predict_probabilities([model.preprocess_audio(audio, context)])[0] for model in taggers]

    results = map_in_parallel(predict_probe, range(REHEARSAL_COUNT, REHEARSAL_COUNT + PROBE_COUNT), "Probing")
    return [np.array(probabilities) for probabilities in zip(*results, strict=True)]


def _synthesize_scene(seed: int, duration_s: float) -> Audio:
    rng, duration_s = np.random.default_rng(seed), min(duration_s, MAX_DURATION_S)
    background = GENERATORS["street_bed"](rng, duration_s, SAMPLE_RATE_HZ)
    event = GENERATORS[SOUNDS[seed % len(SOUNDS)]](rng, duration_s, SAMPLE_RATE_HZ)
    gain = 10 ** (rng.uniform(*PROMINENCE_DB) / 20) * background.std() / (event.std() + 1e-12)
    samples = (background + gain * event) * 10 ** rng.uniform(-2.5, -1.5)
    return Audio(samples.astype(np.float32), SAMPLE_RATE_HZ)
