"""The HTTP server on a free port without a daemon, and test data for it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import numpy as np
import redis

from sensord.audio.decode import Audio
from sensord.capture.clip import CapturedClip
from sensord.capture.directory import CaptureDirectory
from sensord.daemon.supervisor import ThreadSupervisor
from sensord.domain.alert import Alert
from sensord.domain.context import Context
from sensord.domain.entry import Entry
from sensord.settings import Settings
from sensord.store.keys import RedisKeys
from sensord.store.writer import Writer
from sensord.web.health import HealthProbes
from sensord.web.server import open_http_server
from tests.support.entries import get_now_ms, make_entry

HEALTHY_PROBES = HealthProbes(
    get_liveness_error=lambda: None,
    get_readiness_error=lambda: None,
    render_metrics=lambda: b"segments_total 3\n",
)


@contextmanager
def run_web_server(
    probes: HealthProbes = HEALTHY_PROBES, get_capture_status=None, **settings
) -> Iterator[httpx.Client]:
    """Yield a client whose base URL is the server's."""
    with (
        open_http_server(
            Settings(**{"http": "127.0.0.1:0", **settings}), probes, None, get_capture_status
        ) as server,
        ThreadSupervisor().run_threads({"http": server.run}, join_timeout_s=30),
        httpx.Client(
            base_url=server.url.replace("0.0.0.0", "127.0.0.1"), trust_env=False, timeout=30
        ) as client,
    ):
        yield client


def make_engine_entry(
    sensor_id: str = "41", *, at: int | None = None, level: float = 60, **overrides
) -> Entry:
    """Return an engine entry at `level` dB SPL in New York, with no lag. By default it ends now."""
    at = get_now_ms() - 10_000 if at is None else at
    tags = {"coarse.engine": 0.9, "coarse.human-voice": 0.0, "coarse.dog": 0.1}
    defaults = {"received_at": at + 10_000, "latitude": 40.73, "longitude": -73.99, "tags": tags}
    return make_entry(at, sensor_id=sensor_id, level=level - 110, calibration_db=110, **defaults | overrides)


def write_entries(redis_url: str, *entries: Entry) -> None:
    with Writer(Settings(redis_url=redis_url)) as writer:
        writer.write_outcomes(entries)


def write_alerts(redis_url: str, *alerts: Alert) -> None:
    """Store alerts in the stream and the hash of open alerts, without an evaluator."""
    with redis.from_url(redis_url) as client:
        for alert in alerts:
            client.xadd(RedisKeys().alerts, alert.to_redis_fields())
            if alert.state == "open":
                client.hset(RedisKeys().open_alerts, alert.episode, json.dumps(alert.to_redis_fields()))


def make_alert(index: int, **overrides) -> Alert:
    """Return a closed 1 min episode of sensor 41, named `Rule {index}`."""
    started_at = overrides.get("started_at", index)
    fields = {"episode": str(index), "state": "closed", "rule": f"Rule {index}", "sensor_id": "41"}
    ended_at = None if overrides.get("state") == "open" else started_at + 60_000
    return Alert(**fields | {"started_at": started_at, "ended_at": ended_at} | overrides)


def add_clip(directory: CaptureDirectory, name: str, **overrides) -> CapturedClip:
    """Add a 1 s clip of a 1 kHz tone, with coarse.engine as its suggested tag."""
    fields = {
        "name": name,
        "sensor_id": "41",
        "recorded_at": get_now_ms(),
        "captured_at": get_now_ms(),
        "timezone": "UTC",
        "context": Context(2026, 53, 4, 14, 40.73, -73.99),
        "reason": "random",
        "model": "test@1",
        "probabilities": {"coarse.engine": 0.6, "coarse.dog": 0.2},
        "suggested": ("coarse.engine",),
    }
    clip = CapturedClip(**fields | overrides)
    directory.add_clip(clip, Audio(0.01 * np.sin(np.arange(16_000, dtype=np.float32) * np.pi / 8), 16_000))
    return clip
