"""Mapping the frames of audio without its dropouts back to the time steps of the segment."""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sensord.audio.decode import Audio
from sensord.domain.measurement import LEVEL_STEP_S


@dataclass(frozen=True, slots=True)
class Timeline:
    duration_s: float
    dropouts_s: tuple[tuple[float, float], ...] = ()

    @classmethod
    def from_audio(cls, audio: Audio) -> Self:
        return cls(audio.duration_s, audio.dropouts_s)

    @property
    def live_duration_s(self) -> float:
        return self.duration_s - sum(end - start for start, end in self.dropouts_s)

    @property
    def step_count(self) -> int:
        return math.ceil(self.duration_s / LEVEL_STEP_S)

    def find_steps(self, interval_count: int, interval_s: float) -> NDArray[np.intp]:
        """Return the ascending step indices of consecutive intervals of the audio without its dropouts."""
        times_s = np.arange(0.5, interval_count) * interval_s
        if self.dropouts_s:
            starts_s, ends_s = np.transpose(self.dropouts_s)
            removed_s = np.r_[0, np.cumsum(ends_s - starts_s)]
            times_s += removed_s[np.searchsorted(starts_s - removed_s[:-1], times_s, "right")]
        return np.minimum((times_s / LEVEL_STEP_S).astype(np.intp), self.step_count - 1)

    @lru_cache(maxsize=16)  # noqa: B019 (Most sensors repeat one duration, with no dropouts.)
    def group_intervals(
        self, interval_count: int, interval_s: float
    ) -> tuple[list[int], NDArray[np.intp], NDArray[np.intp]]:
        """Return the steps that have intervals, and each one's first interval and interval count."""
        steps = self.find_steps(interval_count, interval_s)
        unique_steps, starts, sizes = np.unique(steps, return_index=True, return_counts=True)
        return unique_steps.tolist(), starts, sizes
