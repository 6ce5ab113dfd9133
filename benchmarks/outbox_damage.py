"""Replays outboxes with seeded damage into a real Redis, through the daemon's durable writer.

python -m benchmarks.outbox_damage [DAMAGES_PER_KIND]
"""

import logging
import sys
import tempfile
import threading
from contextlib import closing
from pathlib import Path

from redis import Redis

from sensord.settings import Settings
from sensord.store.durable_writer import DurableWriter
from tests.support.outbox_damage import OUTBOX_KINDS, OutboxImage, create_outbox_image
from tests.support.servers import run_redis


def replay_damaged_copy(image: OutboxImage, seed: int, redis_url: str) -> tuple[int, int]:
    """Return the numbers of rows that were lost and that were counted as lost. Raise on any failure."""
    stop_event = threading.Event()
    stop_event.set()  # `run` then makes only its final replay, which has a deadline.
    with tempfile.TemporaryDirectory() as directory, Redis.from_url(redis_url) as client:
        client.flushall()
        intact_ids = image.write_damaged_copy(Path(directory), seed)
        with closing(DurableWriter(Settings(redis_url=redis_url, state_dir=directory))) as writer:
            writer.open()
            writer.run(stop_event, lambda: None)
        stored_ids = [row[b"segment_id"].decode() for _, row in client.xrange("sensord:{41}:tags")]
    assert not writer.backlog_count, f"seed {seed}: the replay stalled: {writer.redis_error}"
    assert intact_ids <= set(stored_ids), f"seed {seed}: lost {intact_ids - set(stored_ids)}"
    assert len(stored_ids) == len(set(stored_ids)), f"seed {seed}: a row was stored twice"
    return len(image.rows) - len(stored_ids), writer.lost_row_count


def main() -> None:
    damage_count = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    logging.disable()
    with run_redis({"appendonly": "no"}) as server:
        for kind in OUTBOX_KINDS:
            with tempfile.TemporaryDirectory() as directory:
                image = create_outbox_image(kind, Path(directory))
            results = [replay_damaged_copy(image, seed, server.url) for seed in range(damage_count)]
            lost_counts, counted = zip(*results, strict=True)
            unreported_count = sum(1 for lost_count, count in results if lost_count and not count)
            print(
                f"{kind}: {damage_count} damages, no intact row lost; {sum(lost_counts)} rows destroyed, "
                f"{sum(counted)} counted; {unreported_count} losses not reported"
            )


if __name__ == "__main__":
    main()
