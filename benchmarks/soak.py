"""Measure the daemon's memory use under a steady load and under bursts.

python -m benchmarks.soak steady|flood
"""

import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Annotated

import psutil
import typer

from sensord.store.connection import RedisConnection
from sensord.util.files import find_audio_files
from tests.support.daemon import DaemonProcess, SensorClient, make_wav, run_daemon
from tests.support.faults import TcpProxy
from tests.support.servers import run_broker, run_redis, wait_until

ModelOption = Annotated[Path | None, typer.Option(resolve_path=True, help="Default: the starter model.")]
app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)

SENSOR_COUNT = 1000
SAMPLE_INTERVAL_S = 5


@app.command("steady")
def run_steady_load(
    model: ModelOption = None,
    minutes: float = 30,
    rate: Annotated[float, typer.Option(help="Segments per second, from 1,000 sensors.")] = 100,
    clips: Annotated[Path | None, typer.Option(help="An audio directory. Default: 10 s of noise.")] = None,
    sample_rate: Annotated[int, typer.Option(help="The sample rate of the noise.")] = 48_000,
    cut_s: Annotated[int, typer.Option(help="Seconds between disconnects.")] = 60,
    restart_s: Annotated[int, typer.Option(help="Seconds between broker restarts.")] = 600,
) -> None:
    """A constant message rate, with disconnects and broker restarts."""
    payloads = (
        [path.read_bytes() for path in find_audio_files([clips])]
        if clips
        else [make_wav(10, rate=sample_rate)]
    )
    with ExitStack() as stack:
        broker, redis = stack.enter_context(run_broker()), stack.enter_context(run_redis())
        proxy = stack.enter_context(closing(TcpProxy(broker)))
        daemon = stack.enter_context(run_daemon(mqtt_url=proxy.url, redis_url=redis.url, model=model))
        sender, process = stack.enter_context(SensorClient(broker.url)), psutil.Process(daemon.pid)
        sent_count, start_s, sizes_mb, in_flight = round(minutes * 60 * rate), time.monotonic(), [], deque()
        for index in iter_at_rate(sent_count, rate):
            seq, sensor = divmod(index, SENSOR_COUNT)
            metadata = {"seq": seq, "recorded_at": time.time() - 10}
            payload = payloads[index % len(payloads)]
            wait_until(
                lambda: sender.client.is_connected() and (len(in_flight) < 100 or in_flight[0].is_published())
            )
            in_flight.append(sender.publish_async(f"sensors/{sensor}/audio", payload, 1, False, metadata))
            while in_flight and in_flight[0].is_published():
                in_flight.popleft()
            if index % round(SAMPLE_INTERVAL_S * rate) == 0:
                sizes_mb.append(process.memory_info().rss / 1e6)
            if index and index % round(cut_s * rate) == 0:
                backlog = index - daemon.get_metrics()["sensord_written_total"]
                print(
                    f"minute {index / rate / 60:.1f}: {sizes_mb[-1]:.0f} MB, backlog {backlog:.0f}",
                    flush=True,
                )
                if index % round(restart_s * rate):
                    proxy.drop_connections()
                else:
                    broker.restart()
                    time.sleep(0.5)
        with suppress(TimeoutError):
            wait_until(lambda: daemon.get_metrics()["sensord_written_total"] >= sent_count, 300)
        elapsed_s, metrics = time.monotonic() - start_s, daemon.get_metrics()
        with RedisConnection(daemon.settings) as connection, connection.use_client() as client:
            stored_count = sum(
                client.xlen(connection.keys.get_entries_key(str(sensor))) for sensor in range(SENSOR_COUNT)
            )
        print(
            f"sent {sent_count} and stored {stored_count} in {elapsed_s:.0f} s "
            f"({stored_count / elapsed_s:.1f} per second), "
            f"over {metrics['sensord_mqtt_connections_total']:.0f} connections, "
            f"at {sum(process.cpu_times()[:2]) / stored_count * 1000:.1f} ms of CPU per segment"
        )
        sixths = [sizes_mb[len(sizes_mb) * k // 6 : len(sizes_mb) * (k + 1) // 6] for k in range(6)]
        medians = ", ".join(f"{statistics.median(part):.0f}" for part in sixths if part)
        print(f"peak {read_peak_rss_mb(daemon):.0f} MB; median of each sixth of the run: {medians} MB")
    raise typer.Exit(int(stored_count != sent_count))


@app.command("flood")
def run_bursts(model: ModelOption = None) -> None:
    """Bursts queued for a paused daemon: maximum-size messages, and many messages at QoS 0."""
    large_payload = make_wav(78, rate=384_000)
    bursts = [
        ("60 MB at QoS 1", large_payload, 1, 15),
        ("60 MB at QoS 0", large_payload, 0, 15),
        ("1 MB at QoS 0", make_wav(10, rate=48_000), 0, 1000),
        ("4 bytes at QoS 0", b"junk", 0, 100_000),
    ]
    for name, payload, qos, count in bursts:
        with (
            run_broker({"upgrade_outgoing_qos": "false"}) as broker,
            run_redis() as redis,
            # The keepalive must not expire while the daemon is paused.
            run_daemon(mqtt_url=broker.url, redis_url=redis.url, model=model, mqtt_keepalive_s=600) as daemon,
            SensorClient(broker.url) as sender,
        ):
            process = psutil.Process(daemon.pid)
            process.suspend()
            for seq in range(count):
                sender.publish_message("41", payload, qos=qos, seq=seq)
            process.resume()
            wait_until(
                lambda d=daemon, n=count: time.sleep(0.5) or d.get_metrics()["sensord_written_total"] == n,
                600,
            )
            tagged_count = daemon.get_metrics()["sensord_segments_total"]
            print(
                f"{count} of {name}: {tagged_count:.0f} tagged, the rest rejected; "
                f"peak {read_peak_rss_mb(daemon):.0f} MB",
                flush=True,
            )


def iter_at_rate(count: int, rate: float) -> Iterator[int]:
    start_s = time.monotonic()
    for index in range(count):
        time.sleep(max(0, start_s + index / rate - time.monotonic()))
        yield index


def read_peak_rss_mb(daemon: DaemonProcess) -> float:
    """Return the peak resident set size, from Linux's VmHWM."""
    status = Path(f"/proc/{daemon.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


if __name__ == "__main__":
    app()
