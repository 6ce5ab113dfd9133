import base64
import json
import shutil
import signal
import socket
import subprocess
import threading
import time
from contextlib import ExitStack

import pytest
from redis import Redis
from typer.testing import CliRunner

from sensord.cli import app
from sensord.demo import servers
from sensord.demo.programs import find_program
from sensord.model.archive import STARTER_MODEL_PATH, read_model, write_model
from tests.support.daemon import SENSORD_COMMAND, SensorClient, make_wav, run_daemon
from tests.support.servers import run_broker, run_redis, wait_until

PCM_INPUT = {"topic": "mics/{sensor_id}", "defaults": {"encoding": "pcm_s16le", "sample_rate": 32000}}


@pytest.fixture(scope="module")
def site():
    """A daemon shared by the tests that do not stop it. Each test uses distinct sensor ids."""
    with (
        run_broker() as broker,
        run_redis() as redis,
        run_daemon(mqtt_url=broker.url, redis_url=redis.url, inputs=[{}, PCM_INPUT]) as daemon,
        SensorClient(broker.url) as sender,
    ):
        yield daemon, sender


def parse_tags(entry: dict[str, str]) -> dict[str, float]:
    return {key: float(value) for key, value in entry.items() if key.startswith(("coarse.", "fine."))}


def test_run_gives_same_entry_for_wav_json_and_raw_pcm(site):
    daemon, sender = site
    audio, metadata = make_wav(), {"recorded_at": 1700000000, "latitude": 40.7, "longitude": -74}
    sender.publish_message("forms", audio, segment_id="file", **metadata)
    sender.publish_message(
        "forms", json.dumps({"audio": base64.b64encode(audio).decode(), **metadata}).encode()
    )
    sender.publish_message("mics/forms", audio[44:], segment_id="pcm", **metadata)
    wav_entry, json_entry, pcm_entry = daemon.read_entries("forms", 3)
    assert (wav_entry["segment_id"], wav_entry["recorded_at"], wav_entry["duration"]) == (
        "file",
        "1700000000000",
        "0.5",
    )
    assert (wav_entry["latitude"], wav_entry["flags"], wav_entry["laeq"]) == ("40.7", "", "")
    assert parse_tags(wav_entry)
    assert parse_tags(wav_entry) == parse_tags(json_entry) == parse_tags(pcm_entry)


def test_run_gives_same_tags_for_chunks_and_whole_segment(site):
    daemon, sender = site
    audio = make_wav(10)
    sender.publish_message("whole", audio, recorded_at=1700000000)
    # Two sensors' chunks exceed the initial in-flight window.
    for seq, start in enumerate(range(44, len(audio), 6400)):
        for topic in ("mics/chunks", "mics/other"):
            sender.publish_message(
                topic, audio[start : start + 6400], seq=seq, recorded_at=1700000000 + seq / 10
            )
    [whole], [joined] = daemon.read_entries("whole", 1), daemon.read_entries("chunks", 1)
    assert parse_tags(joined) == parse_tags(whole)
    for field in ("recorded_at", "duration", "laeq_dbfs", "flags"):
        assert joined[field] == whole[field]
    assert daemon.get_metrics()["sensord_chunks_unprotected_total"] == 0


def test_run_rejects_invalid_messages_and_continues(site):
    daemon, sender = site
    sender.publish_message("bad", b"not audio")
    sender.publish_message("bad", make_wav(), sensor_id="other")
    sender.publish_message("bad", make_wav())
    assert len(daemon.read_entries("bad", 1)) == 1
    reasons = [
        (rejection["topic"], rejection["reason"])
        for rejection in daemon.read_rejections()
        if rejection["sensor_id"] == "bad"
    ]
    assert reasons == [("sensors/bad/audio", "undecodable"), ("sensors/bad/audio", "sensor_mismatch")]
    wait_until(lambda: 'sensord_rejected_total{reason="undecodable"} 1' in daemon.fetch_path("/metrics")[1])


def test_run_deduplicates_only_identifiable_segments(site):
    daemon, sender = site
    for audio, metadata in (
        [(make_wav(), {"seq": 1})] * 2 + [(make_wav(seed=1), {"seq": 1})] + [(make_wav(), {})] * 2
    ):
        sender.publish_message("repeats", audio, **metadata)
    sender.publish_message("repeats", make_wav(), segment_id="last")
    ids = [entry["segment_id"] for entry in daemon.read_entries("repeats", 5)]
    assert (len(ids), len(set(ids)), ids[-1]) == (5, 4, "last")


def test_run_future_timestamp_does_not_block_latest_entry(site):
    daemon, sender = site
    sender.publish_message("clock", make_wav(), recorded_at="2099-01-01T00:00:00Z")
    assert daemon.read_entries("clock", 1)[0]["flags"] == "clock"
    sender.publish_message("clock", make_wav(), recorded_at=time.time(), segment_id="now")
    sender.publish_message("clock", make_wav(), recorded_at=int(yesterday_s := time.time() - 86400))
    assert daemon.read_entries("clock", 3)[2]["recorded_at"] == f"{int(yesterday_s)}000"
    with Redis.from_url(daemon.settings.redis_url) as redis:
        assert redis.hget("sensord:{clock}:latest", "segment_id") == b"now"


def test_run_escapes_special_characters_in_sensor_ids(site):
    daemon, sender = site
    ids = ["café 1", "a:b", "a}:tags", "{a}", "%7Ba%7D", "<b>x", "=1-1", "%s"]
    for sensor_id in ids:
        sender.publish_message(sensor_id, make_wav())
    assert [[entry["sensor_id"] for entry in daemon.read_entries(sensor_id, 1)] for sensor_id in ids] == [
        [sensor_id] for sensor_id in ids
    ]


def test_run_reloads_settings_and_ignores_invalid_file(site):
    daemon, sender = site
    daemon.update_settings(
        sensors={"moved": {"latitude": 59.9, "longitude": 10.7, "calibration_db": 120}}, workers=7
    )
    daemon.wait_for_log("a restart is needed to change workers")
    daemon.update_settings(sensors={"moved": {"latitude": "north"}})
    daemon.send_signal(signal.SIGHUP)
    daemon.wait_for_log("cannot reload the settings: invalid settings: sensors.moved.latitude")
    daemon.update_settings(sensors={"moved": {"latitude": 59.9, "longitude": 10.7, "calibration_db": 120}})
    sender.publish_message("moved", make_wav())
    (entry,) = daemon.read_entries("moved", 1)
    assert entry["latitude"] == "59.9"
    assert float(entry["laeq"]) == pytest.approx(float(entry["laeq_dbfs"]) + 120)


def test_run_rejects_locked_state_directory(site):
    second = subprocess.run(
        [*SENSORD_COMMAND, "run", "--config", site[0].config], capture_output=True, text=True
    )
    assert (second.returncode, second.stderr.count("\n")) == (1, 1)
    assert "its own --state-dir" in second.stderr


def test_run_starts_before_services_notifies_systemd_and_stops_cleanly(broker, redis_server, tmp_path):
    broker.stop()
    redis_server.stop()
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(f"\0sensord-test-{broker.port}")
        systemd.settimeout(60)
        env = {"NOTIFY_SOCKET": f"@sensord-test-{broker.port}"}
        with run_daemon(ready=False, env=env, mqtt_url=broker.url, redis_url=redis_server.url) as daemon:
            assert systemd.recv(1000) == b"READY=1"
            assert systemd.recv(1000).startswith(b"WATCHDOG=1\nSTATUS=no")
            assert (daemon.fetch_path("/healthz")[0], daemon.fetch_path("/readyz")[0]) == (200, 503)
            broker.start()
            redis_server.start()
            daemon.wait_until_ready()
            with SensorClient(broker.url) as sender:
                for seq in range(100):
                    sender.publish_message("41", make_wav(), seq=seq, segment_id=seq)
                    if seq == 50:
                        daemon.restart()
            assert [entry["segment_id"] for entry in daemon.read_entries("41", 100)] == [
                str(n) for n in range(100)
            ]
            daemon.wait_until_ready()
            assert daemon.get_metrics()["sensord_duplicates_total"] == 0
            systemd.setblocking(False)
            with pytest.raises(BlockingIOError):
                list(iter(lambda: systemd.recv(1000), None))
            systemd.settimeout(60)
            daemon.stop()
            wait_until(lambda: systemd.recv(1000) == b"STOPPING=1")
            assert "stopped after" in daemon.read_log()
            assert "Traceback" not in daemon.read_log()


def test_run_reloads_models_under_load_without_loss_or_duplicates(broker, redis_server, tmp_path):
    model_path, contents = (
        shutil.copy(STARTER_MODEL_PATH, tmp_path / "model.zip"),
        read_model(STARTER_MODEL_PATH),
    )

    def replace_model(name: str) -> None:
        write_model(model_path, contents.manifest.model_copy(update={"name": name}), contents.files)

    with (
        run_daemon(mqtt_url=broker.url, redis_url=redis_server.url, model=model_path) as daemon,
        SensorClient(broker.url) as sender,
    ):
        sent_ids, stop_event, audio = [], threading.Event(), make_wav()

        def publish_until_stopped() -> None:
            while not stop_event.wait(0.005):
                sender.publish_message("41", audio, segment_id=len(sent_ids))
                sent_ids.append(str(len(sent_ids)))

        def wait_for_model(name: str) -> None:
            wait_until(
                lambda: daemon.read_entries("41", len(sent_ids) + 5)[-1]["model"].startswith(f"{name}@")
            )

        (load_thread := threading.Thread(target=publish_until_stopped)).start()
        try:
            wait_for_model(contents.manifest.name)
            replace_model("second")
            wait_for_model("second")
            model_path.write_bytes(STARTER_MODEL_PATH.read_bytes()[:-100])
            daemon.wait_for_log("is corrupt")
            write_model(
                model_path, contents.manifest.model_copy(update={"format_version": 2}), contents.files
            )
            daemon.wait_for_log("has model format 2")
            wait_for_model("second")
            assert daemon.get_metrics()["sensord_model_refused"] == 1
            replace_model("third")
            daemon.send_signal(signal.SIGHUP)
            wait_for_model("third")
        finally:
            stop_event.set()
            load_thread.join()
        entries = daemon.read_entries("41", len(sent_ids))
    assert [entry["segment_id"] for entry in entries] == sent_ids
    assert {entry["model"].partition("@")[0] for entry in entries} == {
        contents.manifest.name,
        "second",
        "third",
    }


def test_run_uses_verified_tls_and_redacts_secrets(tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl to create certificates")
    for name in ("site", "untrusted"):
        command = (
            f"openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN={name} "
            f"-addext subjectAltName=IP:127.0.0.1 -keyout {name}.key -out {name}.crt"
        )
        subprocess.run(command.split(), cwd=tmp_path, check=True, capture_output=True)
    cert, key, passwords = tmp_path / "site.crt", tmp_path / "site.key", tmp_path / "passwords"
    subprocess.run([find_program("mosquitto_passwd"), "-c", "-b", passwords, "me", "hunter2"], check=True)
    (tmp_path / "secret").write_text("hunter2\n")
    broker_config = {"cafile": cert, "certfile": cert, "keyfile": key, "require_certificate": "true"}
    redis_config = {
        "tls-ca-cert-file": cert,
        "tls-cert-file": cert,
        "tls-key-file": key,
        "requirepass": "hunter2",
    }
    with ExitStack() as stack:
        broker = stack.enter_context(
            run_broker(broker_config | {"allow_anonymous": "false", "password_file": passwords})
        )
        redis = stack.enter_context(run_redis(redis_config, tls=True))
        url = broker.url.replace("mqtt://", "mqtts://me:hunter2@")
        mqtt = {"mqtt_ca_file": cert, "mqtt_cert_file": cert, "mqtt_key_file": key}
        store = {"redis_url": redis.url, "redis_password_file": tmp_path / "secret"}
        store |= {name.replace("mqtt", "redis"): path for name, path in mqtt.items()}
        shutil.copy(tmp_path / "untrusted.crt", trusted := tmp_path / "trusted.crt")
        daemon = stack.enter_context(
            run_daemon(
                ready=False, mqtt_url=url, log_level="debug", **mqtt | {"mqtt_ca_file": trusted}, **store
            )
        )
        daemon.wait_for_log("certificate verify failed")
        readiness_body = daemon.fetch_path("/readyz")[1]
        shutil.copy(cert, trusted)  # Renewed certificates take effect on the next connection.
        daemon.wait_until_ready()
        stack.enter_context(SensorClient(url, **mqtt)).publish_message("41", make_wav(10))
        assert daemon.read_entries("41", 1)[0]["duration"] == "10.0"
        assert "hunter2" not in readiness_body + daemon.read_log() + daemon.fetch_path("/metrics")[1]


@pytest.mark.skipif(not shutil.which("mosquitto_pub"), reason="needs mosquitto_pub")
def test_run_matches_tag_command_on_real_clips(shared, redis_server):
    assert {member.cpu_precision for member in read_model(STARTER_MODEL_PATH).manifest.members} == {"int8"}
    output = CliRunner().invoke(app, ["tag", str(shared / "data/sonyc"), "--json", "--device", "cpu"]).stdout
    results = [json.loads(line) for line in output.splitlines()]
    with (
        servers.run_mosquitto() as broker,
        run_daemon(mqtt_url=broker.url, redis_url=redis_server.url, device="cpu") as daemon,
    ):
        command = f"mosquitto_pub -h {broker.host} -p {broker.port} -t sensors/41/audio -q 1".split()
        for result in results:
            subprocess.run([*command, "-f", result["file"]], check=True)
        entries = daemon.read_entries("41", 148)
    assert len(entries) == len(results) == 148
    for entry, result in zip(entries, results, strict=True):
        assert parse_tags(entry) == {
            f"{level}.{tag}": p for level in ("coarse", "fine") for tag, p in result[level].items()
        }
        assert (entry["model"], float(entry["laeq_dbfs"])) == (result["model"], result["laeq_dbfs"])
