"""`sensord demo`: run a simulated site and display its results."""

import math
import signal
import time
from contextlib import suppress
from pathlib import Path
from threading import Event
from typing import Annotated

from rich.console import Console
from typer import Argument, Option

from sensord.demo.display import open_display
from sensord.demo.history import write_simulated_history
from sensord.demo.sensors import SimulatedFleet, create_file_source, create_synthetic_source
from sensord.demo.site import open_site
from sensord.publisher.client import Publisher
from sensord.util.files import find_audio_files

NON_TTY_DURATION_S = 20
SECONDS_HELP = f"Playback duration. Default: until Ctrl-C, or {NON_TTY_DURATION_S} without a terminal."


def run_demo(
    audio: Annotated[
        list[Path] | None, Argument(help="Files and directories to play. Default: synthetic street sounds.")
    ] = None,
    seconds: Annotated[float | None, Option(min=0, help=SECONDS_HELP)] = None,
    model: Annotated[Path | None, Option(help="A model.zip. Default: the starter model.")] = None,
    port: Annotated[int | None, Option(min=1, max=65535, help="Dashboard port. Default: any free.")] = None,
) -> None:
    """Start a broker, Redis, the daemon and simulated sensors, and display the tags as they arrive.

    All servers listen on loopback only, and their data is deleted on exit.
    """
    console = Console(markup=False, highlight=False, soft_wrap=True)
    source = create_file_source(find_audio_files(audio)) if audio else create_synthetic_source()
    if seconds is None:
        seconds = math.inf if console.is_terminal else NON_TTY_DURATION_S
    interrupted = _install_signal_handlers()

    console.print("Starting Mosquitto, Redis and the daemon...")
    with (
        suppress(KeyboardInterrupt),
        open_site(model, port, calibrated=not audio) as site,
        Publisher(site.settings) as publisher,
    ):
        site.wait_until_ready()  # First, because the alert rules apply only to entries written after this.
        fleet = SimulatedFleet(source, publisher, time.time())
        write_simulated_history(site.settings, fleet.earliest_start_s)
        console.print(
            f"\n  Dashboard  http://{site.settings.http}/  (its past week is simulated)\n"
            f"  Broker     {site.settings.mqtt_url}\n"
            f"  Redis      {site.settings.redis_url}\n"
            f"{site.describe_complaint(fleet.earliest_start_s)}\n"
            f"Simulated sensors play {'your audio' if audio else 'synthetic street sounds'}. "
            "The model's tags are read back from Redis. Press Ctrl-C to stop.\n"
        )
        with open_display(console) as display_row:
            for row in site.stream_results(fleet, seconds, interrupted):
                display_row(row)
        console.print(f"\nTagged all {fleet.sent_count} segments.")
    console.print("Stopped the daemon and the servers.")


def _install_signal_handlers() -> Event:
    """Return an event that records the signal even if a finalizer or callback swallows KeyboardInterrupt."""
    interrupted = Event()

    def handle_signal(*_: object) -> None:
        interrupted.set()
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, handle_signal)
    return interrupted
