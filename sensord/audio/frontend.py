"""The front end: audio to log-mel windows, for both training and serving."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from sensord.audio.decode import Audio
from sensord.audio.silence import split_on_silence
from sensord.audio.spectrum import MelConfig, Spectrogram, compute_band_edges_hz, compute_spectrogram
from sensord.util.serialization import StoredModel

Features = NDArray[np.float32]

ABSOLUTE_FLOOR = 1e-10
MAX_IGNORED_REMAINDER = 0.01  # Fraction of a window. 10 s gives 641 frames, plus encoder padding.


class FrontEnd(StoredModel):
    """Front-end parameters, as manifests and recipes store them. The defaults are Liu et al.'s."""

    sample_rate: PositiveInt = Field(default=MelConfig.sample_rate, alias="sample_rate")
    window: PositiveInt = Field(default=MelConfig.window, alias="window")
    hop: PositiveInt = Field(default=MelConfig.hop, alias="hop")
    bands: PositiveInt = Field(default=MelConfig.bands, alias="bands")
    low_hz: NonNegativeFloat = Field(default=MelConfig.low_hz, alias="low_hz")
    high_hz: PositiveFloat = Field(default=MelConfig.high_hz, alias="high_hz")
    frames: PositiveInt = Field(default=640, alias="frames")  # Per input window of the network.
    # Consecutive windows share this fraction, so that an event on their boundary lies entirely in one.
    overlap: float = Field(default=0.2, ge=0, le=0.9, alias="overlap")
    # "relative" divides each window by its mean power, for gain invariance, with a floor `floor_db` below it.
    scale: Literal["absolute", "relative"] = Field(default="absolute", alias="scale")
    floor_db: PositiveFloat = Field(default=70, alias="floor_db")
    pad: Literal["repeat", "minimum"] = Field(default="repeat", alias="pad")  # For audio under one window.
    remove_silence: bool = Field(default=False, alias="remove_silence")

    @model_validator(mode="after")
    def _validate_frequency_range(self) -> Self:
        if not self.low_hz < self.high_hz <= self.sample_rate / 2:
            raise ValueError("low_hz must be below high_hz, and high_hz at most half of sample_rate")
        return self

    @property
    def has_empty_bands(self) -> bool:
        """Whether the narrowest bands can fall between two FFT bins."""
        low_hz, _, high_hz = compute_band_edges_hz(self.mel_config)[:3]
        return bool(high_hz - low_hz <= self.sample_rate / self.window)

    @property
    def frame_s(self) -> float:
        return self.hop / self.sample_rate

    @cached_property
    def mel_config(self) -> MelConfig:
        return MelConfig(self.sample_rate, self.window, self.hop, self.bands, self.low_hz, self.high_hz)


@dataclass(frozen=True, slots=True)
class Windows:
    features: Features  # (windows, frames, bands), in dB.
    starts: tuple[int, ...] | None  # Each window's first frame. None if silence removal lost the positions.
    frame_count: int  # Of the spectrogram, without padding.

    @property
    def nbytes(self) -> int:
        return self.features.nbytes


def compute_mel_power(audio: Audio, front_end: FrontEnd) -> Features:
    """Return the mel power spectrogram: (frames, bands)."""
    return compute_spectrogram(audio, front_end.mel_config).mel_power


def convert_power_to_db(power: Features, front_end: FrontEnd) -> Features:
    """Convert mel power, (..., frames, bands), to dB on the scale of `front_end`."""
    if front_end.scale == "absolute":
        scaled = np.maximum(power, ABSOLUTE_FLOOR)
    else:
        scaled = power * (1 / (power.mean(axis=(-2, -1), keepdims=True) + 1e-30))
        scaled += 10 ** (-front_end.floor_db / 10)
    np.log(scaled, out=scaled)  # np.log uses SIMD; np.log10 does not.
    scaled *= 10 / math.log(10)
    return scaled


def compute_log_mel_windows(audio: Audio, front_end: FrontEnd, frame_step: int | None = None) -> Features:
    """Return the network's input in dB: (windows, frames, bands).

    With `frame_step`, audio shorter than a window is padded only to a multiple of that many frames.
    """
    return extract_windows(audio, front_end, frame_step, partial(compute_spectrogram, audio)).features


def extract_windows(
    audio: Audio, front_end: FrontEnd, frame_step: int | None, transform: Callable[[MelConfig], Spectrogram]
) -> Windows:
    """Return the log-mel windows with their positions. `transform` returns the spectrogram of `audio`."""
    if front_end.remove_silence:
        powers = [compute_mel_power(section, front_end) for section in split_on_silence(audio)]
    else:
        powers = [transform(front_end.mel_config).mel_power]
    size = front_end.frames
    if frame_step:
        size = min(size, math.ceil(max(max(map(len, powers)) - 1, 1) / frame_step) * frame_step)
    windows = [
        (start, _pad_window(power[start : start + size], size, front_end))
        for power in powers
        for start in _find_window_starts(len(power), size, front_end.overlap)
    ]
    if len(windows) > 1:
        # Drop windows of digital silence. Their first two frames can overlap the preceding signal.
        windows = [(start, power) for start, power in windows if power.any(axis=1).sum() > 2] or windows
    starts, stacked = zip(*windows, strict=True)
    features = convert_power_to_db(np.stack(stacked) if len(stacked) > 1 else stacked[0][None], front_end)
    return Windows(features, None if front_end.remove_silence else starts, len(powers[0]))


def _find_window_starts(frame_count: int, size: int, overlap: float) -> list[int]:
    """Return evenly spaced starts from frame 0, then one aligned with the end for any remainder."""
    last_start, step = max(frame_count - size, 0), size - int(overlap * size)
    has_remainder = last_start % step > max(MAX_IGNORED_REMAINDER * size, 1)
    return [*range(0, last_start + 1, step), *[last_start] * has_remainder]


def _pad_window(power: Features, size: int, front_end: FrontEnd) -> Features:
    if len(power) == size:
        return power
    if front_end.pad == "repeat":
        return power.take(np.arange(size), axis=0, mode="wrap")
    return np.pad(power, ((0, size - len(power)), (0, 0)), constant_values=power.min())
