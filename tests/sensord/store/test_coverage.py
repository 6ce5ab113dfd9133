"""Each second counts once, and a stored hour keeps its local time."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import date

import pytest

from sensord.analytics.intervals import merge_intervals, sum_lengths
from sensord.domain.timezones import DAY_MS, HOUR_MS
from sensord.store.writer import Writer
from tests.support.entries import cut_recording, make_entry, make_measured_entry, parse_time_ms

NOON_MS = parse_time_ms("2026-06-01T12:00")
ZONES = ("-04:00", "-05:00", "+05:45", "America/New_York", "Australia/Lord_Howe")


@pytest.mark.parametrize("seed", range(8))
def test_no_overlap_repeat_order_or_clock_change_overfills_an_hour_or_changes_its_offset(
    settings, writer, reader, seed
):
    rng, time_ms, zone, entries = random.Random(seed), parse_time_ms("2026-11-01T04:30"), ZONES[0], []
    for _ in range(250):
        if rng.random() < 0.05:  # The clock steps, or its offset changes.
            time_ms, zone = time_ms + rng.randint(-HOUR_MS, HOUR_MS // 2), rng.choice(ZONES)
        duration_ms, flags = rng.choice([500, 10_000, 120_000, 120_000]), ("silent",) * (rng.random() < 0.1)
        entries.append(make_entry(time_ms, duration=duration_ms / 1000, timezone=zone, flags=flags))
        time_ms += rng.choice([duration_ms, duration_ms, duration_ms + 7, rng.randrange(duration_ms)])
    resent = [replace(entry, identity=f"resent-{i}") for i, entry in enumerate(rng.sample(entries, 30))]
    deliveries = entries + resent + rng.sample(entries, 30)
    if seed % 2:
        rng.shuffle(deliveries)
    offsets_s, new_count = {}, 0
    with Writer(settings) as second_writer:
        for index in range(0, len(deliveries), 31):
            new_count += sum(
                rng.choice([writer, second_writer]).write_outcomes(deliveries[index : index + 31])
            )
            for hour in reader.hourly("41"):
                assert round(hour.covered_s + hour.silent_s, 3) <= 3600
                assert offsets_s.setdefault(hour.start, hour.utc_offset_s) == hour.utc_offset_s
    union = merge_intervals((entry.recorded_at, entry.recorded_at + entry.duration_ms) for entry in entries)
    total = reader.summarize_range("41")
    assert round(1000 * (total.covered_s + total.silent_s)) == sum_lengths(union)
    assert new_count == len(list(reader.entries("41"))) == len(entries + resent)


def test_segment_resent_under_another_id_does_not_raise_level(writer, reader):
    entries = [make_entry(NOON_MS + 10_000 * i, level=-20.0 if i == 3 else -60.0) for i in range(12)]
    writer.write_outcomes(entries)
    [before], [point_before] = reader.hourly("41"), reader.series("41", NOON_MS, NOON_MS + 120_000, 120)
    assert writer.write_outcomes([replace(entries[3], identity="resent")]) == [True]
    assert list(reader.hourly("41")) == [replace(before, segments=13)]
    assert reader.series("41", NOON_MS, NOON_MS + 120_000, 120) == [point_before]


def test_sliding_windows_from_concurrent_daemons_count_a_bang_once(settings, reader):
    levels = [-60.0] * 47 + [-10.0] + [-60.0] * 192
    entries = [cut_recording(NOON_MS, levels, step) for step in range(0, 221, 2)]
    random.Random(0).shuffle(entries)

    def write_share(index):
        with Writer(settings) as writer:
            for entry in entries[index::3]:
                writer.write_outcomes([entry])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(write_share, range(3)))
    [hour], [event] = reader.hourly("41"), reader.events("41")
    assert (hour.covered_s, hour.laeq) == (
        120,
        pytest.approx(10 * math.log10((239e6 + 1e11) / 240), abs=0.011),
    )
    assert (event.started_at - NOON_MS, event.duration_s, event.sel) == (23_500, 0.5, 106.99)


def test_later_offset_does_not_change_earlier_night(writer, reader):
    start_ms = parse_time_ms("2026-10-10T07:00", "America/New_York")
    levels = [70.0] * 16 + [50.0] * 8 + [70.0] * 2
    writer.write_outcomes(
        [
            make_entry(start_ms + i * HOUR_MS, level=level - 120, calibration_db=120, timezone="-04:00")
            for i, level in enumerate(levels)
        ]
    )
    [before] = reader.daily("41", date(2026, 10, 10), date(2026, 10, 10))
    writer.write_outcomes([make_entry(start_ms + 30 * DAY_MS, timezone="-05:00")])
    assert reader.daily("41", date(2026, 10, 10), date(2026, 10, 10)) == [before]
    assert (before.lnight, before.start, before.end) == (50, start_ms, start_ms + DAY_MS)


def test_entry_with_unknown_hour_is_kept_but_in_no_summary(writer, reader):
    flags = ("time_estimated", "time_unknown")
    writer.write_outcomes([make_entry(NOON_MS + i, jackhammer=1, flags=flags) for i in range(5)])
    assert [entry.flags for entry in reader.entries("41")] == [flags] * 5
    assert list(reader.hourly("41")) == list(reader.events("41")) == []
    assert reader.series("41", NOON_MS, NOON_MS + 60_000, 60)[0].covered_s == 0
    writer.write_outcomes([make_entry(NOON_MS)])
    assert [hour.covered_s for hour in reader.hourly("41")] == [10]


def test_entries_with_unknown_minute_fill_their_hour_but_no_quarter(writer, reader):
    values = {"duration": 120.0, "jackhammer": 1, "flags": ("minute_unknown",)}
    writer.write_outcomes([make_entry(NOON_MS, **values) for _ in range(40)])
    assert [hour.covered_s for hour in reader.hourly("41")] == [3600]
    assert reader.quarter_hourly("41") == list(reader.events("41")) == []


def test_dropout_is_a_gap_in_summaries_series_and_events(writer, reader):
    values = {"flags": ("dropout",), "dropouts_s": [(0, 1), (4, 4.25)]}
    writer.write_outcomes([make_measured_entry(NOON_MS, [-50.0] * 20, [(0, 10)], **values)])
    [hour], [event] = reader.hourly("41"), reader.events("41")
    assert (hour.covered_s, hour.dropout_s, hour.laeq) == (8.75, 1.25, 70)
    assert (event.started_at - NOON_MS, event.measured_s, event.laeq) == (1000, 8.75, 70)
    assert [point.covered_s for point in reader.series("41", NOON_MS, NOON_MS + 10_000, 5)] == [3.75, 5]


def test_series_splits_segment_at_step_boundary_by_its_levels(writer, reader):
    writer.write_outcomes([make_measured_entry(NOON_MS + 55_000, [-70.0] * 10 + [-30.0] * 10)])
    points = reader.series("41", NOON_MS, NOON_MS + 120_000, 60)
    assert [(point.laeq, point.lamax) for point in points] == [(50, 51), (90, 91)]


def test_import_skips_only_covered_entries_and_does_not_make_sensor_look_alive(writer, reader):
    writer.write_outcomes([make_entry(NOON_MS, received_at=NOON_MS + 10_000)])
    for expected in ([False, True], [False, False]):
        entries = [make_entry(NOON_MS + offset_ms, flags=("imported",)) for offset_ms in (0, 5000)]
        assert writer.write_outcomes(entries) == expected
    assert reader.sensor("41").heard_at == NOON_MS + 10_000
    assert [hour.covered_s for hour in reader.hourly("41")] == [15]
