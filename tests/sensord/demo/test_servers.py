import socket
import subprocess
import sys

import pytest
from redis import Redis, RedisCluster

from sensord.demo import programs, servers
from sensord.util.errors import SensordError
from tests.support.servers import wait_until


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((servers.HOST, port)) == 0


def test_broker_restarts_on_same_port(broker):
    broker.stop()
    assert not is_listening(broker.port)
    broker.start()
    assert is_listening(broker.port)


def test_deployed_redis_config_persists_data_across_sigkill(redis_server):
    with Redis.from_url(redis_server.url) as client:
        client.set("kept", 1)
    redis_server.kill()
    redis_server.start()
    with Redis.from_url(redis_server.url) as client:
        assert client.get("kept") == b"1"


def test_redis_cluster_shards_keys_over_three_nodes(redis_cluster):
    with RedisCluster.from_url(redis_cluster.url) as client:
        assert all(client.set(f"key{n}", n) for n in range(20))
        assert len({client.get_node_from_key(f"key{n}").port for n in range(20)}) == 3


def test_server_start_failure_includes_log_tail():
    with pytest.raises(SensordError, match="no_such_line"), servers.run_mosquitto({"no_such_line": 1}):
        pass


def test_servers_terminate_when_parent_is_killed(tmp_path):
    script = (
        "from sensord.demo import servers\n"
        "with servers.run_mosquitto() as broker, servers.run_redis() as redis:\n"
        "    print(broker.port, redis.port, flush=True)\n"
        "    input()\n"
    )
    command = ["env", f"TMPDIR={tmp_path}", sys.executable, "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        ports = [int(port) for port in parent.stdout.readline().split()]
        assert [is_listening(port) for port in ports] == [True, True]
        parent.kill()
    assert wait_until(lambda: not any(map(is_listening, ports)))


def test_find_program_error_names_demo_extra(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(SensordError, match="`demo` extra"):
        programs.find_program("no-such-server")
