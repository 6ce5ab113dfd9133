import itertools
import random
from dataclasses import replace

import pytest

from sensord.domain.timezones import DAY_MS, HOUR_MS
from sensord.store import deletion
from sensord.store.deletion import delete_range, delete_ranges, delete_sensor
from sensord.util.errors import SensordError
from tests.support.entries import cut_recording, make_entry, make_rejection, parse_time_ms

NOON_MS = parse_time_ms("2026-06-01T12:00")
MINUTE_MS = 60_000


def read_results(reader, sensor_id):
    results = [*reader.hourly(sensor_id), *reader.events(sensor_id), reader.latest(sensor_id)]
    times = [entry.recorded_at for entry in reader.entries(sensor_id)]
    return times, reader.quarter_hourly(sensor_id), [item and replace(item, sensor_id="") for item in results]


@pytest.mark.parametrize(("timezone", "seed"), list(itertools.product(["UTC", "Asia/Kolkata"], range(3))))
def test_delete_range_gives_results_of_never_storing_the_range(writer, reader, client, timezone, seed):
    rng, start_ms = random.Random(seed), parse_time_ms("2026-06-01T23:20:30")
    levels = [rng.choice([-60.0, -55.5, -40.0, -30.25]) for _ in range(1800) for _ in range(6)]
    entries = [
        cut_recording(start_ms, levels, step, 120, timezone=timezone) for step in range(0, 10_800, 120)
    ]
    first, last = sorted(rng.sample(range(len(entries) + 1), 2))
    writer.write_outcomes(
        entries + [replace(entry, sensor_id="b") for entry in entries[:first] + entries[last:]]
    )
    counts = delete_range(reader.connection, "41", start_ms + first * MINUTE_MS, start_ms + last * MINUTE_MS)
    assert counts.entry_count == last - first
    assert read_results(reader, "41") == read_results(reader, "b")
    assert all(client.ttl(key) > 0 for key in client.keys("sensord:{41}:*"))
    imported = [
        replace(entry, identity=f"import-{i}", flags=("imported",)) for i, entry in enumerate(entries)
    ]
    assert writer.write_outcomes(imported) == [first <= index < last for index in range(len(entries))]
    assert sum(hour.covered_s for hour in reader.hourly("41")) == 5400


def test_delete_range_cuts_event_and_segment_that_start_before_it(writer, reader):
    writer.write_outcomes([cut_recording(NOON_MS, [-40.0] * 10 + [-20.0] * 10, 0)])
    delete_range(reader.connection, "41", NOON_MS + 5000, None)
    [event], [hour] = reader.events("41"), reader.hourly("41")
    assert (
        (event.duration_s, event.laeq, event.lamax) == (hour.covered_s, hour.laeq, hour.lamax) == (5, 80, 81)
    )


def test_delete_ranges_needs_no_entries_unless_part_of_an_hour_remains(writer, reader, client):
    times = [NOON_MS + minutes * MINUTE_MS for minutes in (10, 20, 70, 130)]
    writer.write_outcomes([make_entry(time_ms, jackhammer=1) for time_ms in times])
    client.delete("sensord:{41}:tags", "sensord:{41}:details", "sensord:{41}:index")
    ranges = [(time_ms, time_ms + 10_000) for time_ms in times]
    with pytest.raises(SensordError, match=r"2026-06-01T12:00\+00:00 to 2026-06-01T13:00.*expired"):
        delete_ranges(reader.connection, "41", ranges[1:])
    assert len(list(reader.events("41", tag="fine.jackhammer"))) == 4
    delete_ranges(reader.connection, "41", [*ranges[:2], ranges[3]])
    assert [hour.start for hour in reader.hourly("41")] == [NOON_MS + HOUR_MS]
    assert {event.started_at for event in reader.events("41")} == {times[2]}


def test_delete_range_keeps_entry_written_during_rebuild(writer, reader, monkeypatch):
    writer.write_outcomes([make_entry(NOON_MS), make_entry(NOON_MS + MINUTE_MS, level=-10.0)])
    concurrent_entry, rebuild_hour = make_entry(NOON_MS + 2 * MINUTE_MS), deletion.rebuild_hour

    def write_and_rebuild(*arguments):
        writer.write_outcomes([concurrent_entry])
        return rebuild_hour(*arguments)

    monkeypatch.setattr(deletion, "rebuild_hour", write_and_rebuild)
    delete_range(reader.connection, "41", NOON_MS + MINUTE_MS, NOON_MS + 2 * MINUTE_MS)
    assert [(hour.covered_s, hour.laeq_dbfs) for hour in reader.hourly("41")] == [(20, -50)]


def test_delete_sensor_removes_only_its_keys_even_when_redis_is_full(writer, reader, client):
    writer.write_outcomes([make_entry(sensor_id="4*"), make_rejection(sensor_id="4*")])
    keys = set(client.keys())
    writer.write_outcomes([make_entry(NOON_MS + day * DAY_MS, jackhammer=1, seq=day) for day in range(3)])
    writer.write_outcomes([make_rejection()])
    client.config_set("maxmemory", 1)
    counts = delete_sensor(reader.connection, "41")
    client.config_set("maxmemory", 0)
    assert (counts, set(client.keys()), reader.list_sensor_ids()) == ((3, 3), keys, ["4*"])
    assert [rejection.sensor_id for rejection in reader.rejections()] == ["4*"]
