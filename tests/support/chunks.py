"""Streams of PCM chunks, and an audit of them under SIGKILLs."""

import random
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass

from sensord.demo.servers import Server
from tests.support.daemon import DaemonProcess, SensorClient, run_daemon
from tests.support.servers import run_broker, run_redis, wait_until

START_S = 1_750_000_000


def make_pcm_input(sample_rate: int, **values: object) -> dict[str, object]:
    return {"defaults": {"encoding": "pcm_s16le", "sample_rate": sample_rate}, **values}


@dataclass(frozen=True)
class ChunkAudit:
    """Durations are in chunks of 100 ms."""

    sent_count: int
    lost_count: int
    doubled_count: int
    segment_count: int
    short_segment_count: int  # Those under 10 s.


def run_chunks_with_kills(
    sensor_count: int,
    segments_per_sensor: int,
    kill_count: int,
    *,
    on_disk: bool = False,
    run_broker: Callable[[], AbstractContextManager[Server]] = run_broker,
) -> ChunkAudit:
    """Send 100 ms chunks at QoS 1. The sensors take turns to send no metadata, `seq`, or a time."""
    generator, chunk_count = random.Random(0), 100 * segments_per_sensor
    # Staggered starts put the sensors' segment boundaries between each other's unacknowledged chunks.
    schedule = sorted(
        (index + 37 * sensor % 100, sensor, index)
        for sensor in range(sensor_count)
        for index in range(chunk_count)
    )
    kill_positions = set(generator.sample(range(len(schedule)), kill_count))
    with (
        run_broker() as broker,
        run_redis() as redis,
        run_daemon(
            mqtt_url=broker.url, redis_url=redis.url, inputs=[make_pcm_input(8000, join_on_disk=on_disk)]
        ) as daemon,
        SensorClient(broker.url) as sender,
    ):
        for position, (_, sensor, index) in enumerate(schedule):
            metadata = ({}, {"seq": index}, {"recorded_at": round(START_S + index / 10, 1)})[sensor % 3]
            sender.publish_message(str(sensor), generator.randbytes(1600), **metadata)
            if position in kill_positions:
                daemon.kill()
                daemon.start()
                daemon.wait_until_ready()
        with suppress(TimeoutError):
            wait_until(lambda: min(map(sum, _read_chunk_counts(daemon, sensor_count))) >= chunk_count)
        daemon.stop()
        counts = _read_chunk_counts(daemon, sensor_count)
    errors = [sum(sensor_counts) - chunk_count for sensor_counts in counts]
    all_counts = [count for sensor_counts in counts for count in sensor_counts]
    return ChunkAudit(
        len(schedule),
        -sum(error for error in errors if error < 0),
        sum(error for error in errors if error > 0),
        len(all_counts),
        sum(count < 100 for count in all_counts),
    )


def _read_chunk_counts(daemon: DaemonProcess, sensor_count: int) -> list[list[int]]:
    return [
        [round(10 * float(entry["duration"])) for entry in daemon.read_entries(str(sensor))]
        for sensor in range(sensor_count)
    ]
