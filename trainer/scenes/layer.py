"""One sound in a scene, and its rendering as mel power."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import signal

from sensord.audio.decode import Audio
from sensord.audio.frontend import Features, FrontEnd, compute_mel_power
from sensord.audio.spectrum import compute_band_edges_hz
from trainer.scenes.recordings import Recording

NOISE_DURATION_S = 60


@dataclass(frozen=True, eq=False)
class Layer:
    """Positions are in frames, and gains are power ratios."""

    recording: Recording | None  # None means noise with unit power in every band.
    envelope: Features  # (layer frames,)
    gains: Features  # (bands,)
    source_start: int = 0  # Offset in the recording, which loops.
    scene_start: int = 0
    speed: float = 1  # Playback rate, which scales both pitch and tempo.
    reverb_ratio: float = 0  # Reverberant energy divided by direct energy.
    decay_s: float = 1  # Reverberation time (RT60).
    rise_s: float = 0  # Build-up time of the reverberation.


class LayerRenderer:
    """Renders layers. In the mel-power domain, a scene takes about 1 ms."""

    def __init__(self, front_end: FrontEnd) -> None:
        self.front_end = front_end
        self.band_hz = compute_band_edges_hz(front_end.mel_config)[1:-1].astype(np.float32)
        self.octaves = np.log2(self.band_hz / 1000)
        self.frame_rate = front_end.sample_rate / front_end.hop
        self._noise_power, self._noise_coherence, self.noise_band_mean = _compute_noise_statistics(front_end)

    def render_power(self, layer: Layer, frame_count: int, rng: Generator) -> Features:
        """Return the layer as (frame_count, bands) mel power."""
        length = len(layer.envelope)
        if layer.recording is None:
            dry = self._draw_excerpt(self._noise_power, length, rng)
        else:
            dry = self.warp_power(layer.recording.power, layer.source_start, length, layer.speed, layer.speed)
        power = np.zeros((frame_count, len(self.band_hz)), np.float32)
        power[layer.scene_start : layer.scene_start + length] = dry * layer.envelope[:, None]
        if layer.reverb_ratio:
            decay_pole = 10 ** (-6 / (layer.decay_s * self.frame_rate))
            rise_pole = decay_pole * np.exp(-1 / max(layer.rise_s * self.frame_rate, 1e-3))
            numerator = np.array([0, layer.reverb_ratio * (1 - decay_pole) * (1 - rise_pole)], np.float32)
            denominator = np.poly([decay_pole, rise_pole]).astype(np.float32)
            reverb = signal.lfilter(numerator, denominator, power, axis=0).clip(0)
            power += reverb * self._draw_excerpt(self._noise_power, frame_count, rng)
        return power * layer.gains

    def add_powers(self, first: Features, second: Features, rng: Generator) -> Features:
        """Add with a random interference term. Without it, a network learns that mixtures are smoother."""
        coherence = self._draw_excerpt(self._noise_coherence, len(first), rng)
        return np.asarray(np.maximum(first + second + 2 * np.sqrt(first * second) * coherence, 1e-3 * first))

    def warp_power(self, power: Features, start: int, length: int, tempo: float, pitch: float) -> Features:
        """Return `length` frames of looped `power` from `start`, scaled by `tempo` and `pitch`."""
        power = power.take(start + (np.arange(length) * tempo).astype(np.intp), axis=0, mode="wrap")
        if pitch == 1:
            return power
        # Use the nearest band, because interpolation would make noise unrealistically smooth.
        source_bands = np.interp(self.band_hz / pitch, self.band_hz, np.arange(len(self.band_hz)))
        return np.asarray(power.take(source_bands.round().astype(np.intp), axis=1))

    def draw_ripple_db(self, deviation_db: float, rng: Generator) -> Features:
        """Return a smooth random frequency response in dB, (bands,)."""
        positions = np.linspace(0, 7, len(self.band_hz))
        return np.interp(positions, np.arange(8), rng.normal(0, deviation_db, 8)).astype(np.float32)

    def _draw_excerpt(self, values: Features, frame_count: int, rng: Generator) -> Features:
        return self.warp_power(values, int(rng.integers(len(values))), frame_count, 1, 1)


def convert_db_to_gain(gain_db: NDArray[np.floating]) -> Features:
    return np.asarray(10 ** (gain_db / 10), np.float32)


@cache
def _compute_noise_statistics(front_end: FrontEnd) -> tuple[Features, Features, Features]:
    """Return white noise's unit-mean mel power, the coherence of two noises, and the mean power per band."""
    sample_rate = front_end.sample_rate
    noises = np.random.default_rng(0).standard_normal((2, NOISE_DURATION_S * sample_rate), np.float32)
    first, second, total = (
        compute_mel_power(Audio(noise, sample_rate), front_end) + 1e-20 for noise in (*noises, noises.sum(0))
    )
    coherence = (total - first - second) / (2 * np.sqrt(first) * np.sqrt(second))
    return first / first.mean(0), coherence, first.mean(0)
