"""Rendering batches of scenes as waveforms, with torch, on any device."""

from collections.abc import Iterable, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from scipy.fft import next_fast_len
from torch import Tensor

from sensord.audio.decode import Samples
from sensord.util.parallel import map_in_parallel
from trainer.scenes.layer import Layer, LayerRenderer
from trainer.scenes.mixer import Scene
from trainer.scenes.recordings import Recording

NOISE_SAMPLE_COUNT = 2**20
# Layers are rendered in groups of about this many samples, which bounds memory and fits a CPU's cache.
CUDA_GROUP_SAMPLE_COUNT, CPU_GROUP_SAMPLE_COUNT = 2**26, 2**19


class LayerBatch(NamedTuple):
    """One row for each layer of some scenes of equal length. Positions are in samples."""

    scene_index: Tensor
    recording_index: Tensor
    position: Tensor  # In the recording, at the start of the scene.
    speed: Tensor
    envelope: Tensor  # (layers, frames), as amplitudes.
    gains: Tensor  # (layers, bands), as amplitudes.
    reverb: Tensor  # (layers, 3): reverb_ratio, decay_s and rise_s.


class WaveformRenderer:
    """The time-domain equivalent of `LayerRenderer.render_power`, for layers made of `recordings`."""

    def __init__(self, recordings: Iterable[Recording], renderer: LayerRenderer, max_decay_s: float) -> None:
        self._recordings = list(dict.fromkeys(recordings))
        self._indices = {recording: index for index, recording in enumerate([None, *self._recordings])}
        self._renderer, self._front_end = renderer, renderer.front_end
        self._reverb_size = round(max_decay_s * renderer.front_end.sample_rate)
        self._load_audio = cache(self._read_audio)
        self._locate_bins = cache(self._compute_band_positions)

    def pack_layers(self, scenes: Sequence[Scene], rng: Generator) -> LayerBatch:
        def pack_layer(scene_index: int, layer: Layer) -> tuple[object, ...]:
            envelope = np.zeros(len(scenes[0].power), np.float32)
            envelope[layer.scene_start : layer.scene_start + len(layer.envelope)] = layer.envelope
            position = (layer.source_start - layer.scene_start * layer.speed) * self._front_end.hop
            gains = layer.gains
            if layer.recording is None:
                position, gains = (
                    rng.uniform(0, NOISE_SAMPLE_COUNT) // 1,
                    gains / self._renderer.noise_band_mean,
                )
            reverb = np.array([layer.reverb_ratio, layer.decay_s, layer.rise_s], np.float32)
            source = self._indices[layer.recording], float(position), float(layer.speed)
            return scene_index, *source, np.sqrt(envelope), np.sqrt(gains, dtype=np.float32), reverb

        rows = [pack_layer(index, layer) for index, scene in enumerate(scenes) for layer in scene.layers]
        return LayerBatch(*(torch.from_numpy(np.array(column)) for column in zip(*rows, strict=True)))

    def render_spectra(self, layers: LayerBatch, scene_count: int, generator: torch.Generator) -> Tensor:
        """Return each scene's Fourier transform, (scenes, bins), padded to hold the reverberation."""
        device, sample_count = layers.speed.device, layers.envelope.shape[1] * self._front_end.hop
        fft_size = 2 * next_fast_len((sample_count + self._reverb_size + 1) // 2, real=True)
        spectra = torch.zeros(scene_count, fft_size // 2 + 1, 2, device=device)
        is_cuda = device.type == "cuda"
        group_size = max(1, (CUDA_GROUP_SAMPLE_COUNT if is_cuda else CPU_GROUP_SAMPLE_COUNT) // fft_size)
        for columns in zip(*(torch.split(column, group_size) for column in layers), strict=True):
            group = LayerBatch(*columns)
            spectrum = _transform_rows(self._read_layers(group, sample_count), fft_size)
            if is_cuda or group.reverb[:, 0].any():  # On CUDA, the test would synchronize.
                spectrum *= 1 + _transform_rows(
                    self._draw_reverb_responses(group.reverb, generator), fft_size
                )
            filtered = torch.view_as_real(self.apply_gains(spectrum, group.gains))
            spectra.index_add_(0, group.scene_index, filtered)
        return torch.view_as_complex(spectra)

    def apply_gains(self, spectra: Tensor, gains: Tensor) -> Tensor:
        """Filter (n, bins) by amplitude `gains`, (n, bands), interpolated between the bands' centers."""
        lower, upper, weight = self._locate_bins(spectra.shape[1], spectra.device)
        return spectra * torch.lerp(gains[:, lower], gains[:, upper], weight)

    def to_samples(self, spectra: Tensor, frame_count: int) -> Tensor:
        """(n, bins) -> (n, frame_count * hop), without DC offset and with a peak of 0.5."""
        samples: Tensor = torch.fft.irfft(spectra)[:, : frame_count * self._front_end.hop]
        samples = samples - samples.mean(1, keepdim=True)
        return samples / (2 * samples.abs().amax(1, keepdim=True)).clamp(min=1e-12)

    def _read_layers(self, layers: LayerBatch, sample_count: int) -> Tensor:
        """Return (layers, samples): the looped recordings at their speeds, times their envelopes."""
        audio, offsets, lengths = self._load_audio(layers.speed.device)
        time = torch.arange(sample_count, dtype=torch.float64, device=audio.device)
        positions = torch.addcmul(layers.position[:, None], layers.speed[:, None], time)
        whole = positions.floor()
        fraction = (positions - whole).float()
        indices = whole.long() % lengths[layers.recording_index, None] + offsets[layers.recording_index, None]
        a, b, c, d = (audio[shift:][indices].float() for shift in range(4))
        # Catmull-Rom interpolation. Linear interpolation would alias a high bird call at about -30 dB.
        cubic = (3 * (b - c) + d - a) * fraction + (2 * a - 5 * b + 4 * c - d)
        samples = b + 0.5 * fraction * (cubic * fraction + c - a)
        envelope = torch.nn.functional.interpolate(layers.envelope[None], sample_count, mode="linear")[0]
        return torch.mul(samples, envelope)

    def _draw_reverb_responses(self, reverb: Tensor, generator: torch.Generator) -> Tensor:
        """Return (layers, samples) of decaying noise, each with an energy of its reverb_ratio."""
        ratio, decay_s, rise_s = reverb.T[:, :, None]
        time_s = torch.arange(self._reverb_size, device=reverb.device) / self._front_end.sample_rate
        energy = torch.exp(time_s * (-6 * np.log(10) / decay_s)) * -torch.expm1(-time_s / (rise_s + 1e-4))
        responses = torch.randn(energy.shape, generator=generator, device=reverb.device) * energy.sqrt()
        return responses * torch.sqrt(ratio / responses.square().sum(1, keepdim=True))

    def _read_audio(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return white noise and all recordings end to end in float16, with their offsets and lengths."""

        def pad_loop(samples: Samples) -> Tensor:
            """Wrap around by the samples that interpolation reads on each side."""
            return torch.from_numpy(np.pad(samples, (1, 2), "wrap")).to(device).half()

        noise = np.random.default_rng(0).standard_normal(NOISE_SAMPLE_COUNT, np.float32)
        loops = map_in_parallel(lambda each: pad_loop(each.load_samples()), self._recordings, "Loading audio")
        loops = [pad_loop(noise), *loops]
        sizes = torch.tensor([len(loop) for loop in loops], device=device)
        return torch.cat(loops), sizes.cumsum(0) - sizes, sizes - 3

    def _compute_band_positions(self, bin_count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """Return the bands below and above each bin, and the weight of the one above."""
        band_hz, bin_hz = self._renderer.band_hz, np.linspace(0, self._front_end.sample_rate / 2, bin_count)
        positions = torch.tensor(np.interp(bin_hz, band_hz, np.arange(len(band_hz))), device=device)
        return positions.floor().long(), positions.ceil().long(), positions.frac().float()


def render_scene(scene: Scene, renderer: LayerRenderer, rng: Generator) -> Samples:
    """Return one scene as audio with a peak of 0.5. Only its own recordings are loaded."""
    recordings = [layer.recording for layer in scene.layers if layer.recording]
    waveforms = WaveformRenderer(recordings, renderer, max(layer.decay_s for layer in scene.layers))
    generator = torch.Generator().manual_seed(int(rng.integers(2**63)))
    spectra = waveforms.render_spectra(waveforms.pack_layers([scene], rng), 1, generator)
    return waveforms.to_samples(spectra, len(scene.power))[0].numpy()


def _transform_rows(samples: Tensor, fft_size: int) -> Tensor:
    """The real FFT of each row. Rows are padded to a multiple of 32 on CUDA, which plans for each count."""
    padding = -len(samples) % 32 if samples.is_cuda else 0
    padded = torch.nn.functional.pad(samples, (0, fft_size - samples.shape[1], 0, padding))
    spectra: Tensor = torch.fft.rfft(padded)
    return spectra[: len(samples)]
