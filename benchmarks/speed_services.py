"""Runs sensord or a baseline service on its own Mosquitto and Redis, and measures it from MQTT to Redis."""

import itertools
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import psutil
from redis import Redis

from benchmarks.speed_peers import DISCARDED_COUNT_KEY
from sensord.demo.servers import ChildProcess
from tests.support.daemon import SensorClient, run_daemon
from tests.support.servers import run_broker, run_redis, wait_until

STREAM_KEY = "sensord:{bench}:tags"
MAX_IN_FLIGHT = 48
TIMEOUT_S = 30
sequence = itertools.count()


@dataclass
class Service:
    name: str
    process: psutil.Process
    sender: SensorClient
    redis: Redis
    read_log: Callable[[], str]

    def publish_segment(self, payload):
        return self.sender.publish_async("sensors/bench/audio", payload, 1, False, {"seq": next(sequence)})

    def list_processes(self):
        return [self.process, *self.process.children(recursive=True)]

    def get_cpu_s(self):
        return sum(sum(process.cpu_times()[:2]) for process in self.list_processes())

    def wait_for_worker_processes(self):
        """On many cores, a backlog starts child processes, which take seconds to load."""
        if self.process.children():
            wait_until(lambda: "worker processes" in self.read_log(), TIMEOUT_S)

    def count_results(self):
        return self.redis.xlen(STREAM_KEY) + int(self.redis.get(DISCARDED_COUNT_KEY) or 0)

    def read_memory_mb(self, field):
        paths = (Path(f"/proc/{process.pid}/status") for process in self.list_processes())
        lines = (line for path in paths for line in path.read_text().splitlines())
        return sum(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6

    def measure_throughput(self, payloads, count):
        """Return CPU ms per segment and segments per second, with the service saturated."""
        initial_length, cpu_s, start_s = self.redis.xlen(STREAM_KEY), self.get_cpu_s(), time.perf_counter()
        sent_count = stored_count = 0
        while stored_count < count:
            while sent_count < min(count, stored_count + MAX_IN_FLIGHT):
                self.publish_segment(payloads[sent_count % len(payloads)])
                sent_count += 1
            time.sleep(0.01)
            stored_count = self.redis.xlen(STREAM_KEY) - initial_length
            assert self.process.status() != psutil.STATUS_ZOMBIE, f"{self.name} exited"
        return 1000 * (self.get_cpu_s() - cpu_s) / count, count / (time.perf_counter() - start_s)

    def measure_drain_rate(self, payloads, count):
        """Return CPU ms per segment and segments per second on a backlog, which no sender limits."""
        initial_count, processes = self.count_results(), self.list_processes()
        for process in processes:
            process.suspend()
        for index in range(count):
            message = self.publish_segment(payloads[index % len(payloads)])
            if index % MAX_IN_FLIGHT == 0 or index == count - 1:
                message.wait_for_publish(TIMEOUT_S)
        cpu_s, start_s = self.get_cpu_s(), time.perf_counter()
        for process in processes:
            process.resume()
        wait_until(lambda: self.count_results() - initial_count >= count, TIMEOUT_S)
        return 1000 * (self.get_cpu_s() - cpu_s) / count, count / (time.perf_counter() - start_s)

    def measure_latencies_ms(self, payloads, per_second, count):
        """Return the times from the publish call until a blocking XREAD returns the entry."""
        last_id, latencies = self.redis.xrevrange(STREAM_KEY, count=1)[0][0], []
        for payload in itertools.islice(itertools.cycle(payloads), count):
            start_s = time.perf_counter()
            self.publish_segment(payload)
            last_id = self.redis.xread({STREAM_KEY: last_id}, block=4_000)[0][1][-1][0]
            latencies.append(1000 * (time.perf_counter() - start_s))
            time.sleep(max(0, start_s + 1 / per_second - time.perf_counter()))
        return latencies


@contextmanager
def run_service(name, *, peer=(), **settings):
    with ExitStack() as stack:
        # The broker's own disk writes would compete for the cores, and belong to neither service.
        broker = stack.enter_context(run_broker({"persistence": "false"}))
        redis = stack.enter_context(run_redis())
        if peer:
            command = [sys.executable, "-m", "benchmarks.speed_peers", str(broker.port), redis.url, *peer]
            child = ChildProcess(
                command, broker.directory / "peer.log", os.environ | {"OPENBLAS_NUM_THREADS": "1"}
            )
            child.start()
            stack.callback(child.kill)
            wait_until(lambda: "subscribed" in child.read_log_tail() or not child.pid, 300)
            assert child.pid, child.read_log_tail()
        else:
            child = stack.enter_context(run_daemon(mqtt_url=broker.url, redis_url=redis.url, **settings))
        sender = stack.enter_context(SensorClient(broker.url))
        yield Service(
            name, psutil.Process(child.pid), sender, Redis.from_url(redis.url), child.log_path.read_text
        )


def compare_throughput(services, payloads, count, measure=Service.measure_throughput, round_count=3):
    """Return each service's medians. The rounds are interleaved, so that machine load affects all alike."""
    results = defaultdict(list)
    for service in services:
        measure(service, payloads, max(count // 5, 2))
        service.wait_for_worker_processes()
    for _, service in itertools.product(range(round_count), services):
        results[service.name].append(measure(service, payloads, count))
    return {name: [median(column) for column in zip(*rows, strict=True)] for name, rows in results.items()}
