import signal
import subprocess
import sys

import psutil
import pytest
from redis import Redis

from sensord.demo import servers
from tests.support.chunks import run_chunks_with_kills
from tests.support.daemon import SENSORD_COMMAND, SensorClient, make_wav, run_daemon
from tests.support.faults import run_cluster_failover, run_with_faults
from tests.support.servers import wait_until

# Successive deliveries of one payload abort the process, raise in a worker, and hang a worker.
FAULT_INJECTION_SCRIPT = """
import os, pathlib, time
from sensord.cli import app
from sensord.daemon import pipeline
from sensord.settings import Settings

def decode(data, pcm, decode=pipeline.decode):
    if data == b"poison":
        with pathlib.Path("attempts").open("a") as attempts:
            attempt = attempts.tell()
            attempts.write("x")
        if attempt == 0:
            os._exit(139)
        if attempt == 1:
            raise MemoryError
        time.sleep(1000)
    return decode(data, pcm)

pipeline.decode = decode
Settings.stuck_s = property(lambda _: 3)  # Below the schema's minimum of 30 s.
app()
"""


def test_daemon_delivers_exactly_once_through_crashes_and_outages():
    audit = run_with_faults(None, 900, kills=2, broker_restarts=1, redis_outages=2, disconnects=1)
    assert (audit.segment_count, audit.timed_count, audit.summarized_count) == (900, 720, 720)
    assert audit.lost_count == audit.duplicate_count == 0


def test_daemon_joins_chunks_exactly_once_through_kills():
    audit = run_chunks_with_kills(sensor_count=3, segments_per_sensor=3, kill_count=1)
    assert (audit.lost_count, audit.doubled_count, audit.segment_count) == (0, 0, 9)


def test_group_on_cluster_survives_killed_and_drained_members():
    audit, member_counts = run_cluster_failover(None, 600)
    assert (audit.segment_count, audit.timed_count, audit.summarized_count) == (600, 480, 480)
    assert audit.lost_count == audit.duplicate_count == 0
    assert all(member_counts)


def test_daemon_buffers_in_outbox_and_stops_acknowledging_when_full(redis_server):
    audio = make_wav(0.1, rate=8000)
    with (
        servers.run_mosquitto({"max_queued_messages": 20}) as broker,
        run_daemon(mqtt_url=broker.url, redis_url=redis_server.url, outbox_mb=0.3) as daemon,
        SensorClient(broker.url) as sender,
    ):
        redis_server.stop()
        sent_count = 0
        while not (metrics := daemon.get_metrics())["sensord_outbox_full"]:
            if metrics["sensord_outbox_results"] == sent_count:
                for seq in range(sent_count, sent_count := sent_count + 15):
                    sender.publish_message("41", audio, segment_id=seq)
        assert sent_count > 100
        status, reason = daemon.fetch_path("/readyz")
        assert (status, "outbox" in reason, daemon.fetch_path("/healthz")[0]) == (503, True, 200)
        redis_server.start()
        assert [int(entry["segment_id"]) for entry in daemon.read_entries("41", sent_count)] == list(
            range(sent_count)
        )
        daemon.wait_until_ready()


def test_daemon_rejects_poison_message_after_three_crashes(broker, redis_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = [sys.executable, "-c", FAULT_INJECTION_SCRIPT]
    with (
        run_daemon(program=program, mqtt_url=broker.url, redis_url=redis_server.url) as daemon,
        SensorClient(broker.url) as sender,
    ):
        for payload in (make_wav(seed=1), b"poison", make_wav(seed=2), make_wav(seed=3)):
            sender.publish_message("41", payload)
        for expected_log in ("", "crashed with MemoryError", "is hung"):
            wait_until(lambda: daemon.pid is None)
            assert expected_log in daemon.read_log()
            daemon.start()
        assert len(daemon.read_entries("41", 3)) == 3
        assert [rejection["reason"] for rejection in daemon.read_rejections()] == ["crashed"]


def test_drain_command_drains_stopped_daemon(broker, redis_server):
    with run_daemon(mqtt_url=broker.url, redis_url=redis_server.url, name="a", group="g") as daemon:
        daemon.stop()
        with SensorClient(broker.url) as sender:
            for seq in range(10):
                sender.publish_message("41", make_wav(), seq=seq)
        command = [*SENSORD_COMMAND, "drain", "--config", daemon.config]
        assert (
            "belongs to a" in subprocess.run([*command, "--name", "b"], capture_output=True, text=True).stderr
        )
        subprocess.run(command, check=True, capture_output=True, timeout=120)
        assert "no session named a" in subprocess.run(command, capture_output=True, text=True).stderr
    with Redis.from_url(redis_server.url) as redis:
        assert redis.xlen("sensord:{41}:tags") == 10


def test_daemon_skips_oversized_message_in_constant_memory(redis_server):
    with (
        servers.run_mosquitto({"max_packet_size": 200_000_000}) as broker,
        run_daemon(mqtt_url=broker.url, redis_url=redis_server.url) as daemon,
        SensorClient(broker.url) as sender,
    ):
        process = psutil.Process(daemon.pid)
        rss_samples = [process.memory_info().rss]
        sender.publish_message("41", bytes(97_000_000))
        wait_until(lambda: rss_samples.append(process.memory_info().rss) or daemon.read_rejections())
        assert daemon.read_rejections()[0]["reason"] == "too_large"
    assert max(rss_samples) - rss_samples[0] < 30e6


def test_daemon_exits_when_background_thread_crashes(broker, redis_server):
    script = (
        "from sensord.capture.service import CaptureService; CaptureService.run = lambda *_: 1 / 0; "
        "from sensord.cli import app; app()"
    )
    program = [sys.executable, "-c", script]
    with run_daemon(ready=False, program=program, mqtt_url=broker.url, redis_url=redis_server.url) as daemon:
        wait_until(lambda: daemon.pid is None)
        assert "thread capture crashed with ZeroDivisionError" in daemon.read_log()


def test_daemon_moves_backlog_to_worker_processes_that_end_with_it(broker, redis_server):
    with (
        run_daemon(
            mqtt_url=broker.url, redis_url=redis_server.url, workers=5, capture={"enabled": True}
        ) as daemon,
        SensorClient(broker.url) as sender,
    ):

        def send_backlog(sensor_id: str) -> list[dict[str, str]]:
            daemon.send_signal(signal.SIGSTOP)
            for seq in range(100):
                sender.publish_message(sensor_id, make_wav(1, seq), recorded_at=1_750_000_000 + seq)
            daemon.send_signal(signal.SIGCONT)
            return daemon.read_entries(sensor_id, 100)

        in_process = send_backlog("a")
        daemon.wait_for_log("worker processes for a backlog")
        children = psutil.Process(daemon.pid).children()
        for child in children:
            child.terminate()  # As systemd does. The daemon decides when they end.
        daemon.update_settings(sensors={"b": {"calibration_db": 100}})
        daemon.wait_for_log("sensors changed")
        initial_cpu_s = sum(child.cpu_times().user for child in children)
        in_children = send_backlog("b")
        assert sum(child.cpu_times().user for child in children) > initial_cpu_s
        daemon.kill()
        wait_until(lambda: all(map(has_exited, children)))
    assert children
    for first, second in zip(in_process, in_children, strict=True):
        assert (first["coarse.engine"], first["laeq_dbfs"]) == (second["coarse.engine"], second["laeq_dbfs"])
        assert float(second["laeq"]) == pytest.approx(float(second["laeq_dbfs"]) + 100)


def has_exited(process: psutil.Process) -> bool:
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
