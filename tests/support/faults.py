"""Fault injection against real daemons, with counts of lost and duplicated results."""

import random
import signal
import socket
import struct
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from itertools import cycle, islice
from os import kill
from pathlib import Path

from redis import Redis

from sensord.demo.servers import HOST, Server
from sensord.ingest.message import Message, parse_message
from sensord.mqtt.wire import read_fixed_header
from sensord.settings.fleet import InputSettings
from sensord.store.reader import Reader
from tests.support.daemon import SENSORD_COMMAND, DaemonProcess, SensorClient, make_wav, run_daemon
from tests.support.servers import run_broker, run_redis, run_redis_cluster, wait_until

SENSOR_IDS = [f"s{index}" for index in range(20)]
REDIS_OUTAGES = ("killed", "full", "stopped", "paused", "killed with the daemon")


@dataclass(frozen=True)
class DeliveryAudit:
    segment_count: int
    bad_message_count: int
    lost_count: int
    duplicate_count: int
    timed_count: int  # Only these are summarized in full: the others overlap, or have an unknown time.
    summarized_count: int


class TrafficGenerator:
    """Sends unique segments (four in five with a time, the rest without metadata) and 1% invalid messages."""

    def __init__(self, sender: SensorClient) -> None:
        self.segment_ids: list[str] = []
        self.bad_topics: list[str] = []
        self.timed_count, self._start_s = 0, int(time.time()) - 86_400
        self._sender, self._audio = sender, make_wav(0.5, rate=8000)

    def send_segments(self, count: int) -> None:
        """Publish `count` segments, and wait until the broker has acknowledged all of them."""
        wait_until(self._sender.client.is_connected)
        message_infos = []
        for index in range(len(self.segment_ids), len(self.segment_ids) + count):
            seq, sensor = divmod(index, len(SENSOR_IDS))
            topic, payload = (
                f"sensors/{SENSOR_IDS[sensor]}/audio",
                self._audio[:-4] + struct.pack("<I", index),
            )
            metadata = {"seq": str(seq), "recorded_at": str(self._start_s + seq)} if sensor % 5 else {}
            self.timed_count += bool(metadata)
            self.segment_ids.append(
                parse_message(Message(topic, payload, metadata), [InputSettings()]).segment_id
            )
            message_infos.append(self._sender.publish_async(topic, payload, 1, False, metadata))
            if index % 100 == 0:
                self.bad_topics.append(f"sensors/bad{index}/audio")
                message_infos.append(self._sender.publish_async(self.bad_topics[-1], b"junk", 1, False, {}))
        wait_until(lambda: all(info.is_published() for info in message_infos), 120)

    def verify_delivery(self, *daemons: DaemonProcess) -> DeliveryAudit:
        """Wait for the daemons to finish, and compare Redis with what was sent."""
        with suppress(TimeoutError):
            wait_until(
                lambda: self._count_stored(daemons[0]).keys() >= {*self.segment_ids, *self.bad_topics}, 240
            )
        for daemon in daemons:  # Wait for late redeliveries, which could create duplicates.
            wait_until(lambda daemon=daemon: _count_pending(daemon) == 0)
            daemon.stop()
        sent, stored = Counter(self.segment_ids + self.bad_topics), self._count_stored(daemons[0])
        reader = Reader(daemons[0].settings)
        summarized_count = sum(
            summary.segments
            for index, sensor in enumerate(SENSOR_IDS)
            if index % 5
            for summary in reader.hourly(sensor, None, None)
        )
        reader.close()
        return DeliveryAudit(
            len(self.segment_ids),
            len(self.bad_topics),
            (sent - stored).total(),
            (stored - sent).total(),
            self.timed_count,
            summarized_count,
        )

    @staticmethod
    def _count_stored(daemon: DaemonProcess) -> Counter[str]:
        ids = [entry["segment_id"] for sensor in SENSOR_IDS for entry in daemon.read_entries(sensor)]
        return Counter(ids + [rejection["topic"] for rejection in daemon.read_rejections()])


class TcpProxy:
    """A TCP proxy to a local server that can drop its connections, losing the data in transit."""

    def __init__(self, server: Server) -> None:
        self._server, self._sockets = server, []
        self._listener = socket.create_server((HOST, 0))
        self.url = f"mqtt://{HOST}:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def drop_connections(self) -> None:
        while self._sockets:
            with suppress(OSError), self._sockets.pop() as connection:
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._sockets.append(self._listener)
        self.drop_connections()

    def _accept_connections(self) -> None:
        with suppress(OSError):
            while True:
                client_socket, _ = self._listener.accept()
                try:
                    server_socket = socket.create_connection((HOST, self._server.port))
                except OSError:
                    client_socket.close()
                    continue
                self._sockets += [client_socket, server_socket]
                for target, *socket_pair in (
                    (self._forward_bytes, client_socket, server_socket),
                    (self._forward_responses, server_socket, client_socket),
                ):
                    threading.Thread(target=target, args=socket_pair, daemon=True).start()

    def _forward_responses(self, source: socket.socket, sink: socket.socket) -> None:
        self._forward_bytes(source, sink)

    @staticmethod
    def _forward_bytes(source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError):
            while data := source.recv(2**18):
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class RewritingProxy(TcpProxy):
    """Imitates other brokers: `rewrite` changes the server's packets, or returns None to disconnect."""

    def __init__(self, server: Server, rewrite: Callable[[bytes], bytes | None]) -> None:
        self._rewrite = rewrite
        super().__init__(server)

    def _forward_responses(self, source: socket.socket, sink: socket.socket) -> None:
        with suppress(OSError), source.makefile("rb") as stream:
            while True:
                _, remaining_length, header = read_fixed_header(stream)
                if not (packet := self._rewrite(header + stream.read(remaining_length))):
                    break
                sink.sendall(packet)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


def run_with_faults(
    model: Path | None,
    segments: int,
    *,
    kills: int,
    broker_restarts: int,
    redis_outages: int,
    disconnects: int,
    seed: int = 0,
    run_broker: Callable[[], AbstractContextManager[Server]] = run_broker,
) -> DeliveryAudit:
    """Run one daemon. Each fault is injected during a burst, and more segments are sent before recovery."""
    faults = ["kill"] * kills + ["broker"] * broker_restarts + ["disconnect"] * disconnects
    faults += islice(cycle(REDIS_OUTAGES), redis_outages)
    random.Random(seed).shuffle(faults)
    with ExitStack() as stack:
        broker, redis = stack.enter_context(run_broker()), stack.enter_context(run_redis())
        proxy = TcpProxy(broker)
        stack.callback(proxy.close)
        daemon = stack.enter_context(run_daemon(mqtt_url=proxy.url, redis_url=redis.url, model=model))
        traffic = TrafficGenerator(stack.enter_context(SensorClient(broker.url)))
        burst_size = segments // len(faults)
        for fault in faults:
            _send_until_busy(traffic, burst_size * 2 // 3, daemon)
            if fault == "broker":
                broker.restart()
                # Let the sender detect the disconnect: a republish without metadata is not deduplicated.
                time.sleep(0.5)
            with _inject_fault(fault, daemon, redis, proxy):
                traffic.send_segments(burst_size - burst_size * 2 // 3)
            daemon.wait_until_ready()
        traffic.send_segments(segments - len(traffic.segment_ids))
        return traffic.verify_delivery(daemon)


def run_cluster_failover(model: Path | None, segments: int) -> tuple[DeliveryAudit, list[int]]:
    """Run three daemons on a Redis Cluster, restart one and drain one. Also return their segment counts."""
    with ExitStack() as stack:
        broker, cluster = stack.enter_context(run_broker()), stack.enter_context(run_redis_cluster())
        common_settings = {
            "mqtt_url": broker.url,
            "redis_url": cluster.url,
            "model": model,
            "group": "taggers",
        }
        killed, drained, survivor = daemons = [
            stack.enter_context(run_daemon(ready=False, name=name, **common_settings)) for name in "abc"
        ]
        for daemon in daemons:
            daemon.wait_until_ready()
        traffic, burst_size = TrafficGenerator(stack.enter_context(SensorClient(broker.url))), segments // 5

        _send_until_busy(traffic, burst_size, killed)
        killed.kill()
        traffic.send_segments(burst_size)
        killed.start()
        killed.wait_until_ready()
        traffic.send_segments(burst_size)
        with subprocess.Popen(
            [*SENSORD_COMMAND, "drain", "--config", drained.config], stdout=subprocess.DEVNULL
        ) as drain:
            for _ in range(burst_size // 10):
                traffic.send_segments(10)
                time.sleep(0.03 if drain.poll() is None else 0)
        assert drain.returncode == 0
        segment_counts = [int(daemon.get_metrics()["sensord_segments_total"]) for daemon in daemons]
        drained.kill()
        traffic.send_segments(segments - len(traffic.segment_ids))
        return traffic.verify_delivery(survivor, killed), segment_counts


def _count_pending(daemon: DaemonProcess) -> float:
    metrics = daemon.get_metrics()
    return metrics["sensord_queue_messages"] + metrics["sensord_outbox_results"]


def _send_until_busy(traffic: TrafficGenerator, count: int, daemon: DaemonProcess) -> None:
    """Send a burst to a paused daemon, resume it, and return once it starts processing."""
    initial_count = daemon.get_metrics()["sensord_segments_total"]
    daemon.send_signal(signal.SIGSTOP)
    traffic.send_segments(count)
    daemon.send_signal(signal.SIGCONT)
    wait_until(lambda: daemon.get_metrics()["sensord_segments_total"] > initial_count)


@contextmanager
def _inject_fault(fault: str, daemon: DaemonProcess, redis: Server, proxy: TcpProxy) -> Iterator[None]:
    if fault == "kill":
        daemon.kill()
    elif fault == "disconnect":
        proxy.drop_connections()
    elif fault == "full":
        _set_maxmemory(redis, 1)
    elif fault == "paused":
        kill(redis.pid, signal.SIGSTOP)
    elif fault == "stopped":
        redis.stop()
    elif fault.startswith("killed"):
        redis.kill()
    yield
    if fault in REDIS_OUTAGES:
        wait_until(lambda: daemon.get_metrics()["sensord_outbox_results"])
    if fault == "killed with the daemon":
        daemon.kill()
    if fault == "full":
        _set_maxmemory(redis, 0)
    elif fault == "paused":
        kill(redis.pid, signal.SIGCONT)
    for process in (redis, daemon):
        if process.pid is None:
            process.start()


def _set_maxmemory(redis: Server, limit_bytes: int) -> None:
    with Redis.from_url(redis.url) as client:
        client.config_set("maxmemory", limit_bytes)
