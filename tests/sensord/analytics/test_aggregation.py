import math
from collections import defaultdict

import pytest

from sensord.analytics.aggregation import LevelArrays
from sensord.analytics.series import aggregate_entries
from sensord.analytics.summary import summarize_hours
from sensord.analytics.sums import IntervalSums, add_sums, compute_hour_contributions
from sensord.domain.timezones import HOUR_MS
from tests.support.entries import THRESHOLDS, make_entry

MODEL_THRESHOLDS = {"street@1": THRESHOLDS}


def test_summary_and_both_series_give_same_energy_means():
    entries = [
        make_entry(0, level=-60.0, calibration_db=120, jackhammer=1),
        make_entry(10_000, level=-40.0, calibration_db=110, duration=30.0),
        make_entry(40_000, level=-50.0, calibration_db=120),
        make_entry(50_000, level=-20.0),
    ]
    totals = defaultdict(dict)
    for entry in entries:
        extent = entry.recorded_at, entry.recorded_at + entry.duration_ms
        for hour in compute_hour_contributions(entry, [extent]):
            add_sums(
                totals[hour.start_ms, entry.calibration_db], hour.sums | hour.distributions | {"offset": 0}
            )
    intervals, times = [IntervalSums(*key, sums) for key, sums in totals.items()], range(0, HOUR_MS, HOUR_MS)
    results = [
        *summarize_hours("41", intervals, MODEL_THRESHOLDS),
        *LevelArrays.from_intervals(intervals, MODEL_THRESHOLDS).compute_series(times),
        *aggregate_entries(entries, times, MODEL_THRESHOLDS),
    ]
    laeq = 10 * math.log10((10e6 + 30e7 + 10e7) / 50)
    laeq_dbfs = 10 * math.log10((10e-6 + 30e-4 + 10e-5 + 10e-2) / 60)
    levels = [(result.laeq, result.laeq_dbfs, result.lamax, result.covered_s) for result in results]
    assert levels == [pytest.approx((laeq, laeq_dbfs, 75, 60), abs=0.005)] * 3


def test_aggregation_accepts_empty_input():
    arrays = LevelArrays.from_intervals([], {})
    assert arrays.sources() == arrays.list_hour_levels() == list(summarize_hours("41", [], {})) == []
    [point] = aggregate_entries([], range(0, 1000, 1000), {})
    assert (point.covered_s, point.laeq_dbfs, point.tags, point.probabilities) == (0, None, {}, {})
