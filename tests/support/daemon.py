"""A daemon subprocess and an MQTT sensor client, for end-to-end tests and benchmarks."""

import json
import os
import signal
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import tomli_w
from paho.mqtt.client import MQTTMessageInfo
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from prometheus_client.parser import text_string_to_metric_families

from sensord.demo.servers import HOST, ChildProcess, find_free_port
from sensord.mqtt.client import create_client, get_broker_address
from sensord.settings import Settings, load_settings
from sensord.store.connection import RedisConnection
from tests.support.servers import wait_until
from tests.support.sounds import encode_audio, make_noise

SENSORD_COMMAND = (sys.executable, "-m", "sensord")


def make_wav(seconds: float = 0.5, seed: int = 0, rate: int = 32_000) -> bytes:
    """Return noise as a 16-bit WAV file."""
    return encode_audio(make_noise(seconds, rate, seed=seed), rate, subtype="PCM_16")


class DaemonProcess(ChildProcess):
    """`sensord run` on a settings file. `start`, `stop` (SIGTERM), `kill` and `restart` keep its state."""

    def __init__(self, directory: Path, program: Sequence[str], env: Mapping[str, str], **settings: object):
        self.config, self.state_dir, self.port = (
            directory / "sensord.toml",
            directory / "state",
            find_free_port(),
        )
        self.url = f"http://{HOST}:{self.port}"
        self._values: dict[str, object] = {"state_dir": self.state_dir, "http": f"{HOST}:{self.port}"}
        self.update_settings(**settings)
        self.state_dir = self.settings.state_dir
        super().__init__(
            [*program, "run", "--config", str(self.config)], directory / "daemon.log", {**os.environ, **env}
        )

    @property
    def settings(self) -> Settings:
        return load_settings(self.config)

    def update_settings(self, **settings: object) -> None:
        """Change the settings file. None removes a key."""
        self._values = {key: value for key, value in (self._values | settings).items() if value is not None}
        values = json.loads(json.dumps(self._values, default=str))  # Converts paths to strings.
        self.config.write_text(tomli_w.dumps(values), "utf-8")

    def fetch_path(self, path: str) -> tuple[int, str]:
        """Return the HTTP status and body, or (0, "") if the request fails."""
        connection = HTTPConnection(HOST, self.port, timeout=30)
        token = self._values.get("http_token")
        try:
            connection.request("GET", path, headers={"Authorization": f"Bearer {token}"} if token else {})
            response = connection.getresponse()
            return response.status, response.read().decode()
        except (OSError, HTTPException):
            return 0, ""
        finally:
            connection.close()

    def wait_until_ready(self) -> None:
        wait_until(lambda: self.pid is None or self.fetch_path("/readyz")[0] == 200, 120)
        assert self.pid, f"the daemon exited: {self.read_log()}"

    def wait_for_log(self, text: str) -> None:
        wait_until(lambda: text in self.read_log() or self.pid is None, 120)
        assert text in self.read_log(), self.read_log()

    def read_log(self) -> str:
        """Return the log since the last start."""
        return self.log_path.read_text(errors="replace")

    def send_signal(self, signal_number: signal.Signals) -> None:
        os.kill(self.pid, signal_number)

    def get_metrics(self) -> Counter[str]:
        """Return each metric's value, summed over its labels."""
        values: Counter[str] = Counter()
        for family in text_string_to_metric_families(self.fetch_path("/metrics")[1]):
            for sample in family.samples:
                values[sample.name] += sample.value
        return values

    def read_entries(self, sensor_id: str, min_count: int = 0) -> list[dict[str, str]]:
        """Wait until the sensor's stream has `min_count` entries, and return them all."""
        return self._read_stream(sensor_id, min_count)

    def read_rejections(self, min_count: int = 0) -> list[dict[str, str]]:
        """Wait until there are `min_count` rejections, and return them all."""
        return self._read_stream(None, min_count)

    def _read_stream(self, sensor_id: str | None, min_count: int) -> list[dict[str, str]]:
        with RedisConnection(self.settings) as connection, connection.use_client() as redis:
            key = (
                connection.keys.rejected if sensor_id is None else connection.keys.get_entries_key(sensor_id)
            )
            wait_until(lambda: redis.xlen(key) >= min_count, 120)
            return [fields for _, fields in redis.xrange(key)]


@contextmanager
def run_daemon(
    *,
    ready: bool = True,
    program: Sequence[str] = SENSORD_COMMAND,
    env: Mapping[str, str] | None = None,
    **settings: object,
) -> Iterator[DaemonProcess]:
    """Run a daemon. `settings` must include the `mqtt_url` and `redis_url` of the test's own servers."""
    assert {"mqtt_url", "redis_url"} <= settings.keys()
    with tempfile.TemporaryDirectory(prefix="sensord-daemon-") as directory:
        daemon = DaemonProcess(Path(directory), program, env or {}, **settings)
        try:
            daemon.start()
            if ready:
                daemon.wait_until_ready()
            yield daemon
        except BaseException:
            print(daemon.read_log()[-5000:], file=sys.stderr)
            raise
        finally:
            daemon.kill()


class SensorClient:
    """An MQTT client that publishes like a sensor, and reconnects automatically."""

    def __init__(self, mqtt_url: str, **settings: object) -> None:
        connection = Settings(mqtt_url=mqtt_url, **settings)
        self.client = create_client(connection)
        self.client.reconnect_delay_set(0.1, 0.5)
        self.client.connect(*get_broker_address(connection))

    def __enter__(self) -> "SensorClient":
        self.client.loop_start()
        wait_until(self.client.is_connected)
        return self

    def __exit__(self, *_: object) -> None:
        self.client.disconnect()
        self.client.loop_stop()

    def publish_message(
        self, sensor: str, payload: bytes, *, qos: int = 1, retain: bool = False, **metadata: object
    ) -> None:
        """Publish on the sensor's topic, or on `sensor` if that is a topic, and wait for the PUBACK."""
        wait_until(self.client.is_connected)
        topic = sensor if "/" in sensor else f"sensors/{sensor}/audio"
        self.publish_async(topic, payload, qos, retain, metadata).wait_for_publish(60)

    def publish_async(
        self, topic: str, payload: bytes, qos: int, retain: bool, metadata: Mapping[str, object]
    ) -> MQTTMessageInfo:
        properties = Properties(PacketTypes.PUBLISH)
        if metadata:
            properties.UserProperty = [(name, str(value)) for name, value in metadata.items()]
        return self.client.publish(topic, payload, qos, retain, properties)
