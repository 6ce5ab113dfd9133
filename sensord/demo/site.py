"""A complete installation in a temporary directory: a broker, Redis and the daemon."""

import json
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from threading import Event

import tomli_w

from sensord.demo import complaint, servers
from sensord.demo.display import ResultRow, format_result
from sensord.demo.sensors import SimulatedFleet
from sensord.demo.simulation import CALIBRATION_DB, SENSORS
from sensord.settings import Settings
from sensord.store.reader import Reader
from sensord.util.errors import SensordError

STARTUP_TIMEOUT_S, DRAIN_TIMEOUT_S, POLL_INTERVAL_S = 300, 60, 0.05
ALERT_RULE = {"name": "Heavy machinery", "tag": "machinery-impact", "count": 2, "of": 6}


@dataclass(frozen=True)
class DemoSite:
    """The running daemon and its settings."""

    settings: Settings
    settings_path: Path
    daemon: servers.ChildProcess

    def wait_until_ready(self) -> None:
        """Wait for the daemon to load its model and subscribe."""
        deadline = time.monotonic() + STARTUP_TIMEOUT_S
        while time.monotonic() < deadline:
            self._check_daemon_running()
            connection = HTTPConnection(self.settings.http, timeout=5)
            with suppress(OSError, HTTPException), closing(connection):
                connection.request("GET", "/readyz")
                if connection.getresponse().status == 200:
                    return
            time.sleep(0.1)
        raise SensordError(f"the daemon's startup timed out: {self.daemon.read_log_tail()}")

    def describe_complaint(self, now_s: float) -> str:
        """Return the simulated complaint, with its dashboard link and the command that writes its report."""
        zone = self.settings.get_sensor_timezone(complaint.SENSOR_ID)
        night = complaint.compute_complaint_date(datetime.fromtimestamp(now_s, zone).date())
        label = self.settings.get_sensor(complaint.SENSOR_ID).label
        return (
            f"  Complaint  {label}: loud music on the night of {night:%A} {night}\n"
            f"             http://{self.settings.http}/#/sensor?id={complaint.SENSOR_ID}&period=week&date={night}\n"
            f"  Report     sensord report --config {shlex.quote(str(self.settings_path))} "
            f"--sensor {complaint.SENSOR_ID} --from {night}T19:00 --to {night + timedelta(days=1)}T07:00\n"
        )

    def stream_results(self, fleet: SimulatedFleet, seconds: float, stop: Event) -> Iterator[ResultRow]:
        """Publish for `seconds`, and yield results until every published segment has one."""
        end_s, received_count = time.monotonic() + seconds, 0
        with Reader(self.settings) as reader, closing(reader.live(POLL_INTERVAL_S)) as messages:
            for message in messages:
                if stop.is_set():
                    raise KeyboardInterrupt
                self._check_daemon_running()
                if message:
                    result = json.loads(message)
                    yield format_result(result, reader.get_thresholds().get(result["model"], {}))
                    received_count += result["sensor_id"] in self.settings.sensors  # Users may publish too.
                if time.monotonic() < end_s or fleet.sent_count < len(SENSORS):
                    fleet.send_next_segment()
                elif received_count >= fleet.sent_count:
                    return
                elif time.monotonic() > end_s + DRAIN_TIMEOUT_S:
                    progress = f"{received_count} of {fleet.sent_count} segments were tagged"
                    raise SensordError(f"{progress}: {self.daemon.read_log_tail()}")

    def _check_daemon_running(self) -> None:
        if self.daemon.pid is None:
            raise SensordError(f"the daemon stopped: {self.daemon.read_log_tail()}")


@contextmanager
def open_site(model: Path | None, port: int | None, *, calibrated: bool) -> Iterator[DemoSite]:
    """Start the servers and the daemon, isolated from the user's settings and state."""
    calibration = {"calibration_db": CALIBRATION_DB} if calibrated else {}
    sensors = {
        sensor.id: {"latitude": sensor.latitude, "longitude": sensor.longitude, **calibration}
        | ({"label": sensor.label} if sensor.label else {})
        for sensor in SENSORS
    }
    with (
        tempfile.TemporaryDirectory(prefix="sensord-demo-") as directory,
        servers.run_mosquitto({"max_packet_size": 100_000_000}) as broker,
        servers.run_redis({"save": '""'}) as redis,
    ):
        values = {
            "mqtt_url": broker.url,
            "redis_url": redis.url,
            "http": f"{servers.HOST}:{port or servers.find_free_port()}",
            "state_dir": directory,
            "timezone": Settings().get_site_timezone().key,  # The host's.
            "sensors": sensors,
            "alerts": {"rules": [ALERT_RULE, complaint.LIMIT_RULE] if calibrated else [ALERT_RULE]},
            **({"model": str(model.absolute())} if model else {}),
        }
        settings_path = Path(directory, "sensord.toml")
        settings_path.write_text(tomli_w.dumps(values), encoding="utf-8")
        command = [sys.executable, "-m", "sensord", "run", "--config", str(settings_path)]
        environment = {name: text for name, text in os.environ.items() if not name.startswith("SENSORD_")}
        daemon = servers.ChildProcess(command, Path(directory, "daemon.log"), environment)
        try:
            daemon.start()
            yield DemoSite(Settings.model_validate(values), settings_path, daemon)
        finally:
            daemon.kill()
