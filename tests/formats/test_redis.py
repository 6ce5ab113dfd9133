"""Redis data, except for alert state.

The version 1 fixtures were written by sensord at commit 6790f67, which stored `OUTCOMES` in an empty Redis:
keys.json is the result of `dump_keys`, and expected.json the result of `run_queries`.
The version 2 fixture is `dump_keys` after storing `V2_ENTRIES`.
Keys are restored without TTLs and retention is 100 years, so the tests do not depend on today's date.
"""

import json
from dataclasses import replace
from datetime import date
from pathlib import Path

import pytest
from pydantic_core import to_jsonable_python
from redis import Redis

from sensord.domain.entry import Entry, Rejection
from sensord.domain.measurement import ExtendedLevels
from sensord.settings import Settings
from sensord.store.deletion import delete_range
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from tests.support.entries import cut_recording

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/v1/redis"
NOON_MS = 1_780_315_200_000  # 2026-06-01T12:00Z
RETENTION = {"entry_days": 36_500, "summary_days": 36_500}
THRESHOLDS = {
    "street@1": {"coarse.engine": 0.5, "fine.jackhammer": 0.3},
    "birds@2": {"coarse.engine": 0.5, "coarse.owl": 0.4},
}


def make_entry(offset_s, level_dbfs, calibration_db, probability, model="street@1", **overrides):
    recorded_at = NOON_MS + offset_s * 1000
    is_calibrated = calibration_db is not None
    entry = Entry(
        sensor_id="41",
        segment_id=f"clip-{offset_s}",
        recorded_at=recorded_at,
        received_at=recorded_at + 11_000,
        duration=10.0,
        model=model,
        laeq_dbfs=level_dbfs,
        lamax_dbfs=level_dbfs + 5,
        laeq=level_dbfs + calibration_db if is_calibrated else None,
        lamax=level_dbfs + 5 + calibration_db if is_calibrated else None,
        tags=dict.fromkeys(THRESHOLDS[model], probability),
        identity=f"identity-{offset_s}",
        thresholds=THRESHOLDS[model],
        timezone="Europe/Oslo",
    )
    return replace(entry, **overrides)


OUTCOMES = [
    make_entry(0, -50.25, 120, 0.75, seq=1, boot_id="a", latitude=59.91, longitude=10.75),
    make_entry(10, -41.5, 120, 0.35, seq=2, boot_id="a", flags=("clipped", "narrowband")),
    make_entry(40, -33.0, 113.5, 0.9, seq=5, boot_id="a"),  # A gap in seq, and a second calibration.
    make_entry(70, -20.0, None, 0.6, "birds@2", seq=6, boot_id="a"),
    make_entry(130, -150.0, 120, 0.0, seq=7, boot_id="a", flags=("silent",)),
    make_entry(3595, -47.75, 120, 0.1, seq=8, boot_id="a", flags=("simulated",)),  # Overlaps two hours.
    make_entry(6 * 3600, -58.0, 120, 0.5, seq=0, boot_id="b"),
    make_entry(13 * 3600, -64.0, 120, 0.0, seq=1, boot_id="b"),
    make_entry(20, -60.0, None, 0.4, sensor_id="é{x}", timezone="+05:45", seq=3),
    make_entry(60, -150.0, None, 0.0, sensor_id="é{x}", timezone="+05:45", seq=5, flags=("silent",)),
    Rejection(
        sensor_id="42",
        topic="sensors/42/audio",
        reason="corrupt",
        detail="not an audio file",
        received_at=NOON_MS,
        identity="identity-rejected",
    ),
]


V2_ENTRIES = [
    cut_recording(
        NOON_MS + 3_585_000,
        [-60.0] * 10 + [-40.0] * 25 + [-55.5] * 25,
        step,
        identity=str(step),
        received_at=NOON_MS + 4_000_000,
        timezone="-04:00",
        **overrides,
    )
    for step, overrides in [
        (0, {"flags": ("dropout",), "dropouts_s": [(0, 1)]}),
        (20, {"flags": ("clipped",)}),
        (30, {}),
    ]
] + [make_entry(7200, -50.0, None, 0.9, extended=ExtendedLevels(-45.5, -30.0, (-70.0, -65.25)))]


def is_binary_hash(key):
    return any(name in key for name in (":seen", ":summaries:", ":distributions:", ":events:"))


def dump_keys(url):
    """Return {key: [type, value]}, with binary values as hexadecimal."""
    with Redis.from_url(url, decode_responses=True) as client, Redis.from_url(url) as binary_client:

        def read_stream(key):
            if not key.endswith(":details"):
                return client.xrange(key)
            rows = binary_client.xrange(key)
            return [
                (id_.decode(), {name.decode(): data.hex() for name, data in row.items()}) for id_, row in rows
            ]

        readers = {
            "string": client.get,
            "hash": client.hgetall,
            "stream": read_stream,
            "zset": lambda key: dict(client.zrange(key, 0, -1, withscores=True)),
        }
        return {
            key: ["hash", {field.decode(): data.hex() for field, data in binary_client.hgetall(key).items()}]
            if is_binary_hash(key)
            else [client.type(key), readers[client.type(key)](key)]
            for key in sorted(client.keys())
        }


def restore_keys(url, dump):
    with Redis.from_url(url) as client:
        for key, (key_type, value) in dump.items():
            if key_type == "string":
                client.set(key, value)
            elif key_type == "zset":
                client.zadd(key, value)
            elif key_type == "stream":
                for stream_id, fields in value:
                    if key.endswith(":details"):
                        fields = {name: bytes.fromhex(data) for name, data in fields.items()}
                    client.xadd(key, fields, stream_id)
            elif is_binary_hash(key):
                client.hset(key, mapping={field: bytes.fromhex(data) for field, data in value.items()})
            else:
                client.hset(key, mapping=value)


def run_queries(reader):
    """Return the results of the documented `Reader` methods as JSON values."""
    results = {"rejections": reader.rejections()}
    for state in reader.overview():
        sensor_id = state.sensor_id
        results[sensor_id] = {
            "state": [state.heard_at, state.timezone, state.missing, state.counted],
            "latest": reader.latest(sensor_id),
            "entries": list(reader.entries(sensor_id)),
            "hourly": list(reader.hourly(sensor_id)),
            "daily": reader.daily(sensor_id, date(2026, 5, 31), date(2026, 6, 2)),
            "minute_series": reader.series(sensor_id, NOON_MS, NOON_MS + 180_000, 60),
            "hour_series": reader.series(sensor_id, NOON_MS, NOON_MS + 3 * 3_600_000, 3600),
            "sources": reader.ledger(sensor_id).sources(),
        }
    return to_jsonable_python(results)


def assert_contains(actual, expected, path=()):
    """Assert that `actual` equals `expected`, except for attributes that were added after the release."""
    if isinstance(expected, dict):
        assert expected or not actual, path
        for key, value in expected.items():
            assert_contains(actual[key], value, (*path, key))
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, (*path, index))
    else:
        assert actual == expected, path


def load_fixture(name):
    return json.loads((FIXTURE_DIRECTORY / name).read_text())


@pytest.fixture
def restored_settings(redis_server):
    restore_keys(redis_server.url, load_fixture("keys.json"))
    return Settings(redis_url=redis_server.url, **RETENTION)


def test_reader_reads_v1_data(restored_settings):
    with Reader(restored_settings) as reader:
        results, expected = run_queries(reader), load_fixture("expected.json")
    # A period now needs audio in half of its hours for a level, and none of the fixture's has that.
    for day in expected["41"]["daily"] + expected["é{x}"]["daily"]:
        day |= dict.fromkeys(("lday", "levening", "lnight", "lden"))
    assert_contains(results, expected)
    assert [hour["percentile_method"] for hour in results["41"]["hourly"]] == ["segment"] * 4


def test_writer_deduplicates_against_v1_markers(restored_settings):
    with Writer(restored_settings) as writer:
        assert writer.write_outcomes(OUTCOMES) == [False] * len(OUTCOMES)


def test_writer_adds_to_v1_summary_and_fills_v1_gap(restored_settings):
    with Writer(restored_settings) as writer, Reader(restored_settings) as reader:
        assert writer.write_outcomes([make_entry(20, -45.0, 120, 0.0, seq=3, boot_id="a")]) == [True]
        assert (next(reader.hourly("41")).segments, reader.sensor("41").missing) == (7, 1)
        assert len(list(reader.entries("41"))) == 9


def test_v1_hours_keep_their_zone_and_values_after_v2_writes(restored_settings):
    entries = [make_entry(offset_s, -45.0, 120, 0.0, timezone="-05:00") for offset_s in (3700, 30 * 86_400)]
    with Writer(restored_settings) as writer, Reader(restored_settings) as reader:
        before = list(reader.hourly("41"))
        writer.write_outcomes(entries)
        after = list(reader.hourly("41"))
    assert [hour.utc_offset_s for hour in after] == [7200] * 4 + [-18_000]
    assert (after[0], after[1].covered_s, after[2:4]) == (before[0], 15, before[2:])


def test_delete_range_rebuilds_v1_hour(restored_settings):
    with Reader(restored_settings) as reader:
        delete_range(reader.connection, "41", NOON_MS + 10_000, NOON_MS + 100_000)
        hour = next(reader.hourly("41"))
    assert (hour.segments, hour.covered_s, hour.silent_s, hour.lamax, hour.utc_offset_s) == (
        3,
        15,
        10,
        77.25,
        7200,
    )


def test_v2_data_reads_deduplicates_and_rebuilds_like_new_data(redis_server):
    def read_results(reader):
        return [*reader.hourly("41"), *reader.quarter_hourly("41"), *reader.events("41")]

    restore_keys(
        redis_server.url, json.loads((FIXTURE_DIRECTORY.parents[1] / "v2/redis/keys.json").read_text())
    )
    results = []
    for prefix, is_new in (("sensord", False), ("new", True)):
        settings = Settings(redis_url=redis_server.url, prefix=prefix, **RETENTION)
        with Writer(settings) as writer, Reader(settings) as reader:
            assert writer.write_outcomes(V2_ENTRIES) == [is_new] * len(V2_ENTRIES)
            writer.write_outcomes([replace(V2_ENTRIES[0], identity="resent")])
            stored = read_results(reader)
            delete_range(reader.connection, "41", NOON_MS + 3_592_000, NOON_MS + 3_593_000)
            results.append((stored, read_results(reader)))
    assert results[0] == results[1]
    assert [result.covered_s for result in results[0][0][:3]] == [14, 10, 10]
