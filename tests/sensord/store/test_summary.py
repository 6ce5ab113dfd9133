import itertools
import math
import random
from dataclasses import replace

import msgpack
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sensord.analytics.summary import TagPresence
from sensord.analytics.sums import CONDITIONS
from sensord.domain.measurement import ExtendedLevels
from sensord.domain.timezones import HOUR_MS, QUARTER_MS
from tests.support.entries import make_entry, make_measured_entry, parse_time_ms

NOON_MS = parse_time_ms("2026-06-01T12:00")


def test_hourly_has_energy_mean_maximum_percentiles_and_tag_presence(writer, reader):
    levels = [50.0] * 80 + [40.0] * 10 + [80.0] * 10
    writer.write_outcomes(
        [
            make_entry(
                NOON_MS + 10_000 * i, level=level - 120, calibration_db=120, jackhammer=0.35 * (level == 80)
            )
            for i, level in enumerate(levels)
        ]
    )
    [hour] = reader.hourly("41")
    assert (hour.start, hour.segments, hour.covered_s, hour.calibrated_s) == (NOON_MS, 100, 1000, 1000)
    assert hour.laeq == pytest.approx(10 * math.log10((80e5 + 10e4 + 10e8) / 100), abs=0.005)
    assert (hour.lamax, hour.l10, hour.l90) == (85, 80, 40)
    assert (hour.lamax_dbfs, hour.l10_dbfs, hour.l90_dbfs) == (-35, -40, -80)
    assert hour.tags == {"fine.jackhammer": TagPresence(100, 80, -40, 100, 80, -40)}
    assert hour.models == ("street@1",)


@pytest.mark.parametrize("level", [-150.0, -119.5, 0.5, 3.01, 90.0, 700.0])
def test_hourly_preserves_extreme_levels(writer, reader, level):
    writer.write_outcomes(
        [make_entry(NOON_MS, level=level, duration=0.5), make_entry(NOON_MS, level=level, duration=120.0)]
    )
    [hour] = reader.hourly("41")
    assert (hour.laeq_dbfs, hour.l10_dbfs) == (level, pytest.approx(level, abs=0.25))


def test_hourly_excludes_silence_from_levels(writer, reader):
    silent = {"level": -150.0, "flags": ("silent",)}
    writer.write_outcomes(
        [make_entry(NOON_MS), make_entry(NOON_MS + 10_000, **silent), make_entry(NOON_MS + HOUR_MS, **silent)]
    )
    values = [(h.covered_s, h.silent_s, h.laeq_dbfs, h.l90_dbfs) for h in reader.hourly("41")]
    assert values == [(10, 10, -50, -50), (0, 10, None, None)]


def test_hourly_separates_calibrated_and_uncalibrated_levels(writer, reader):
    writer.write_outcomes(
        [
            make_entry(NOON_MS, level=-20.0, jackhammer=1),
            make_entry(NOON_MS + 10_000, level=-60.0, calibration_db=120, jackhammer=1),
            make_entry(NOON_MS + 20_000, level=-50.0, calibration_db=110),
        ]
    )
    [hour] = reader.hourly("41")
    assert (hour.laeq, hour.lamax, hour.l10, hour.calibrated_s, hour.covered_s) == (60, 65, 60, 20, 30)
    assert hour.tags["fine.jackhammer"] == TagPresence(20, 60, -23.01, 20, 60, -23.01)


def test_hourly_splits_segment_across_hours(writer, reader):
    writer.write_outcomes([make_entry(parse_time_ms("2026-06-01T23:59:30"), duration=120.0)])
    assert [(hour.segments, hour.covered_s) for hour in reader.hourly("41")] == [(1, 30), (0, 90)]


@pytest.mark.parametrize("timezone", ["Asia/Kathmandu", "+05:45"])
def test_hourly_uses_local_hours(writer, reader, timezone):
    hour_start_ms = parse_time_ms("2026-06-01T07:00", "Asia/Kathmandu")
    writer.write_outcomes(
        [make_entry(hour_start_ms + minutes * 60_000, timezone=timezone) for minutes in (-1, 0, 59)]
    )
    assert [(hour.start, hour.segments) for hour in reader.hourly("41")] == [
        (hour_start_ms - HOUR_MS, 1),
        (hour_start_ms, 2),
    ]


def test_hourly_reports_assessed_time_per_tag_with_two_models(writer, reader):
    tags = {"coarse.engine": 0.1, "coarse.owl": 0.9}
    writer.write_outcomes(
        [make_entry(NOON_MS), make_entry(NOON_MS + 10_000, model="birds@2", tags=tags, duration=5.0)]
    )
    [hour] = reader.hourly("41")
    assert hour.models == ("birds@2", "street@1")
    assert hour.assessed_s == {
        "coarse.engine": 15,
        "coarse.owl": 5,
        "coarse.machinery-impact": 10,
        "fine.jackhammer": 10,
    }
    assert list(hour.tags) == ["coarse.owl"]


SEGMENTS = st.fixed_dictionaries(
    {
        "recorded_at": st.integers(parse_time_ms("2026-06-01T22:55"), parse_time_ms("2026-06-02T00:05")),
        "duration": st.integers(500, 120_000).map(lambda ms: ms / 1000),
        "level": st.integers(-15_000, 300).map(lambda level: level / 100),
        "calibration_db": st.sampled_from([None, 120, 113.37]),
        "jackhammer": st.sampled_from([0, 0.3, 1]),
        "flags": st.sampled_from([(), (), (), ("silent",)]),
        "model": st.sampled_from(["street@1", "street@2"]),
        "seq": st.integers(0, 60),
        "boot_id": st.sampled_from([None, "a"]),
    }
)
UNUSED_SENSOR_IDS = map(str, itertools.count())


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(SEGMENTS, min_size=2, max_size=40), st.integers())
def test_summaries_and_gaps_are_invariant_to_reordering_and_duplicates(writer, reader, segments, seed):
    end_ms = 0
    for segment in sorted(segments, key=lambda segment: segment["recorded_at"]):  # Remove the overlaps.
        segment["recorded_at"] = max(end_ms, segment["recorded_at"])
        end_ms = segment["recorded_at"] + round(segment["duration"] * 1000)

    def write_and_query(order):
        sensor_id = next(UNUSED_SENSOR_IDS)
        writer.write_outcomes(
            [make_entry(**segments[i], sensor_id=sensor_id, identity=str(i)) for i in order]
        )
        state = reader.sensor(sensor_id)
        hours = [replace(hour, sensor_id="") for hour in reader.hourly(sensor_id)]
        return hours, state.missing, state.counted, reader.latest(sensor_id).recorded_at

    rng, original_order = random.Random(seed), list(range(len(segments)))
    redelivery_order = original_order + rng.choices(original_order, k=len(original_order))
    rng.shuffle(redelivery_order)
    assert write_and_query(redelivery_order) == write_and_query(original_order)


def test_stored_sums_are_bit_identical_in_any_order(writer, client):
    rng = random.Random(0)
    segments = [(NOON_MS + 10_000 * i, round(rng.uniform(-140, 0), 2)) for i in range(360)]
    sums = []
    for sensor_id in ("a", "b"):
        rng.shuffle(segments)
        writer.write_outcomes(
            [
                make_entry(time_ms, level=level, jackhammer=1, sensor_id=sensor_id)
                for time_ms, level in segments
            ]
        )
        [key] = client.keys(f"sensord:{{{sensor_id}}}:summaries:*")
        [packed] = client.execute_command("HVALS", key, NEVER_DECODE=[])
        sums.append(msgpack.unpackb(packed, strict_map_key=False))
    assert sums[0] == sums[1]


def test_percentiles_come_from_fast_level_and_record_their_method(writer, reader):
    bursts = [-50.0] * 4 + [-70.0] * 16  # 70 dB for a fifth of the time, otherwise 50 dB.
    writer.write_outcomes(
        [make_measured_entry(NOON_MS + offset_ms, bursts) for offset_ms in (0, 10_000, HOUR_MS)]
    )
    writer.write_outcomes([make_entry(NOON_MS + HOUR_MS * i + 10_000) for i in (1, 2)])
    hours = list(reader.hourly("41"))
    assert (hours[0].l10, hours[0].l50, hours[0].l90) == pytest.approx((70, 50, 50), abs=0.25)
    assert [hour.percentile_method for hour in hours] == ["fast", "mixed", "segment"]


def test_quarter_hours_split_a_segment_by_its_levels_and_outlive_entries(writer, reader, client):
    entry = make_measured_entry(NOON_MS + QUARTER_MS - 4000, [-60.0] * 8 + [-40.0] * 11 + [-39.0])
    writer.write_outcomes([entry])
    client.delete("sensord:{41}:tags")
    points = reader.quarter_hourly("41")
    values = [(point.time - NOON_MS, point.covered_s, point.laeq, point.lamax) for point in points]
    assert values == [(0, 4, 60, 61), (QUARTER_MS, 6, 80.09, 82)]
    assert points[1].lamax_at == NOON_MS + QUARTER_MS + 5000
    assert reader.series("41", NOON_MS, NOON_MS + 2 * QUARTER_MS, 900) == points
    assert reader.quarter_hourly("41", NOON_MS + 1) == points[1:]


@pytest.mark.parametrize(
    ("exclude", "excluded_s", "lamax"), [((), 0, 111), (("clipped",), 10, 101), (CONDITIONS, 30, 61)]
)
def test_wind_rain_and_clipping_are_counted_and_can_be_excluded(writer, reader, exclude, excluded_s, lamax):
    writer.write_outcomes(
        [
            make_measured_entry(NOON_MS, [-60.0] * 20),
            make_measured_entry(NOON_MS + 10_000, [-20.0] * 20, [(0, 1)], tag="coarse.wind"),
            make_measured_entry(NOON_MS + 20_000, [-30.0] * 20, [(0, 1)], tag="coarse.rain"),
            make_measured_entry(NOON_MS + 30_000, [-10.0] * 20, flags=("clipped",)),
        ]
    )
    results = [*reader.hourly("41", exclude=exclude), *reader.quarter_hourly("41", exclude=exclude)]
    results += [
        reader.series("41", NOON_MS, NOON_MS + 1, step_s, exclude=exclude)[0] for step_s in (60, 3600)
    ]
    assert {(r.wind_s, r.rain_s, r.clipped_s, r.excluded_s, r.covered_s, r.lamax) for r in results} == {
        (10, 10, 10, excluded_s, 40 - excluded_s, lamax)
    }
    assert len({result.laeq for result in results}) == 1
    assert results[0].l10 == pytest.approx(lamax - 1, abs=0.25)


def test_extended_levels_are_stored_and_averaged(writer, reader):
    entries = [
        make_entry(NOON_MS, calibration_db=120, extended=ExtendedLevels(-40.0, -25.5, (-60.0, -50.0, -45.0))),
        make_entry(
            NOON_MS + 10_000, calibration_db=120, extended=ExtendedLevels(-50.0, -20.0, (-70.0, -50.0))
        ),
        make_entry(NOON_MS + 20_000, calibration_db=120),
    ]
    writer.write_outcomes(entries)
    assert [entry.extended for entry in reader.entries("41")] == [entry.extended for entry in entries]
    [hour] = reader.hourly("41")
    assert (hour.lceq, hour.lcpeak, hour.third_octaves) == (77.4, 100, (57.4, 70, 75))
    assert (hour.lceq_dbfs, hour.lcpeak_dbfs, hour.third_octaves_dbfs) == (-42.6, -20, (-62.6, -50, -45))


def test_silent_entry_of_calibrated_sensor_has_no_level_in_db_spl():
    entry = make_measured_entry(NOON_MS, [-150.0] * 20, flags=("silent",))
    assert (entry.laeq, entry.lamax, entry.laeq_dbfs) == (None, None, -150)
