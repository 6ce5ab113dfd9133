"""Measure the joining of 100 ms PCM chunks, with a real broker, Redis and daemon.

python -m benchmarks.chunks accuracy DIR | kills | load
"""

import time
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import soundfile
import typer

from sensord.util.files import find_audio_files
from tests.support.chunks import make_pcm_input, run_chunks_with_kills
from tests.support.daemon import SensorClient, run_daemon
from tests.support.rabbitmq import run_rabbitmq
from tests.support.servers import run_broker, run_redis
from tests.support.sounds import make_noise

RABBITMQ_CONFIG = {"mqtt.prefetch": 50_000, "mqtt.max_session_expiry_interval_seconds": 604_800}
OnDiskOption = Annotated[bool, typer.Option(help="Set join_on_disk.")]
app = typer.Typer(help=__doc__, add_completion=False, no_args_is_help=True)


@app.command("accuracy")
def compare_with_whole_clips(clips: Path) -> None:
    """Compare the tags of clips of up to 10 s that are sent whole with the same clips sent as chunks."""
    paths = find_audio_files([clips])
    with (
        run_broker() as broker,
        run_redis() as redis,
        run_daemon(mqtt_url=broker.url, redis_url=redis.url) as daemon,
        SensorClient(broker.url) as sender,
    ):
        for index, path in enumerate(paths):
            sender.publish_message(
                "whole", path.read_bytes(), recorded_at=(start_s := 1_750_000_000 + 60 * index)
            )
            samples, rate = soundfile.read(path, dtype="int16", always_2d=True)
            pcm_format = {"encoding": "pcm_s16le", "sample_rate": rate, "channels": samples.shape[1]}
            for start in range(0, len(samples), rate // 10):
                chunk = samples[start : start + rate // 10].tobytes()
                sender.publish_message("chunks", chunk, recorded_at=start_s + start / rate, **pcm_format)
        whole, joined = (daemon.read_entries(sensor, len(paths)) for sensor in ("whole", "chunks"))
    errors = [
        abs(float(a[key]) - float(b[key]))
        for a, b in zip(whole, joined, strict=True)
        for key in a
        if "." in key
    ]
    print(f"{len(paths)} clips: mean probability difference {np.mean(errors):.5f}, maximum {max(errors):.3f}")


@app.command("kills")
def count_lost_chunks(
    sensors: int = 12,
    segments: int = 10,
    kills: int = 10,
    on_disk: OnDiskOption = False,
    rabbitmq: bool = False,
) -> None:
    """Count lost and doubled chunks at QoS 1 under SIGKILLs of the daemon."""
    start_broker = partial(run_rabbitmq, {} if on_disk else RABBITMQ_CONFIG) if rabbitmq else run_broker
    print(audit := run_chunks_with_kills(sensors, segments, kills, on_disk=on_disk, run_broker=start_broker))
    raise typer.Exit(int(bool(audit.lost_count or audit.doubled_count)))


@app.command("load")
def measure_load(
    sensors: int = 100, seconds: int = 30, rate: int = 16_000, on_disk: OnDiskOption = False
) -> None:
    """Measure the daemon's CPU time and memory while each sensor sends ten chunks a second at QoS 1."""
    samples = (make_noise(seconds + 1, rate) * 2**15).astype("<i2")
    with (
        run_broker() as broker,
        run_redis() as redis,
        run_daemon(
            mqtt_url=broker.url, redis_url=redis.url, inputs=[make_pcm_input(rate, join_on_disk=on_disk)]
        ) as daemon,
        SensorClient(broker.url) as sender,
    ):
        process, started_at_s = psutil.Process(daemon.pid), time.monotonic()
        initial_cpu_s, chunk_count = sum(process.cpu_times()[:2]), 10 * seconds * sensors
        for position in range(chunk_count):
            time.sleep(max(0, started_at_s + position / sensors / 10 - time.monotonic()))
            index, sensor = divmod(position, sensors)
            chunk = samples[index * rate // 10 + sensor :][: rate // 10].tobytes()
            sender.publish_async(f"sensors/{sensor}/audio", chunk, 1, False, {})
        entries = [
            entry for sensor in range(sensors) for entry in daemon.read_entries(str(sensor), seconds // 10)
        ]
        cpu_s, elapsed_s = sum(process.cpu_times()[:2]) - initial_cpu_s, time.monotonic() - started_at_s
        print(
            f"{chunk_count} chunks in {elapsed_s:.1f} s became {len(entries)} segments, "
            f"{sum(entry['duration'] == '10.0' for entry in entries)} of them 10 s long: "
            f"{cpu_s / seconds:.2f} cores, {1e6 * cpu_s / chunk_count:.0f} us a chunk, "
            f"{process.memory_info().rss / 1e6:.0f} MB resident, "
            f"{daemon.get_metrics()['sensord_chunks_unprotected_total']:.0f} acknowledged early"
        )


if __name__ == "__main__":
    app()
