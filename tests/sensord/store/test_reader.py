import random

import pytest

from sensord.domain.timezones import DAY_MS, HOUR_MS
from sensord.store import streams
from sensord.store.connection import StoreUnavailable
from sensord.store.reader import Reader
from sensord.util.errors import SensordError
from tests.support.entries import get_now_ms, make_entry, make_rejection, parse_time_ms

NOON_MS = parse_time_ms("2026-06-01T12:00")


def test_entries_are_sorted_by_recording_time_regardless_of_arrival(writer, reader, monkeypatch):
    monkeypatch.setattr(streams, "ROWS_PER_PAGE", 7)
    times = [NOON_MS + 300_000 * i for i in range(60)]
    arrivals = random.Random(0).sample(times, len(times))
    writer.write_outcomes([make_entry(time_ms) for time_ms in arrivals])
    assert [entry.recorded_at for entry in reader.entries("41")] == times
    assert [entry.recorded_at for entry in reader.entries("41", times[5], times[30])] == times[5:30]
    written = [int(fields["recorded_at"]) for _, fields in reader.iter_rows("41", times[5], times[30])]
    assert written == [time_ms for time_ms in arrivals if time_ms in times[5:30]]


def test_hourly_filters_by_hour_start(writer, reader):
    writer.write_outcomes([make_entry(NOON_MS + 6 * HOUR_MS * i) for i in range(300)])
    assert len(list(reader.hourly("41"))) == 300
    selected = reader.hourly("41", NOON_MS + 1, NOON_MS + DAY_MS)
    assert [(hour.start - NOON_MS) // HOUR_MS for hour in selected] == [6, 12, 18]


def test_series_assigns_late_entries_by_recording_time_and_leaves_gaps_empty(writer, reader):
    writer.write_outcomes([make_entry(NOON_MS + 180_000, level=-40.0)])
    writer.write_outcomes(
        [
            make_entry(NOON_MS - 10_000, duration=20.0, level=-60.0, jackhammer=0.8),
            make_entry(NOON_MS + 10_000, duration=30.0, level=-60.0),
            make_entry(NOON_MS + 60_000, flags=("silent",), level=-150.0),
        ]
    )
    points = reader.series("41", NOON_MS + 5, NOON_MS + 181_000, 60)
    assert [point.time for point in points] == [NOON_MS + 60_000 * i for i in range(4)]
    assert [point.laeq_dbfs for point in points] == [-60, None, None, -40]
    assert (points[0].tags["fine.jackhammer"], points[0].probabilities["fine.jackhammer"]) == (0.25, 0.8)
    assert (points[0].laeq, points[1].tags) == (None, {})


def test_series_with_whole_hour_step_uses_summaries(writer, reader, client):
    writer.write_outcomes(
        [make_entry(NOON_MS + HOUR_MS * i, calibration_db=120, jackhammer=i == 0) for i in (0, 1, 5)]
    )
    client.delete("sensord:{41}:tags")
    points = reader.series("41", NOON_MS, NOON_MS + 6 * HOUR_MS, 7200)
    values = [(point.laeq, point.tags.get("fine.jackhammer")) for point in points]
    assert values == [(70, 0.5), (None, None), (70, 0)]


def test_series_rejects_too_many_points(reader):
    with pytest.raises(SensordError, match="longer step"):
        reader.series("41", 0, 10**15, 1)


def test_overview_marks_quiet_sensors(writer, reader):
    writer.write_outcomes(
        [make_entry(sensor_id="a", timezone="Europe/Oslo"), make_entry(received_at=get_now_ms() - HOUR_MS)]
    )
    assert [(s.sensor_id, s.quiet, s.timezone) for s in reader.overview()] == [
        ("41", True, "UTC"),
        ("a", False, "Europe/Oslo"),
    ]


def test_reader_returns_empty_results_for_unknown_sensor(reader):
    assert (reader.overview(), reader.sensor("x"), reader.latest("x")) == ([], None, None)
    assert list(reader.entries("x")) == list(reader.hourly("x")) == []


def test_reader_connects_lazily_and_raises_store_unavailable(redis_server):
    redis_server.stop()
    with Reader(redis_server.url) as reader, pytest.raises(StoreUnavailable, match="cannot be reached"):
        reader.overview()


@pytest.mark.parametrize(
    ("counters", "missing"),
    [
        ([("a", 1), ("a", 2), ("a", 5), ("a", 7)], 3),
        ([("a", 3), ("a", 1), ("a", 2)], 0),
        ([("a", 500), ("a", 502), ("b", 0), ("b", 1)], 1),
        ([(None, 1), (None, 2), (None, 6)], 3),
        ([(None, 65534), (None, 65535), (None, 0), (None, 1)], 0),
        ([(None, 1), (None, 2), (None, 1), (None, 2), (None, 3)], 0),
        ([("a", 2**70), ("a", -1), ("a", None)], 0),
    ],
)
@pytest.mark.parametrize("start", [NOON_MS, parse_time_ms("2026-06-01T23:59:40")])
def test_sensor_counts_sequence_gaps_but_not_counter_resets(writer, reader, counters, missing, start):
    entries = [
        make_entry(start + 10_000 * i, boot_id=boot_id, seq=seq) for i, (boot_id, seq) in enumerate(counters)
    ]
    writer.write_outcomes(entries[::-1])
    assert reader.sensor("41").missing == missing


def test_sequence_gap_is_filled_by_late_segment_and_expires_with_entries(writer, reader):
    writer.write_outcomes([make_entry(NOON_MS + 10_000 * seq, seq=seq) for seq in (1, 4)])
    writer.write_outcomes([make_entry(NOON_MS + 20_000, seq=2)])
    assert reader.sensor("41").missing == 1
    writer.write_outcomes([make_entry(NOON_MS + 5 * DAY_MS, seq=5)])
    writer.sweep_expired_data()
    assert (reader.sensor("41").missing, reader.sensor("41").counted) == (0, 1)


@pytest.mark.parametrize("boot_count", [127, 128, 400])
def test_gaps_are_counted_for_any_number_of_boots_in_bounded_memory(writer, reader, client, boot_count):
    counters = [(str(boot), seq) for boot in range(boot_count) for seq in (0, 2)] + [("last", 0), ("last", 6)]
    writer.write_outcomes(
        [
            make_entry(NOON_MS + 10_000 * i, boot_id=boot_id, seq=seq)
            for i, (boot_id, seq) in enumerate(counters)
        ]
    )
    assert (reader.sensor("41").missing, reader.sensor("41").counted) == (boot_count + 5, len(counters))
    assert client.hlen("sensord:{41}:state") < 140


def test_joined_segment_counts_all_of_its_sequence_numbers(writer, reader):
    writer.write_outcomes([make_entry(NOON_MS + 100 * seq, seq=seq, seq_count=100) for seq in (0, 100, 203)])
    assert (reader.sensor("41").missing, reader.sensor("41").counted) == (3, 300)


@pytest.mark.parametrize(
    ("overrides", "is_step"),
    [
        ({}, True),
        ({"seq": 11}, True),
        ({"seq": 0, "boot_id": "b"}, True),
        ({"seq": 3}, False),
        ({"flags": ("imported",)}, False),
    ],
)
def test_health_follows_last_received_segment_when_clock_steps_back(
    settings, writer, reader, overrides, is_step
):
    def get_health():
        [health] = reader.list_sensor_health(settings)
        return [fault for fault in health.faults if fault != "losing_segments"], health.state.latest.laeq_dbfs

    writer.write_outcomes([make_entry(level=-50.0, seq=10)])
    writer.write_outcomes([make_entry(get_now_ms() - 365 * DAY_MS, level=-30.0, **overrides)])
    assert get_health() == ((["clock"], -30) if is_step else ([], -50))
    assert reader.latest("41").laeq_dbfs == -50
    writer.write_outcomes([make_entry(get_now_ms(), level=-40.0)])
    assert get_health() == ([], -40)


@pytest.mark.parametrize(("latest_age_ms", "expected"), [(10_000, []), (400_000, ["clock"])])
def test_older_segment_is_a_backlog_while_current_ones_arrive(
    settings, writer, reader, latest_age_ms, expected
):
    time_ms = get_now_ms() - latest_age_ms
    writer.write_outcomes([make_entry(time_ms, received_at=time_ms), make_entry(time_ms - HOUR_MS)])
    assert reader.list_sensor_health(settings)[0].faults == expected


def test_sensor_health_follows_new_and_deleted_rejections(settings, writer, reader, client):
    def list_counts():
        return [(health.sensor_id, health.rejection_count) for health in reader.list_sensor_health(settings)]

    for count in (1, 2):
        writer.write_outcomes([make_rejection()])
        assert list_counts() == [("41", count)]
    client.delete("sensord:rejected")
    assert list_counts() == []
