"""Mosquitto and Redis servers on free loopback ports, which terminate with this process."""

import os
import secrets
import signal
import socket
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from sensord.demo.programs import find_program
from sensord.util.errors import SensordError

HOST = "127.0.0.1"
PORT_RANGE = range(10_000, 32_000)
PROCESS_TIMEOUT_S = 60.0

ServerConfig = Mapping[str, object]
"""A server's configuration directives by name. A value of None omits the directive."""


class ChildProcess:
    """A restartable subprocess that never outlives its parent."""

    def __init__(self, command: Sequence[str], log_path: Path, env: Mapping[str, str] | None = None):
        self.command, self.log_path, self._env = command, log_path, env
        self._processes: tuple[Popen[bytes], Popen[bytes]] | None = None

    @property
    def pid(self) -> int | None:
        """The process id, or None if the process is not running."""
        if self._processes is None or self._processes[0].poll() is not None:
            return None
        return self._processes[0].pid

    def start(self) -> None:
        """Start the process, truncating its log."""
        self.kill()
        with self.log_path.open("wb") as log:
            # A separate session does not receive Ctrl-C, so the parent controls the shutdown order.
            process = Popen(
                self.command, env=self._env, stdin=DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        # The watchdog's stdin reaches EOF when this process exits, even on SIGKILL.
        script = f"read _; kill -KILL {process.pid}"
        self._processes = process, Popen(["/bin/sh", "-c", script], stdin=PIPE, start_new_session=True)

    def stop(self) -> None:
        """Terminate the process with SIGTERM, which lets it save its state."""
        self._terminate_process(signal.SIGTERM)

    def kill(self) -> None:
        """Terminate the process with SIGKILL, as a crash would."""
        self._terminate_process(signal.SIGKILL)

    def restart(self) -> None:
        """Stop the process if it is running, and start it again."""
        self.stop()
        self.start()

    def read_log_tail(self) -> str:
        """Return the last five lines of the log, joined into one."""
        return " | ".join(self.log_path.read_text(errors="replace").strip().splitlines()[-5:])

    def _terminate_process(self, first_signal: signal.Signals) -> None:
        if self._processes is None:
            return
        process, watchdog = self._processes
        try:
            process.send_signal(first_signal)
            process.wait(PROCESS_TIMEOUT_S)
        finally:
            process.kill()
            watchdog.kill()
            process.wait()
            watchdog.communicate()
            self._processes = None


class Server(ChildProcess):
    """A local server, which keeps its port and its data directory across restarts."""

    host = HOST

    def __init__(self, command: Sequence[str], directory: Path, port: int, url: str, ready_message: str):
        super().__init__(command, directory / "server.log")
        self.directory, self.port, self.url, self._ready_message = directory, port, url, ready_message

    def start(self) -> None:
        """Start the server, and wait until it accepts connections."""
        super().start()
        deadline = time.monotonic() + PROCESS_TIMEOUT_S
        # The ready message does not depend on TLS or authentication, and is logged after data is loaded.
        while self._ready_message not in self.log_path.read_text(errors="replace"):
            if self.pid is None or time.monotonic() > deadline:
                self.kill()
                raise SensordError(f"{Path(self.command[0]).name} did not start: {self.read_log_tail()}")
            time.sleep(0.01)


def find_free_port() -> int:
    """Return a free loopback port below the ephemeral range, so no client can take it during a restart."""
    for _ in range(1000):
        port = secrets.choice(PORT_RANGE)
        with socket.socket() as probe, suppress(OSError):
            probe.bind((HOST, port))
            return port
    raise SensordError(f"no free port on {HOST}")


@contextmanager
def run_mosquitto(config: ServerConfig | None = None) -> Iterator[Server]:
    """Run Mosquitto. Anonymous clients are allowed unless `config` overrides that."""
    program, port = find_program("mosquitto"), find_free_port()
    with tempfile.TemporaryDirectory(prefix="sensord-mosquitto-") as directory:
        overrides = {
            "listener": f"{port} {HOST}",
            "persistence_location": f"{directory}/",
            "log_dest": "stderr",
            # As root, it would switch to a user that may not exist and cannot write the directory.
            "user": "root" if os.geteuid() == 0 else None,
        }
        # The listener comes first, because the TLS directives that follow apply to it.
        path = _write_config(directory, overrides | {"allow_anonymous": "true", **(config or {})} | overrides)
        url = f"mqtt://{HOST}:{port}"
        yield from _run_server(Server([program, "-c", path], Path(directory), port, url, " running"))


@contextmanager
def run_redis(config: ServerConfig | None = None, *, tls: bool = False) -> Iterator[Server]:
    """Run Redis, or else Valkey. With `tls`, `config` must name the certificates."""
    program, port = find_program("redis-server", "valkey-server"), find_free_port()
    with tempfile.TemporaryDirectory(prefix="sensord-redis-") as directory:
        overrides = {"bind": HOST, "dir": f'"{directory}"', "logfile": '""'}
        ports = {"port": 0, "tls-port": port} if tls else {"port": port}
        path = _write_config(directory, {**(config or {}), **overrides, **ports})
        url = f"{'rediss' if tls else 'redis'}://{HOST}:{port}/0"
        yield from _run_server(Server([program, path], Path(directory), port, url, "eady to accept"))


def _write_config(directory: str, config: ServerConfig) -> str:
    path = Path(directory, "server.conf")
    path.write_text("".join(f"{key} {value}\n" for key, value in config.items() if value is not None))
    return str(path)


def _run_server(server: Server) -> Iterator[Server]:
    try:
        server.start()
        yield server
    finally:
        server.kill()  # Its directory is deleted next, so a graceful shutdown is unnecessary.
