import json
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from sensord.domain.timezones import DAY_MS
from sensord.settings import Settings
from sensord.store import writer as writer_module
from sensord.store.connection import SchemaMismatchError, StoreUnavailable
from sensord.store.keys import RedisKeys
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from tests.support.entries import get_now_ms, make_entry, make_rejection
from tests.support.servers import wait_until

KEYS = RedisKeys()


def dump_keys(client):
    return {key: client.dump(key) for key in client.scan_iter()}


def test_write_updates_stream_latest_hash_sensor_set_and_channel(writer, reader, client):
    subscription = reader.live()
    next(subscription)
    entry = make_entry(
        calibration_db=120, jackhammer=0.75, latitude=40.7, longitude=-74.0, flags=("clipped",)
    )
    assert writer.write_outcomes([entry]) == [True]
    assert [fields for _, fields in client.xrange("sensord:{41}:tags")] == [entry.to_redis_fields()]
    assert client.hgetall("sensord:{41}:latest") == entry.to_redis_fields()
    assert client.zscore("sensord:sensors", "41") == entry.received_at
    assert client.get("sensord:schema") == "2"
    assert json.loads(next(filter(None, subscription))) == entry.to_json_object()
    assert reader.latest("41") == replace(entry, identity="")
    subscription.close()


def test_write_is_idempotent(writer, client):
    outcomes = [make_entry(seq=1), make_rejection()]
    assert writer.write_outcomes(outcomes + outcomes) == [True, True, False, False]
    before = dump_keys(client)
    assert writer.write_outcomes(outcomes) == [False, False]
    assert dump_keys(client) == before


def test_write_deduplicates_redelivery_with_different_timestamp(writer):
    entry = make_entry()
    later = replace(entry, recorded_at=entry.recorded_at + DAY_MS, received_at=entry.received_at + DAY_MS)
    assert writer.write_outcomes([entry, later]) == [True, False]


def test_concurrent_writes_of_same_batch_store_it_once(writer, client):
    entries = [make_entry() for _ in range(300)]
    with ThreadPoolExecutor(4) as pool:
        assert sum(map(sum, pool.map(writer.write_outcomes, [entries] * 4))) == 300
    assert client.xlen(KEYS.get_entries_key("41")) == 300


def test_late_entry_does_not_replace_latest_entry_or_last_seen_time(writer, reader):
    newest = make_entry(segment_id="newest")
    writer.write_outcomes([newest])
    writer.write_outcomes([make_entry(get_now_ms() - DAY_MS, received_at=get_now_ms() - DAY_MS)])
    state = reader.sensor("41")
    assert (state.latest.segment_id, state.heard_at) == ("newest", newest.received_at)


def test_latest_entry_drops_tags_of_previous_model(writer, reader):
    writer.write_outcomes([make_entry(1000), make_entry(2000, model="birds@1", tags={"coarse.owl": 0.9})])
    assert reader.latest("41").tags == {"coarse.owl": 0.9}


def test_write_preserves_special_characters_in_sensor_ids(writer, reader):
    sensor_ids = sorted(["Café 1", "a:b", "}", "a}:tags", "%7D", "<b>x</b>", "=1+1", "007", "7", "*"])
    writer.write_outcomes([make_entry(sensor_id=sensor_id, boot_id="\ud800") for sensor_id in sensor_ids])
    assert [state.latest.sensor_id for state in reader.overview()] == sensor_ids


def test_rejections_are_capped_in_count_and_field_length(writer, client, monkeypatch):
    monkeypatch.setattr(writer_module, "MAX_REJECTION_COUNT", 5)
    writer.write_outcomes([make_rejection(detail="\udcff" + "x" * 100_000) for _ in range(8)])
    rows = client.xrange("sensord:rejected")
    assert len(rows) == 5
    assert rows[0][1]["reason"] == "corrupt"
    assert len(rows[0][1]["detail"]) < 1100


def test_every_sensor_key_has_ttl(writer, client):
    writer.write_outcomes([make_entry(seq=1, jackhammer=1)])
    days = {key.split(":")[2]: round(client.ttl(key) / 86400) for key in client.keys("sensord:{41}:*")}
    assert days == {"tags": 3, "details": 3, "index": 3, "events": 90} | dict.fromkeys(
        ("summaries", "distributions", "days", "latest", "state", "seen"), 400
    )


def test_expired_entries_are_trimmed_on_write_and_by_sweep(writer, client):
    for sensor_id in ("active", "quiet"):
        client.xadd(
            KEYS.get_entries_key(sensor_id),
            make_entry().to_redis_fields(),
            id=f"{get_now_ms() - 4 * DAY_MS}-0",
        )
        client.hset(KEYS.get_index_key(sensor_id), "1:1", "1-0 1-0")
    client.zadd(KEYS.sensors, {"quiet": get_now_ms() - 2 * DAY_MS, "expired": get_now_ms() - 401 * DAY_MS})
    client.zadd(KEYS.get_days_key("active"), {"1": get_now_ms() - 401 * DAY_MS})
    writer.write_outcomes([make_entry(sensor_id="active")])
    assert (client.xlen(KEYS.get_entries_key("active")), client.xlen(KEYS.get_entries_key("quiet"))) == (1, 1)
    writer.sweep_expired_data()
    assert (client.xlen(KEYS.get_entries_key("active")), client.xlen(KEYS.get_entries_key("quiet"))) == (1, 0)
    assert (client.hlen(KEYS.get_index_key("active")), client.zcard(KEYS.get_days_key("active"))) == (1, 1)
    assert client.zrange(KEYS.sensors, 0, -1) == ["quiet", "active"]


@pytest.mark.parametrize(
    ("age_days", "outbox_days", "is_duplicate"), [(7, 0, True), (10, 0, False), (30, 30, True)]
)
def test_marker_is_retained_while_session_or_outbox_can_redeliver(
    writer, client, monkeypatch, age_days, outbox_days, is_duplicate
):
    monkeypatch.setattr(writer_module, "MARKER_BUCKET_COUNT", 1)
    entry = make_entry()
    writer.write_outcomes([entry])
    marker = client.execute_command("HGET", KEYS.get_markers_key("41"), "0", NEVER_DECODE=[])
    client.hset(
        KEYS.get_markers_key("41"), "0", marker[:8] + struct.pack(">H", get_now_ms() // DAY_MS - age_days)
    )
    writer.write_outcomes([make_entry(received_at=get_now_ms() - outbox_days * DAY_MS)])
    assert writer.write_outcomes([entry]) == [not is_duplicate]


def test_write_renames_wrong_type_keys_and_continues(writer, reader, client, caplog):
    writer.write_outcomes([make_entry(seq=1), make_rejection()])
    wrong_type_keys = set(client.keys()) - {KEYS.schema, KEYS.retention}
    client.mset(dict.fromkeys(wrong_type_keys, "foreign value"))
    assert (
        writer.write_outcomes([make_entry(seq=2), make_rejection(), make_entry(sensor_id="42")]) == [True] * 3
    )
    assert len(list(reader.entries("41"))) == len(reader.rejections()) == 1
    assert client.mget(client.keys("*:wrong-type:*")) == ["foreign value"] * len(wrong_type_keys)
    assert "wrong type" in caplog.text


def test_write_converts_unserializable_entry_to_rejection(writer, reader):
    entries = [make_entry(timezone="Nowhere/Known"), make_entry(level=float("nan")), make_entry()]
    assert writer.write_outcomes(entries * 2) == [True] * 3 + [False] * 3
    assert [rejection.reason for rejection in reader.rejections()] == ["internal_error"] * 2


def test_sweep_keeps_summaries_written_with_longer_retention(writer, reader, client):
    writer.write_outcomes([make_entry(0)])
    client.zadd(KEYS.get_days_key("41"), {"0": get_now_ms() - 500 * DAY_MS})
    writer.sweep_expired_data()
    assert len(list(reader.hourly("41"))) == 1


def test_write_replaces_corrupt_values(writer, reader, client):
    writer.write_outcomes([make_entry(0, seq=1)])
    for key in client.keys("sensord:{41}:*"):
        if client.type(key) == "hash":
            client.hset(key, mapping=dict.fromkeys(client.hkeys(key), "corrupt"))
    assert writer.write_outcomes([make_entry(10_000, seq=2)]) == [True]
    assert [hour.segments for hour in reader.hourly("41")] == [1]


@pytest.mark.parametrize(
    ("setting", "failing_value", "default_value", "cause"),
    [("maxmemory", 1, 0, "is full"), ("min-replicas-to-write", 1, 0, "replicas")],
)
def test_write_is_atomic_when_redis_refuses_writes(
    writer, client, setting, failing_value, default_value, cause
):
    writer.write_outcomes([make_entry()])
    before, outcomes = dump_keys(client), [make_entry(), make_rejection()]
    client.config_set(setting, failing_value)
    with pytest.raises(StoreUnavailable, match=cause):
        writer.write_outcomes(outcomes)
    client.config_set(setting, default_value)
    assert dump_keys(client) == before
    assert writer.write_outcomes(outcomes) == [True, True]


def test_writer_reconnects_after_redis_is_killed(writer, redis_server):
    writer.write_outcomes([make_entry()])
    redis_server.kill()
    with pytest.raises(StoreUnavailable, match="cannot be reached"):
        writer.write_outcomes([make_entry()])
    redis_server.start()
    assert writer.write_outcomes([make_entry()]) == [True]


def test_schema_mismatch_blocks_reads_and_writes(writer, reader, client):
    client.set(KEYS.schema, 3)
    for operation in (lambda: writer.write_outcomes([make_entry()]), reader.overview):
        with pytest.raises(SchemaMismatchError, match="upgrade"):
            operation()
    assert client.keys() == [KEYS.schema]


def test_cluster_is_detected_and_written_once_across_node_restart(redis_cluster):
    settings = Settings(redis_url=redis_cluster.url)
    outcomes = [make_entry(sensor_id=f"}}{number}", seq=1) for number in range(20)] + [make_rejection()]
    with Writer(settings) as writer, Reader(settings) as reader:
        subscription = reader.live()
        next(subscription)
        assert writer.write_outcomes(outcomes[:10]) == [True] * 10
        assert json.loads(next(filter(None, subscription)))["sensor_id"].startswith("}")
        subscription.close()
        redis_cluster.nodes[1].stop()
        with pytest.raises(StoreUnavailable):
            writer.write_outcomes(outcomes)
        redis_cluster.nodes[1].start()

        def try_write():
            try:
                return writer.write_outcomes(outcomes)
            except StoreUnavailable:
                time.sleep(0.1)

        wait_until(try_write)
        writer.sweep_expired_data()
        sensor_ids = [state.latest.sensor_id for state in reader.overview()]
        assert [len(list(reader.entries(sensor_id))) for sensor_id in sensor_ids] == [1] * 20
        assert sum(hour.segments for sensor_id in sensor_ids for hour in reader.hourly(sensor_id)) == 20
        assert len(reader.rejections()) == 1


def test_sensors_beyond_limit_are_rejected_unless_configured(redis_server, reader, client):
    settings = Settings(redis_url=redis_server.url, max_sensors=3, sensors={"listed": {}})
    for sensor_ids in (["a", "b", "c", "d"], ["e", "a", "listed"]):
        with Writer(settings) as writer:
            assert all(writer.write_outcomes([make_entry(sensor_id=sensor_id) for sensor_id in sensor_ids]))
    assert reader.list_sensor_ids() == ["a", "b", "c", "listed"]
    rejections = [(rejection.sensor_id, rejection.reason) for rejection in reader.rejections()]
    assert rejections == [("e", "too_many_sensors"), ("d", "too_many_sensors")]
    assert (client.keys("sensord:{[de]}:*"), len(list(reader.entries("a")))) == ([], 2)
