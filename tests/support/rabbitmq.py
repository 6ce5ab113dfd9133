"""RabbitMQ with its MQTT plugin, for the fault benchmark. Every port, Erlang's too, is on loopback."""

import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sensord.demo.servers import HOST, ChildProcess, Server, find_free_port


@contextmanager
def run_rabbitmq(config: Mapping[str, object] | None = None) -> Iterator[Server]:
    """Run the `rabbitmq-server` on PATH, for anonymous MQTT clients."""
    if not (program := shutil.which("rabbitmq-server")) or not (epmd_program := shutil.which("epmd")):
        raise FileNotFoundError("rabbitmq-server and epmd must be on PATH")
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="sensord-rabbitmq-")))
        port, epmd_port, distribution_port = (find_free_port() for _ in range(3))
        values = {
            "listeners.tcp": "none",
            "mqtt.listeners.tcp.1": f"{HOST}:{port}",
            "distribution.listener.interface": HOST,
            "log.console": "true",
            "log.file": "false",
            **(config or {}),
        }
        (directory / "rabbitmq.conf").write_text(
            "".join(f"{key} = {value}\n" for key, value in values.items())
        )
        (directory / "plugins").write_text("[rabbitmq_mqtt].\n")
        variables = {
            "HOME": directory,
            "ERL_EPMD_ADDRESS": HOST,
            "ERL_EPMD_PORT": epmd_port,
            "ERL_FLAGS": "-kernel inet_dist_use_interface {127,0,0,1} +sbwt none",
            "RABBITMQ_NODENAME": f"sensord{port}@localhost",
            "RABBITMQ_DIST_PORT": distribution_port,
            "RABBITMQ_CONFIG_FILE": directory / "rabbitmq.conf",
            "RABBITMQ_ENABLED_PLUGINS_FILE": directory / "plugins",
            "RABBITMQ_MNESIA_BASE": directory / "data",
            "RABBITMQ_LOG_BASE": directory / "log",
            "RUNNING_UNDER_SYSTEMD": "true",  # Makes the script exec the server, so that signals reach it.
        }
        epmd_command = [epmd_program, "-address", HOST, "-port", str(epmd_port)]
        epmd = ChildProcess(epmd_command, directory / "epmd.log", os.environ)
        command = ["env", *(f"{name}={value}" for name, value in variables.items()), program]
        server = Server(command, directory, port, f"mqtt://{HOST}:{port}", "Server startup complete")
        for process in (epmd, server):
            stack.callback(process.kill)
            process.start()
        yield server
