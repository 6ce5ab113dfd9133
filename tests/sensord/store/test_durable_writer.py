import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from sensord.store import durable_writer
from sensord.store.connection import SchemaMismatchError
from sensord.store.durable_writer import DurableWriter
from tests.support.entries import get_now_ms, make_entry, make_rejection
from tests.support.servers import wait_until


@contextmanager
def run_durable_writer(settings):
    stop_event = threading.Event()
    with closing(DurableWriter(settings)) as writer, ThreadPoolExecutor(1) as pool:
        writer.open()
        future = pool.submit(writer.run, stop_event, lambda: None)
        try:
            yield writer
        finally:
            stop_event.set()
            future.result()


def test_durable_writer_bypasses_outbox_while_redis_is_available(settings, reader):
    with run_durable_writer(settings) as writer:
        writer.write_outcomes([entry := make_entry(), entry])
        assert (writer.written_count, writer.duplicate_count, writer.redis_error) == (1, 1, None)
        assert not (settings.state_dir / "outbox").exists()


def test_durable_writer_replays_once_and_in_order_after_redis_is_full(settings, client):
    entries = [make_entry(segment_id=str(number)) for number in range(600)]
    with run_durable_writer(settings) as writer:
        writer.write_outcomes(entries[:10])
        client.config_set("maxmemory", 1)
        writer.write_outcomes(entries[5:300])
        assert (writer.backlog_count, "is full" in writer.redis_error) == (295, True)
        client.config_set("maxmemory", 0)
        writer.write_outcomes(entries[300:])
        wait_until(lambda: not writer.backlog_count)
        assert writer.redis_error is None
    assert [row["segment_id"] for _, row in client.xrange("sensord:{41}:tags")] == list(map(str, range(600)))


def test_durable_writer_replays_outbox_after_restart(settings, redis_server, reader):
    redis_server.stop()
    with run_durable_writer(settings) as writer:
        writer.write_outcomes([make_entry(), make_rejection()])
    redis_server.start()
    with run_durable_writer(settings):
        pass
    assert len(list(reader.entries("41"))) == len(reader.rejections()) == 1


def test_durable_writer_open_raises_on_schema_mismatch(settings, client):
    client.set("sensord:schema", 99)
    with pytest.raises(SchemaMismatchError):
        DurableWriter(settings).open()


def test_durable_writer_sweep_frees_memory_in_full_redis(settings, client):
    for index in range(100):
        client.xadd(
            "sensord:{old}:tags", {"filler": "x" * 50_000}, id=f"{get_now_ms() - 4 * 86_400_000}-{index}"
        )
    client.zadd("sensord:sensors", {"old": get_now_ms()})
    client.config_set("maxmemory", client.info("memory")["used_memory"] - 2_000_000)
    with run_durable_writer(settings) as writer:
        writer.write_outcomes([make_entry()])
        wait_until(lambda: client.xlen("sensord:{41}:tags"))
    assert client.xlen("sensord:{old}:tags") == 0


def test_durable_writer_reports_flush_and_restores_schema_and_retention(settings, client, monkeypatch):
    monkeypatch.setattr(durable_writer, "MONITOR_INTERVAL_S", 0)
    client.hset("sensord:retention", mapping={"entry_days": 10**10, "summary_days": 10**11})
    with run_durable_writer(settings) as writer:
        assert writer.get_warnings() == []
        client.flushall()
        wait_until(lambda: client.hget("sensord:retention", "entry_days") == str(10**10))
        assert client.exists("sensord:schema")
        assert (writer.flush_detector.flush_count, "was flushed" in writer.get_warnings()[0]) == (1, True)
