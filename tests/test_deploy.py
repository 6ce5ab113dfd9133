"""The files in deploy/, exercised against real servers but outside containers."""

import os
import re
import shutil
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest
import yaml
from redis import Redis
from typer.testing import CliRunner

from sensord.cli import app
from sensord.demo import servers
from sensord.doctor.redis import MEMORY_OVERHEAD_FACTOR, estimate_retained_bytes
from sensord.domain.timezones import DAY_MS
from sensord.settings import Settings
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from tests.support.daemon import SENSORD_COMMAND, SensorClient, make_wav, run_daemon
from tests.support.entries import get_now_ms, make_entry
from tests.support.servers import DEPLOY_DIRECTORY, read_deployed_config, run_redis, wait_until

COMPOSE_SERVICES = yaml.safe_load((DEPLOY_DIRECTORY / "compose.yaml").read_text())["services"]
KUBERNETES_OBJECTS = {
    (item["kind"], item["metadata"]["name"]): item
    for item in yaml.safe_load_all((DEPLOY_DIRECTORY / "kubernetes/sensord.yaml").read_text())
}
SETTINGS_TEXTS = {
    "compose": (DEPLOY_DIRECTORY / "sensord/sensord.toml").read_text(),
    "kubernetes": KUBERNETES_OBJECTS["ConfigMap", "sensord"]["data"]["sensord.toml"],
}


def get_site_settings(deployment):
    """Return the deployment's settings, without the servers' addresses and the secrets' paths."""
    values = tomllib.loads(SETTINGS_TEXTS[deployment])
    return {key: value for key, value in values.items() if not key.endswith(("_url", "_file", "_username"))}


def get_job_pod(name):
    return KUBERNETES_OBJECTS["CronJob", name]["spec"]["jobTemplate"]["spec"]["template"]["spec"]


@pytest.mark.parametrize("deployment", SETTINGS_TEXTS)
def test_deployment_does_not_start_without_timezone(deployment, broker, redis_server, tmp_path):
    settings = get_site_settings(deployment) | {"mqtt_url": broker.url, "redis_url": redis_server.url}
    options = [f"--set={key}={value}" for key, value in (settings | {"state_dir": tmp_path}).items()]
    result = subprocess.run([*SENSORD_COMMAND, "run", *options], capture_output=True, text=True, timeout=60)
    assert (result.returncode, "requires `timezone`" in result.stderr) == (1, True)


def test_kubernetes_settings_lose_nothing_across_broker_restart(broker, redis_server):
    settings = get_site_settings("kubernetes") | {"timezone": "Europe/Oslo", "name": "secret-sensord-0"}
    assert KUBERNETES_OBJECTS["StatefulSet", "sensord"]["spec"]["replicas"] == 1
    with run_daemon(mqtt_url=broker.url, redis_url=redis_server.url, **settings) as daemon:
        daemon.stop()  # The sensors can reconnect before the daemon does.
        broker.restart()
        with SensorClient(broker.url) as sensor:
            for index in range(10):
                sensor.publish_message("41", make_wav(), segment_id=index)
        daemon.start()
        assert sorted(int(entry["segment_id"]) for entry in daemon.read_entries("41", 10)) == list(range(10))


@pytest.mark.parametrize(
    "command",
    [COMPOSE_SERVICES["archive"]["entrypoint"], get_job_pod("sensord-archive")["containers"][0]["command"]],
    ids=SETTINGS_TEXTS,
)
def test_archive_job_writes_finished_day_and_deletes_old_file(command, redis_server, tmp_path):
    with Redis.from_url(redis_server.url) as client:
        client.xadd("sensord:{41}:tags", make_entry().to_redis_fields(), f"{get_now_ms() - DAY_MS}-0")
    with Writer(Settings(redis_url=redis_server.url)) as writer:
        writer.write_outcomes([make_entry()])
    (old_path := tmp_path / "entries-2000-01-01.csv.gz").touch()
    os.utime(old_path, (0, 0))
    script = command[-1].replace("/var/lib/sensord-archive", str(tmp_path)).replace("sleep 3600", "break")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.defpath])
    environment = os.environ | {"PATH": path, "SENSORD_REDIS_URL": redis_server.url}
    subprocess.run([*command[:-1], script], env=environment, check=True, timeout=60)
    assert (old_path.exists(), len(list(tmp_path.iterdir()))) == (False, 1)


def test_retrain_jobs_mount_daemon_state_directory():
    service, pod = COMPOSE_SERVICES["retrain"], get_job_pod("sensord-retrain")
    assert "trainer retrain" in service["entrypoint"][-1]
    assert service["volumes"] == COMPOSE_SERVICES["sensord"]["volumes"]
    [claim] = KUBERNETES_OBJECTS["StatefulSet", "sensord"]["spec"]["volumeClaimTemplates"]
    assert pod["containers"][0]["command"] == ["trainer", "retrain"]
    assert pod["volumes"][0]["persistentVolumeClaim"]["claimName"] == f"{claim['metadata']['name']}-sensord-0"


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="needs redis-cli")
@pytest.mark.parametrize("includes_deployed_file", [False, True])
def test_enable_aof_keeps_existing_data_across_restart(includes_deployed_file):
    with servers.run_redis({"save": "3600 1"}) as server, Redis.from_url(server.url) as client:
        client.mset({f"other-application:{index}": "x" * 100 for index in range(10_000)})
        client.save()
        command = [DEPLOY_DIRECTORY / "redis/enable-aof.sh", "-h", server.host, "-p", str(server.port)]
        subprocess.run(command, check=True, timeout=60)
        if includes_deployed_file:
            with (server.directory / "server.conf").open("a") as file:
                file.write(f'include "{DEPLOY_DIRECTORY}/redis/redis.conf"\n')
        client.set("written-after-the-snapshot", 1)
        server.kill()
        server.start()
        client.connection_pool.disconnect()
        assert (client.dbsize(), client.info()["aof_enabled"]) == (10_001, 1)


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="needs redis-cli")
def test_enable_aof_fails_without_password():
    with servers.run_redis({"requirepass": "secret"}) as server:
        command = [DEPLOY_DIRECTORY / "redis/enable-aof.sh", "-h", server.host, "-p", str(server.port)]
        result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "NOAUTH" in result.stderr) == (1, True)


def test_deployed_redis_acl_suffices_for_daemon_and_commands(broker, tmp_path):
    rules = f"{read_deployed_config('redis/users.acl')['user']} >secret"
    with run_redis({"user": rules}) as server, Redis.from_url(server.url) as admin:
        settings = {"redis_url": server.url.replace("//", "//sensord:secret@"), "timezone": "UTC"}
        settings["alerts"] = {"rules": [{"name": "any", "above_dbfs": -90}]}
        with run_daemon(mqtt_url=broker.url, results={"enabled": True}, **settings) as daemon:
            with SensorClient(broker.url) as sensor:
                sensor.publish_message("41", make_wav(2), recorded_at=get_now_ms() / 1000 - 60, seq=1)
                sensor.publish_message("41", b"not audio")
            wait_until(lambda: admin.exists("sensord:alerts", "sensord:rejected") == 2)
            for path in ("sensors", "alerts", "history?sensor_id=41", "entries?sensor_id=41"):
                assert daemon.fetch_path(f"/api/v1/{path}")[0] == 200
            for command in (
                "doctor",
                "status",
                "retention --apply",
                "export --events --out -",
                f"export --archive {tmp_path}",
                "delete --sensor 41 --yes",
            ):
                result = CliRunner().invoke(app, [*command.split(), "--config", str(daemon.config)])
                assert result.exit_code == 0, result.output
                assert "may not run" not in result.output
            with Reader(Settings(redis_url=settings["redis_url"])) as reader, closing(reader.live()) as live:
                assert next(live) is None
            daemon.stop()
        assert admin.acl_log() == []


def test_deployed_maxmemory_holds_stated_fleet(redis_server):
    [sensor_count] = map(
        int, re.findall(r"holds (\d+) sensors", (DEPLOY_DIRECTORY / "redis/redis.conf").read_text())
    )
    required_bytes = MEMORY_OVERHEAD_FACTOR * estimate_retained_bytes(
        Settings(), sensor_count, sensor_count / 10
    )
    with Redis.from_url(redis_server.url) as client:
        assert required_bytes <= client.info()["maxmemory"] < 1.25 * required_bytes


def test_prometheus_rules_use_documented_metrics_and_are_in_guide():
    rules_text, docs = (
        (DEPLOY_DIRECTORY / "prometheus/rules.yml").read_text(),
        DEPLOY_DIRECTORY.parent / "docs",
    )
    documented_names = set(re.findall(r"sensord_\w+", (docs / "reference/metrics.md").read_text()))
    used_names = {re.sub("_(sum|count)$", "", name) for name in re.findall(r"sensord_\w+", rules_text)}
    assert used_names - documented_names == set()
    guide_alerts = re.findall(r"`(Sensord\w+)`", (docs / "guides/monitoring.md").read_text())
    assert set(re.findall(r"alert: (\w+)", rules_text)) == set(guide_alerts)


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_prometheus_rules_pass_their_unit_tests():
    subprocess.run(["promtool", "test", "rules", DEPLOY_DIRECTORY / "prometheus/rules_test.yml"], check=True)
