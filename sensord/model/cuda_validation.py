"""Compares a GPU's results with the CPU's at load time, so that a faulty kernel or driver is never used."""

import numpy as np
from numpy.typing import ArrayLike

from sensord.audio.decode import Audio
from sensord.audio.frontend import compute_log_mel_windows
from sensord.audio.levels import select_levels_mel_config
from sensord.audio.spectrum import MelConfig, compute_spectrogram
from sensord.domain.context import Context
from sensord.model.archive import ModelFile
from sensord.model.backend import Backend
from sensord.model.manifest import Member
from sensord.model.runtime import CpuGraph, CudaUnavailableError, Tensor

SAMPLE_RATE_HZ, DURATION_S = 48_000, 2
ROW_COUNTS = (1, 2, 9)  # One for each of the backend's batch sizes, which have separate kernels.
MEL_RTOL, MEL_ATOL, LEVEL_RTOL = 0.02, 1e-8, 0.002  # Of powers. 0.002 is 0.01 dB.
# A margin for float16 rounding, which grows with the sigmoid's slope.
PROBABILITY_ATOL, LOGIT_ATOL = 0.003, 0.25


def compare_with_cpu(backend: Backend, model: ModelFile) -> None:
    """Raise `CudaUnavailableError` if a front end or a network of `backend` differs from the CPU's."""
    signals, members = _make_test_signals(), model.manifest.members
    mel_configs = [member.front_end.mel_config for member in members]
    for mel in {*mel_configs, select_levels_mel_config(mel_configs)}:
        _compare_front_end(backend, signals[0], mel)
    for index, member in enumerate(members):
        # The reference is the GPU's own graph, because the int8 graph's error would hide a fault.
        reference = CpuGraph(model.files[member.gpu_graph])
        features = np.stack([compute_log_mel_windows(audio, member.front_end)[0] for audio in signals])
        _compare_member(backend, index, member, reference, features)
        if member.frame_step:
            _compare_member(backend, index, member, reference, features[:, : member.frame_step])


def _compare_front_end(backend: Backend, audio: Audio, mel: MelConfig) -> None:
    actual, expected = backend.compute_spectrogram(audio, mel), compute_spectrogram(audio, mel)
    _check_close("mel power", actual.mel_power, expected.mel_power, MEL_ATOL + MEL_RTOL * expected.mel_power)
    power = expected.a_weighted_power
    _check_close("A-weighted power", actual.a_weighted_power, power, LEVEL_RTOL * power)


def _compare_member(
    backend: Backend, index: int, member: Member, reference: CpuGraph, features: Tensor
) -> None:
    context = np.array([member.context.encode_context(Context())] * len(features), np.float32)
    expected_outputs = reference.compute_outputs({"features": features, "context": context})
    for row_count in ROW_COUNTS:
        rows = np.arange(row_count) % len(features)
        outputs = backend.run_member(index, {"features": features[rows], "context": context[rows]})
        for actual, expected in zip(outputs, (output[rows] for output in expected_outputs), strict=True):
            tolerance = PROBABILITY_ATOL + LOGIT_ATOL * abs(expected * (1 - expected))
            _check_close(f"probabilities of member {index}", actual, expected, tolerance)


def _check_close(name: str, actual: Tensor, expected: Tensor, tolerance: ArrayLike) -> None:
    if actual.shape != expected.shape or not np.less_equal(abs(actual - expected), tolerance).all():
        raise CudaUnavailableError(f"the GPU and the CPU compute different {name}")


def _make_test_signals() -> list[Audio]:
    """Return a frequency-modulated tone in faint noise, and bursts of noise."""
    time_s = np.arange(DURATION_S * SAMPLE_RATE_HZ) / SAMPLE_RATE_HZ
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, len(time_s))
    tone = 0.1 * np.sin(2 * np.pi * (900 * time_s + 50 * np.sin(6 * time_s))) + 0.003 * noise
    bursts = noise * np.where(time_s % 0.25 < 0.05, 1, 0.01)
    return [Audio(samples.astype(np.float32), SAMPLE_RATE_HZ) for samples in (tone, bursts)]
