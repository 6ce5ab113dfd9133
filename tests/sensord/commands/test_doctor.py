import pytest
from redis import Redis
from typer.testing import CliRunner

from sensord.cli import app
from sensord.daemon.state_directory import save_client_id
from sensord.demo import servers
from sensord.settings import Settings
from tests.support.servers import run_redis, run_secure_broker


@pytest.fixture
def run_doctor(broker, redis_server, tmp_path):
    def invoke_doctor(*flags, **overrides):
        settings = {
            "mqtt_url": broker.url,
            "redis_url": redis_server.url,
            "state_dir": tmp_path / "state",
            "http": f"{servers.HOST}:{servers.find_free_port()}",
            "timezone": "Europe/Paris",
            "device": "cpu",
            "outbox_mb": 1,
        } | overrides
        return CliRunner().invoke(app, ["doctor", *flags, *(f"--set={k}={v}" for k, v in settings.items())])

    return invoke_doctor


def test_doctor_passes_deployed_configuration(run_doctor, tmp_path):
    with run_secure_broker(tmp_path) as (_, get_user_settings):
        result = run_doctor(**get_user_settings("sensord"), name=(tmp_path / "secrets/name").read_text())
    assert (result.exit_code, result.output.splitlines()[-1]) == (0, "Failures: 0. Warnings: 0."), (
        result.output
    )
    assert not (tmp_path / "state").exists()


def test_doctor_reports_remedy_for_each_failure(run_doctor, broker, redis_server, tmp_path):
    broker.stop()
    redis_server.stop()
    (file := tmp_path / "file").write_text("not a model, nor a directory")
    result = run_doctor(model=file, state_dir=file / "state")
    lines = result.output.splitlines()
    remedies = {line.split()[1]: lines[i + 1] for i, line in enumerate(lines) if line.startswith("fail")}
    assert (result.exit_code, list(remedies)) == (1, ["state", "model", "broker", "redis"])
    assert all("-> " in remedy for remedy in remedies.values())


def test_doctor_warns_about_lossy_server_configuration(run_doctor):
    with (
        servers.run_mosquitto({"max_packet_size": 2_000_000}) as limited_broker,
        servers.run_redis({"maxmemory": "30mb", "maxmemory-policy": "allkeys-lru"}) as evicting_redis,
    ):
        result = run_doctor(
            mqtt_url=limited_broker.url, redis_url=evicting_redis.url, sensors='{"1": {}, "2": {}}'
        )
    assert result.exit_code == 0
    for expected in ("over 2.0 MB", "enable-aof.sh", "noeviction", "2 sensors: about 279.5 MB"):
        assert expected in result.output


def test_doctor_fails_when_redis_is_out_of_memory(run_doctor, redis_server):
    with Redis.from_url(redis_server.url) as client:
        client.config_set("maxmemory", 1)
    result = run_doctor()
    assert (result.exit_code, "is full" in result.output) == (1, True)


def test_doctor_checks_every_cluster_node(run_doctor, redis_cluster):
    with Redis.from_url(redis_cluster.nodes[2].url) as client:
        client.config_set("maxmemory-policy", "volatile-lru")
    output = run_doctor(redis_url=redis_cluster.url).output
    assert all(f":{node.port} uses" in output for node in redis_cluster.nodes)
    assert (output.count("evicts results"), "Failures: 0" in output) == (1, True)


def test_doctor_names_wrong_password_setting_without_its_value(run_doctor, tmp_path):
    with (
        run_secure_broker(tmp_path) as (_, get_user_settings),
        run_redis({"requirepass": "right"}) as protected_redis,
    ):
        url = protected_redis.url.replace("//", "//:hunter2@")
        output = run_doctor(
            **get_user_settings("sensord") | {"mqtt_password": "hunter2"}, redis_url=url
        ).output
    assert "mqtt_password" in output
    assert "redis_password" in output
    assert "hunter2" not in output


def test_doctor_warns_about_rule_with_unknown_tag(run_doctor):
    assert "no tag 'jakhammer'" in run_doctor(alerts='{"rules": [{"name": "x", "tag": "jakhammer"}]}').output


def test_doctor_listen_reports_topic_filter_when_no_message_arrives(run_doctor, tmp_path):
    save_client_id(Settings(state_dir=tmp_path / "state"))
    assert "no messages on sensors/+/audio" in run_doctor("--listen", "0.1").output


def test_doctor_listen_fails_before_first_daemon_run(run_doctor):
    result = run_doctor("--listen", "0.1")
    assert (result.exit_code, "start `sensord run` once" in result.output) == (1, True)


def test_doctor_warns_if_acl_denies_info_or_shorter_retention_is_unapplied(run_doctor, redis_server):
    with Redis.from_url(redis_server.url) as client:
        client.execute_command("ACL", "SETUSER", "me", "on", ">pw", "~sensord:*", "+@all", "-@dangerous")
        client.hset("sensord:retention", "entry_days", 3 * 86_400_000)
    result = run_doctor(redis_username="me", redis_password="pw", entry_days=1)
    assert result.exit_code == 0, result.output
    assert ("+info" in result.output, "sensord retention --apply" in result.output) == (True, True)
