"""Batched mel spectrograms in torch, for audio that is rendered on the training device."""

from functools import cache

import torch
from torch import Tensor

from sensord.audio.frontend import ABSOLUTE_FLOOR, FrontEnd
from sensord.audio.spectrum import build_mel_matrix
from sensord.audio.weighting import build_hann_window


def compute_power_spectrogram(samples: Tensor, window: Tensor, hop: int, fft_size: int) -> Tensor:
    """(n, samples) -> (n, frames, bins), for frames centered on each multiple of `hop`."""
    spectra = torch.stft(samples, fft_size, hop, len(window), window, return_complex=True)
    return (spectra.real.square() + spectra.imag.square()).transpose(1, 2)


def compute_log_mel(samples: Tensor, front_end: FrontEnd) -> Tensor:
    """(n, frames * hop) -> (n, frames, bands) in dB, equal to the daemon's front end for one window."""
    window, filters = _load_window_and_filters(front_end, samples.device)
    power = compute_power_spectrogram(samples, window, front_end.hop, len(window))[:, :-1] @ filters
    if front_end.scale == "absolute":
        return 10 * power.clamp(min=ABSOLUTE_FLOOR).log10()
    relative_power = power / (power.mean((1, 2), keepdim=True) + 1e-30)
    return 10 * torch.log10(relative_power + 10 ** (-front_end.floor_db / 10))


@cache
def _load_window_and_filters(front_end: FrontEnd, device: torch.device) -> tuple[Tensor, Tensor]:
    filters = torch.tensor(build_mel_matrix(front_end.mel_config, front_end.window), device=device)
    return torch.tensor(build_hann_window(front_end.window), device=device), filters
