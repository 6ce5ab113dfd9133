"""The geometry of a level-over-time chart, in SVG user units. `chart.html` draws it."""

import math
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import tzinfo
from typing import NamedTuple

from sensord.analytics.limits import LimitSpan, Span
from sensord.domain.timezones import DAY_MS, HOUR_MS, get_hour_start_ms, to_local_time

LEFT, RIGHT, TOP, BOTTOM = 76, 690, 8, 178
LANE_HEIGHT = 15
MIN_MARK_WIDTH = 0.6  # Keeps a short interval visible in a long range.
LANE_CELL_COUNT = 288
LANE_SHARE_BOUNDS = (0.1, 0.5)  # A lane's cell has one of three shades, by the share of time with an event.
MAX_TICK_COUNT = 12


class ChartPoint(NamedTuple):
    start: int
    end: int
    laeq: float
    lamax: float | None


class Tick(NamedTuple):
    position: float
    label: str
    detail: str = ""


@dataclass(frozen=True)
class Chart:
    """The paths are SVG path data. `lanes` has one line at y = 0 for each source and shade."""

    x_ticks: Sequence[Tick]
    y_ticks: Sequence[Tick]
    laeq_path: str
    lamax_path: str
    limit_path: str
    exceedance_path: str
    gap_path: str
    lanes: Mapping[str, Sequence[str]]


def compute_level_range(points: Sequence[ChartPoint], limits: Iterable[LimitSpan]) -> tuple[int, int]:
    """Return multiples of 10 dB that enclose the levels and the limits."""
    levels = [level for point in points for level in (point.laeq, point.lamax) if level is not None]
    levels += [span.limit for span in limits]
    return 10 * math.floor((min(levels) - 1) / 10), 10 * math.ceil((max(levels) + 1) / 10)


def build_chart(
    bounds: Span,
    level_range: tuple[int, int],
    zone: tzinfo,
    points: Sequence[ChartPoint],
    *,
    limits: Iterable[LimitSpan],
    exceedances: Iterable[Span],
    gaps: Iterable[Span],
    lanes: Mapping[str, Iterable[Span]],
) -> Chart:
    """Lay out whatever overlaps `bounds`. `points` is sorted, and omits the steps without audio."""
    (start, end), (low_db, high_db) = bounds, level_range

    def compute_x(time_ms: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * (min(max(time_ms, start), end) - start) / (end - start), 2)

    def compute_y(level_db: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (level_db - low_db) / (high_db - low_db), 1)

    def iter_extents(spans: Iterable[Span]) -> Iterator[tuple[float, float]]:
        """Yield the visible extents, merging those that touch, which bounds the size of the path."""
        extents = sorted((compute_x(a), compute_x(b)) for a, b in spans if a < end and start < b)
        merged: list[list[float]] = []
        for left, right in extents:
            if not merged or left > merged[-1][1]:
                merged.append([left, round(left + MIN_MARK_WIDTH, 2)])
            merged[-1][1] = max(merged[-1][1], right)
        return ((left, right) for left, right in merged)

    def draw_line(spans: Iterable[Span], y: float) -> str:
        return "".join(f"M{left} {y}H{right}" for left, right in iter_extents(spans))

    def draw_bands(spans: Iterable[Span]) -> str:
        return "".join(f"M{left} {TOP}H{right}V{BOTTOM}H{left}Z" for left, right in iter_extents(spans))

    laeq_parts, lamax_parts, previous_end = [], [], None
    for point in (point for point in points if point.start < end and start < point.end):
        move = "V" if point.start == previous_end else f"M{compute_x(point.start)} "
        laeq_parts.append(f"{move}{compute_y(point.laeq)}H{compute_x(point.end)}")
        if point.lamax is not None:
            lamax_parts.append(f"M{compute_x((point.start + point.end) / 2)} {compute_y(point.lamax)}h0")
        previous_end = point.end
    return Chart(
        x_ticks=[
            Tick(compute_x(time_ms), *labels) for time_ms, *labels in _list_time_ticks(start, end, zone)
        ],
        y_ticks=[Tick(compute_y(level), str(level)) for level in range(low_db, high_db + 1, 10)],
        laeq_path="".join(laeq_parts),
        lamax_path="".join(lamax_parts),
        limit_path="".join(draw_line([(span.start, span.end)], compute_y(span.limit)) for span in limits),
        exceedance_path=draw_bands(exceedances),
        gap_path=draw_bands(gaps),
        lanes={
            tag: [draw_line(cells, 0) for cells in shades]
            for tag, spans in lanes.items()
            if any(shades := _shade_cells(spans, start, end))
        },
    )


def _shade_cells(spans: Iterable[Span], start: int, end: int) -> list[list[Span]]:
    """Divide [start, end) into cells, and return those that overlap `spans`, grouped by shade."""
    cell_ms, totals_ms = math.ceil((end - start) / LANE_CELL_COUNT), Counter[int]()
    for first, last in ((max(first, start), min(last, end)) for first, last in spans):
        for cell in range(first - (first - start) % cell_ms, last, cell_ms):
            totals_ms[cell] += min(last, cell + cell_ms) - max(first, cell)
    shades: list[list[Span]] = [[] for _ in range(len(LANE_SHARE_BOUNDS) + 1)]
    for cell, total_ms in (+totals_ms).items():
        shades[bisect_right(LANE_SHARE_BOUNDS, total_ms / cell_ms)].append((cell, cell + cell_ms))
    return shades


def _list_time_ticks(start: int, end: int, zone: tzinfo) -> list[tuple[int, str, str]]:
    """Return each tick's time and its two lines of text."""
    times = range(get_hour_start_ms(start + HOUR_MS - 1, zone), end + 1, HOUR_MS)
    hours = [(time_ms, to_local_time(time_ms, zone)) for time_ms in times]
    for interval_h in (1, 2, 3, 6):
        if end - start <= MAX_TICK_COUNT * interval_h * HOUR_MS:
            ticks = [(time_ms, local) for time_ms, local in hours if local.hour % interval_h == 0]
            return [
                (
                    time_ms,
                    f"{local:%H:%M}",
                    f"{local:%a} {local.day} {local:%b}" * (not index or not local.hour),
                )
                for index, (time_ms, local) in enumerate(ticks)
            ]
    days = [(time_ms, local) for time_ms, local in hours if local.hour == 0]
    if end - start > MAX_TICK_COUNT * 7 * DAY_MS:
        return [(time_ms, f"{local:%b}", f"{local:%Y}") for time_ms, local in days if local.day == 1]
    days = [(t, local) for t, local in days if len(days) <= MAX_TICK_COUNT or local.weekday() == 0]
    return [(time_ms, f"{local:%a} 00:00", f"{local.day} {local:%b}") for time_ms, local in days]
