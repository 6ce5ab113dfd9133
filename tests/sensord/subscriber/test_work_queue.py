from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from sensord.domain.entry import Rejection
from sensord.ingest.message import Message
from sensord.subscriber.work_queue import Delivery, DeliveryState, WorkQueue


def make_queue(crash_counts: list[int], worker_count: int, size_bytes: int = 0) -> WorkQueue:
    queue = WorkQueue(10**6, worker_count)
    for index, count in enumerate(crash_counts):
        queue.put_delivery(Delivery(Message("t", b""), DeliveryState(index, size_bytes), crash_count=count))
    queue.wakeup_socket.close()
    return queue


def make_outcome(name: str) -> Rejection:
    return Rejection(sensor_id="", topic="", reason=name, detail="", received_at=0, identity=name)


def test_get_batch_divides_queued_messages_among_workers():
    queue = make_queue([0] * 24, worker_count=2)
    assert [len(queue.get_batch(8)) for _ in range(6)] == [8, 8, 4, 2, 1, 1]


def test_get_batch_isolates_message_with_crash_count():
    queue = make_queue([0, 0, 1, 1, 0, 0], worker_count=1)
    assert [len(queue.get_batch(8)) for _ in range(4)] == [2, 1, 1, 2]


def test_get_results_preserves_receive_order():
    queue = make_queue([0] * 4, worker_count=4)
    first, second, _, fourth = (queue.get_batch(1) for _ in range(4))
    for batch, name in ((fourth, "d"), (second, "b"), (first, "a")):
        queue.set_results(batch, [make_outcome(name)])
    assert queue.get_results(10) == [make_outcome("a"), make_outcome("b")]


def test_get_results_coalesces_until_queue_is_empty(monkeypatch):
    monkeypatch.setattr("sensord.subscriber.work_queue.COALESCE_TIMEOUT_S", 600)
    queue = make_queue([0] * 3, worker_count=1)
    queue.set_results(queue.get_batch(1), [make_outcome("a")])
    with ThreadPoolExecutor(1) as writer:
        future = writer.submit(queue.get_results, 10)
        try:
            assert not wait([future], 0.05).done
            for name in "bc":
                queue.set_results(queue.get_batch(1), [make_outcome(name)])
            assert future.result(30)[:2] == [make_outcome("a"), make_outcome("b")]
        finally:
            queue.close()


def test_get_results_flushes_after_coalesce_timeout():
    queue = make_queue([0] * 3, worker_count=1)
    queue.set_results(queue.get_batch(1), [make_outcome("a")])
    assert queue.get_results(10) == [make_outcome("a")]


@pytest.mark.parametrize(("count", "size_bytes"), [(32, 0), (2, 200_000)])
def test_get_results_flushes_at_count_or_size_limit(monkeypatch, count, size_bytes):
    monkeypatch.setattr("sensord.subscriber.work_queue.COALESCE_TIMEOUT_S", 600)
    queue = make_queue([0] * (count + 1), worker_count=1, size_bytes=size_bytes)
    queue.set_results(queue.get_batch(count), [make_outcome("a")] * count)
    with ThreadPoolExecutor(1) as writer:
        try:
            assert len(writer.submit(queue.get_results, 100).result(30)) == count
        finally:
            queue.close()
