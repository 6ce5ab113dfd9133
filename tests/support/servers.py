"""Real servers for tests and benchmarks, run from the settings in deploy/."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import pytest
from redis import Redis

from sensord.demo import servers
from sensord.demo.programs import find_program
from sensord.demo.servers import Server, ServerConfig

DEPLOY_DIRECTORY = Path(__file__).parents[2] / "deploy"
CLUSTER_SLOTS = 16384
T = TypeVar("T")


def wait_until(condition: Callable[[], T], timeout_s: float = 60) -> T:
    """Poll `condition` until it returns a truthy value, and return that value."""
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {timeout_s} s: {condition}")
        time.sleep(0.02)
    return result


def read_deployed_config(*files: str) -> dict[str, object]:
    """Read settings files under deploy/."""
    lines = (line for file in files for line in (DEPLOY_DIRECTORY / file).read_text().splitlines())
    return dict(line.split(" ", 1) for line in lines if line and not line.startswith("#"))


def run_broker(config: ServerConfig | None = None) -> AbstractContextManager[Server]:
    """Run Mosquitto with the deployed queue settings, for anonymous clients."""
    return servers.run_mosquitto({**read_deployed_config("mosquitto/sensord.conf"), **(config or {})})


@contextmanager
def run_secure_broker(
    directory: Path, *sensors: str
) -> Iterator[tuple[Server, Callable[[str], dict[str, str]]]]:
    """Run Mosquitto with the deployed TLS, passwords and ACLs. Also yield a getter of a user's settings."""
    path = os.pathsep.join([str(Path(find_program("openssl")).parent), os.defpath])
    subprocess.run(
        [DEPLOY_DIRECTORY / "make-secrets.sh", servers.HOST, *sensors],
        cwd=directory,
        env={"PATH": path},
        check=True,
    )
    secrets = directory / "secrets"
    passwords = dict(line.split(":") for line in (secrets / "passwords").read_text().splitlines())
    subprocess.run([find_program("mosquitto_passwd"), "-U", secrets / "passwords"], check=True)
    paths = {
        "certfile": secrets / "server.crt",
        "keyfile": secrets / "server.key",
        "password_file": secrets / "passwords",
        "acl_file": DEPLOY_DIRECTORY / "mosquitto/acl",
        "include_dir": None,
    }
    with run_broker(read_deployed_config("mosquitto/mosquitto.conf") | paths) as broker:
        common_settings = {
            "mqtt_url": f"mqtts://{broker.host}:{broker.port}",
            "mqtt_ca_file": str(secrets / "ca.crt"),
        }
        yield broker, lambda user: common_settings | {"mqtt_username": user, "mqtt_password": passwords[user]}


def run_redis(config: ServerConfig | None = None, *, tls: bool = False) -> AbstractContextManager[Server]:
    """Run Redis with the deployed settings."""
    return servers.run_redis({**read_deployed_config("redis/redis.conf"), **(config or {})}, tls=tls)


@contextmanager
def run_sentinel(service: str, primary: Server, password: str) -> Iterator[Server]:
    """Run one Sentinel that fails over quickly, and wait until it has found a replica of `primary`."""
    program, port = find_program("redis-server", "valkey-server"), servers.find_free_port()
    with tempfile.TemporaryDirectory(prefix="sensord-sentinel-") as directory:
        (path := Path(directory, "sentinel.conf")).write_text(
            f"bind {servers.HOST}\nport {port}\ndir {directory}\n"
            f"sentinel monitor {service} {primary.host} {primary.port} 1\n"
            f"sentinel auth-pass {service} {password}\n"
            f"sentinel down-after-milliseconds {service} 1000\n"
        )
        command, url = [program, str(path), "--sentinel"], f"redis://{servers.HOST}:{port}"
        sentinel = Server(command, Path(directory), port, url, "+slave")
        try:
            sentinel.start()
            yield sentinel
        finally:
            sentinel.kill()


@dataclass(frozen=True)
class Cluster:
    nodes: list[Server]

    @property
    def url(self) -> str:
        return self.nodes[0].url

    def wait_until_ready(self) -> None:
        """Wait until every node reports cluster_state ok, such as after a node restart."""

        def is_ready(node: Server) -> bool:
            with Redis.from_url(node.url) as client:
                return client.cluster("INFO")["cluster_state"] == "ok"

        wait_until(lambda: all(map(is_ready, self.nodes)))


@contextmanager
def run_redis_cluster(size: int = 3) -> Iterator[Cluster]:
    """Run a Redis Cluster of primaries that share the slots evenly."""
    with ExitStack() as stack:
        nodes, addresses = [], []
        for index in range(size):
            bus_port = servers.find_free_port()
            node = stack.enter_context(run_redis({"cluster-enabled": "yes", "cluster-port": bus_port}))
            first, end = (CLUSTER_SLOTS * boundary // size for boundary in (index, index + 1))
            with Redis.from_url(node.url) as client:
                client.execute_command("CLUSTER", "SET-CONFIG-EPOCH", index + 1)
                client.execute_command("CLUSTER", "ADDSLOTSRANGE", first, end - 1)
                for address in addresses:
                    client.execute_command("CLUSTER", "MEET", *address)
            nodes.append(node)
            addresses.append((node.host, node.port, bus_port))
        cluster = Cluster(nodes)
        cluster.wait_until_ready()
        yield cluster


@pytest.fixture
def broker() -> Iterator[Server]:
    with run_broker() as server:
        yield server


@pytest.fixture
def redis_server() -> Iterator[Server]:
    with run_redis() as server:
        yield server


@pytest.fixture
def redis_cluster() -> Iterator[Cluster]:
    with run_redis_cluster() as cluster:
        yield cluster
