"""Line chart geometry, which the report template renders as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
from numpy.typing import ArrayLike

WIDTH, HEIGHT = 300, 170


@dataclass(frozen=True)
class Series:
    label: str
    x: ArrayLike
    y: ArrayLike


@dataclass(frozen=True)
class Chart:
    """Positions are in pixels from the top left of the plot."""

    title: str
    x_title: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[tuple[str, str]]  # (label, polyline points)

    @property
    def labels(self) -> list[str]:
        return list(dict.fromkeys(label for label, _ in self.lines))


def build_line_chart(title: str, x_title: str, series: Sequence[Series], unit_square: bool = False) -> Chart:
    """Lay out `series` on shared axes. Series with the same label share a color."""
    points = [np.array([line.x, line.y], float)[:, np.isfinite(line.y)] for line in series]
    xs, ys = ([0, 1], [0, 1]) if unit_square else np.hstack(points)
    x_ticks, y_ticks = _compute_ticks(xs, min_step=0 if unit_square else 1), _compute_ticks(ys)
    scale_x = partial(np.interp, xp=[x_ticks[0], x_ticks[-1]], fp=[0, WIDTH])
    scale_y = partial(np.interp, xp=[y_ticks[0], y_ticks[-1]], fp=[HEIGHT, 0])
    lines = []
    for line, xy in zip(series, points, strict=True):
        # Rounding to pixels and removing duplicates bounds the page size for any clip count.
        scaled = np.column_stack([scale_x(xy[0]), scale_y(xy[1])])
        pixels = [pixel for pixel, _ in groupby(f"{x:.0f},{y:.0f}" for x, y in scaled)]
        # The last point is repeated so that a single-point line renders as a dot.
        lines.append((line.label, " ".join([*pixels, *pixels[-1:]])))
    x_labels = [(round(float(scale_x(tick)), 1), f"{tick:g}") for tick in x_ticks]
    y_labels = [(round(float(scale_y(tick)), 1), f"{tick:g}") for tick in y_ticks]
    return Chart(title, x_title, x_labels, y_labels, lines)


def _compute_ticks(values: ArrayLike, min_step: float = 0) -> list[float]:
    """Return round numbers that span `values` in about five steps."""
    low, high = (float(np.min(values)), float(np.max(values))) if np.size(values) else (0, 1)
    raw_step = max((high - low) / 5, min_step) or 0.1
    power = 10.0 ** math.floor(math.log10(raw_step))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= raw_step)
    first = math.floor(low / step)
    return [index * step for index in range(first, max(math.ceil(high / step), first + 1) + 1)]
