"""The daemon's MQTT session: its client id, its status in Redis, backlogs, and other clients of its login."""

import json
import shutil
import subprocess
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

from sensord.cli import app
from sensord.daemon.state_directory import open_state_directory
from sensord.demo.programs import find_program
from sensord.mqtt.transient_client import LoginInUseError, TransientClient
from sensord.settings import Settings
from sensord.store.connection import RedisConnection
from sensord.store.daemons import DaemonStatus, read_daemon_statuses, write_daemon_status
from sensord.store.reader import Reader
from sensord.subscriber.delivery_journal import DeliveryJournal
from tests.support.daemon import SensorClient, make_wav, run_daemon
from tests.support.servers import run_broker, wait_until


def test_state_directory_gets_random_client_id_and_keeps_existing_one(redis_server, tmp_path):
    (tmp_path / "released").mkdir()
    (tmp_path / "released/name").write_text("sensord\n")
    client_ids = []
    for name in ("a", "b", "a", "released"):
        with open_state_directory(
            settings := Settings(state_dir=tmp_path / name, redis_url=redis_server.url)
        ):
            client_ids.append(settings.client_id)
    assert client_ids[0] == client_ids[2] != client_ids[1]
    assert (len(client_ids[0]), client_ids[3]) == (22, "sensord")


def test_status_is_not_running_after_heartbeat_timeout_and_gone_after_session_expiry(
    redis_server, monkeypatch
):
    with RedisConnection(Settings(redis_url=redis_server.url)) as connection:
        write_daemon_status(connection, DaemonStatus(name="a", client_id="secret", session_expiry_ms=120_000))
        now_ms, errors = connection.get_time_ms(), []
        for age_s in (0, 60, 180):
            monkeypatch.setattr(connection, "get_time_ms", lambda age_s=age_s: now_ms + 1000 * age_s)
            errors.append([status.error for status in read_daemon_statuses(connection)])
    assert errors == [[None], ["the daemon is not running"], []]


def test_daemon_flags_untimed_backlog_and_recovers_client_id_from_redis(broker, redis_server):
    audio = make_wav(10, rate=4000)
    with (
        run_daemon(mqtt_url=broker.url, redis_url=redis_server.url) as daemon,
        SensorClient(broker.url) as sender,
        Reader(daemon.settings) as reader,
    ):
        [status] = wait_until(lambda: [s for s in read_daemon_statuses(reader.connection) if not s.error])
        assert (status.client_id, status.model[:8]) == (daemon.settings.client_id, "starter@")
        assert status.client_id not in status.name

        # A short outage, in which one sensor queues more audio than the outage can hold.
        daemon.stop()
        assert not read_daemon_statuses(reader.connection)[0].is_running
        with closing(DeliveryJournal(daemon.state_dir / "logbook")) as journal:
            assert 0 <= time.time() - journal.caught_up_at_ms / 1000 < 300
        sender.publish_message("recent", audio)
        for _ in range(40):
            sender.publish_message("burst", audio)
        daemon.start()
        assert all("time_unknown" in entry["flags"] for entry in daemon.read_entries("burst", 40)[35:])
        assert daemon.read_entries("recent", 1)[0]["flags"] == "narrowband,time_estimated"

        # An outage of unknown length, because the state directory is lost.
        daemon.stop()
        shutil.rmtree(daemon.state_dir)
        sender.publish_message("untimed", audio)
        sender.publish_message("timed", audio, recorded_at=time.time() - 7200)
        daemon.start()
        assert daemon.read_entries("timed", 1)[0]["flags"] == "narrowband"
        assert "time_unknown" in daemon.read_entries("untimed", 1)[0]["flags"]
        assert not sum(summary.covered_s for summary in reader.hourly("untimed", None, None))
        wait_until(lambda: daemon.get_metrics()["sensord_lag_seconds"] < 60)
        sender.publish_message("untimed", audio)
        assert "time_unknown" not in daemon.read_entries("untimed", 2)[1]["flags"]


def test_doctor_and_alerts_leave_session_alone_when_broker_uses_login_as_client_id(redis_server, tmp_path):
    (passwords := tmp_path / "passwords").write_text("sensord:a\nsensor:b\nlistener:c\n")
    subprocess.run([find_program("mosquitto_passwd"), "-U", passwords], check=True, capture_output=True)
    config = {"use_username_as_clientid": "true", "allow_anonymous": "false", "password_file": passwords}
    alerts = {"mqtt_topic": "alerts", "rules": [{"name": "loud", "above_dbfs": -60}]}
    with (
        run_broker(config) as broker,
        run_daemon(
            mqtt_url=broker.url,
            redis_url=redis_server.url,
            mqtt_username="sensord",
            mqtt_password="a",
            alerts=alerts,
        ) as daemon,
        SensorClient(broker.url, mqtt_username="sensor", mqtt_password="b") as sender,
        closing(
            TransientClient(Settings(mqtt_url=broker.url, mqtt_username="listener", mqtt_password="c"))
        ) as listener,
    ):
        doctor_command, received = ["doctor", "--config", str(daemon.config), "--listen", "0.1"], []
        listener.client.on_message = lambda _client, _data, message: received.append(
            json.loads(message.payload)
        )
        listener.subscribe_filters(["alerts"])
        sender.publish_message("41", make_wav())
        assert listener.wait_until(lambda: received, 60)
        with pytest.raises(LoginInUseError):
            TransientClient(daemon.settings)
        assert "take over the daemon's session" in CliRunner().invoke(app, doctor_command).output
        assert daemon.get_metrics()["sensord_mqtt_connections_total"] == 1

        daemon.stop()
        for seq in range(20):
            sender.publish_message("42", make_wav(), seq=seq)
        CliRunner().invoke(app, doctor_command)
        daemon.start()
        assert len(daemon.read_entries("42", 20)) == 20
