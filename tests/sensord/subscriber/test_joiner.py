import random
import resource
from collections import deque
from contextlib import closing
from itertools import count
from types import SimpleNamespace

import pytest
import xxhash

from sensord.ingest.message import Message
from sensord.settings.fleet import InputSettings
from sensord.subscriber import joiner as joiner_module
from sensord.subscriber.chunks import ChunkParser, convert_to_chunk
from sensord.subscriber.delivery_journal import ACKNOWLEDGED, DeliveryJournal
from sensord.subscriber.joiner import ChunkJoiner
from sensord.subscriber.work_queue import CRASHED, MAX_CRASH_COUNT, Delivery, DeliveryState, WorkQueue
from tests.support.chunks import START_S, make_pcm_input
from tests.support.daemon import make_wav

RATE, CHUNK_BYTES = 4000, 800


def make_message(sensor="41", index=0, size=CHUNK_BYTES, **properties):
    payload = index.to_bytes(4) * (size // 4)
    return Message(
        f"sensors/{sensor}/audio", payload, {name: str(value) for name, value in properties.items()}
    )


class JoinerHarness:
    """One life of a daemon's joiner, on a broker that preserves neither packet ids nor DUP."""

    def __init__(self, directory, limit_bytes=10**9, **input_values):
        self.parser = ChunkParser([InputSettings(**make_pcm_input(RATE, **input_values))])
        self.queue, self.journal = WorkQueue(10**9, 1), DeliveryJournal(directory / "logbook")
        self.joiner = ChunkJoiner(self.queue, self.journal, directory / "chunks.sqlite", limit_bytes)
        self.joiner.recover_spool(self.parser)
        self.connect()

    def connect(self):
        self.journal.start_connection(session_present=True)
        self.unacknowledged = deque()

    def close(self):
        self.joiner._spool.close()
        self.journal.close()
        self.queue.wakeup_socket.close()

    def receive_message(self, message):
        digest = xxhash.xxh3_64_intdigest(
            ascii((message.topic, message.properties)).encode() + message.payload
        )
        claimed = self.journal.claim_redelivery(digest, 1, has_dup_flag=False)
        record = claimed or self.journal.create_record(digest, 1, 0)
        message = Message(message.topic, message.payload, message.properties, 0, record.nonce)
        self.unacknowledged.append(state := DeliveryState(1, 0, record))
        chunk = convert_to_chunk(self.parser.parse_pcm_message(message))
        self.joiner.add_chunk(chunk, Delivery(message, state), is_redelivery=bool(claimed))

    def get_segments(self):
        self.batch = self.queue.get_batch(10**6) if self.queue.in_flight_count else []
        return [delivery.segment for delivery in self.batch]

    def mark_stored(self):
        self.queue.mark_stored(len(self.batch))
        self.joiner.release_stored()

    def acknowledge_stored(self):
        records = []
        while self.unacknowledged and self.unacknowledged[0].stored:
            records.append(self.unacknowledged.popleft().record)
        self.journal.set_state(records, ACKNOWLEDGED)
        return len(records)


def join_messages(directory, messages, **values):
    with closing(JoinerHarness(directory, **values)) as harness:
        for message in messages:
            harness.receive_message(message)
        harness.joiner.close_all()
        return [len(segment.audio) / CHUNK_BYTES for segment in harness.get_segments()]


@pytest.mark.parametrize(
    ("properties", "expected_counts"),
    [
        ([{}] * 230, [100, 100, 30]),
        ([{"seq": seq} for seq in (0, 1, 2, 4, 5, 0)], [3, 2, 1]),
        ([{"seq": seq, "boot_id": seq // 2} for seq in range(4)], [2, 2]),
        ([{"recorded_at": START_S + offset} for offset in (0, 0.12, 0.19, 0.4, 0.5)], [3, 2]),
        ([{"recorded_at": START_S + index // 10 + 3 * (index >= 25)} for index in range(30)], [25, 5]),
        ([{"recorded_at": f"2025-06-01T12:00:0{offset}"} for offset in (0.5, 0.6, 2.7)], [2, 1]),
        ([{}, {}, {"sample_rate": 8000}], [2, 1]),
    ],
)
def test_joiner_ends_segment_at_duration_gap_or_format_change(tmp_path, properties, expected_counts):
    messages = [make_message(index=index, **values) for index, values in enumerate(properties)]
    assert join_messages(tmp_path, messages) == expected_counts


def test_joiner_never_exceeds_join_s(tmp_path):
    messages = [make_message(index=index, size=15 * CHUNK_BYTES) for index in range(7)]
    assert join_messages(tmp_path, messages, join_s=5) == [45, 45, 15]


def test_joiner_drops_resent_chunks_but_keeps_equal_unidentified_ones(tmp_path):
    resent = [make_message(index=seq, seq=seq) for seq in (*range(102), *range(98, 110))]
    assert join_messages(tmp_path, [*resent, *[make_message("42")] * 3]) == [100, 10, 3]


def test_joiner_ends_segment_after_pause_unless_not_reading(tmp_path, monkeypatch):
    clock = SimpleNamespace(now_s=0, monotonic=lambda: clock.now_s)
    monkeypatch.setattr(joiner_module, "time", clock)
    with closing(JoinerHarness(tmp_path)) as harness:
        harness.receive_message(make_message())
        for is_reading in [False] * 10 + [True] * 5:
            assert not harness.queue.in_flight_count
            clock.now_s += 1
            harness.joiner.close_paused(is_reading=is_reading)
        assert (harness.queue.in_flight_count, harness.joiner.size_bytes) == (1, 0)


def test_joiner_ends_sparse_segment_after_twice_join_s(tmp_path, monkeypatch):
    seconds = count()
    monkeypatch.setattr(joiner_module, "time", SimpleNamespace(monotonic=lambda: next(seconds)))
    assert join_messages(tmp_path, [make_message(index=index) for index in range(30)]) == [22, 8]


def test_joiner_bounds_memory_for_any_sensor_count(tmp_path):
    with closing(JoinerHarness(tmp_path, limit_bytes=100_000)) as harness:
        for sensor in range(500):
            harness.receive_message(make_message(sensor))
            assert harness.joiner.size_bytes <= 100_000
        harness.joiner.close_all()
        assert len(harness.get_segments()) == 500
    assert [path.name for path in tmp_path.iterdir()] == ["logbook"]


@pytest.mark.parametrize(
    ("message", "input_values"),
    [
        (make_message(segment_id="a"), {}),
        (make_message(size=20 * CHUNK_BYTES), {}),
        (make_message(size=0), {}),
        (make_message(sample_rate=0), {}),
        (make_message(channels=0), {}),
        (make_message(seq="x"), {}),
        (make_message(), {"join_under_s": 0}),
        (Message("sensors/41/audio", make_wav(0.1)), {}),
    ],
)
def test_parser_passes_other_messages_on_unjoined(message, input_values):
    segment = ChunkParser([InputSettings(**make_pcm_input(RATE, **input_values))]).parse_pcm_message(message)
    assert not (segment and convert_to_chunk(segment))


@pytest.mark.parametrize("on_disk", [False, True])
@pytest.mark.parametrize("seed", range(3))
def test_joiner_stores_each_chunk_once_through_crashes_at_every_stage(tmp_path, seed, on_disk):
    generator, sent_count, stored = random.Random(seed), 300, {}
    sensors = [generator.randrange(4) for _ in range(sent_count)]
    broker_queue = deque(make_message(sensor, index) for index, sensor in enumerate(sensors))
    values = {"join_s": 1, "join_on_disk": on_disk}
    harness, position = JoinerHarness(tmp_path, **values), 0

    def inject_fault():
        nonlocal harness, position
        if (draw := generator.random()) > 0.02:
            return False
        if draw < 0.012:
            harness.close()
            harness = JoinerHarness(tmp_path, **values)
        else:
            harness.connect()
        position = 0
        return True

    while broker_queue or harness.joiner.size_bytes or harness.queue.in_flight_count:
        if position < len(broker_queue):
            harness.receive_message(broker_queue[position])
            position += 1
        else:
            harness.journal.retire_candidates()
            harness.joiner.close_all()
        if generator.random() < 0.3:
            harness.joiner.sync_spool()
        if inject_fault():
            continue
        stored.update((segment.identity, segment.audio) for segment in harness.get_segments())
        if harness.batch and generator.random() < 0.2:  # A crash between the write and the journal.
            harness.close()
            harness, position = JoinerHarness(tmp_path, **values), 0
            continue
        harness.mark_stored()
        acknowledged_count = harness.acknowledge_stored()
        if not inject_fault():  # Otherwise the PUBACKs are lost.
            position -= acknowledged_count
            for _ in range(acknowledged_count):
                broker_queue.popleft()
    harness.close()
    audio = b"".join(stored.values())
    indices = sorted(int.from_bytes(audio[start : start + 4]) for start in range(0, len(audio), CHUNK_BYTES))
    assert indices == list(range(sent_count))
    assert not (tmp_path / "chunks.sqlite").exists()


def test_joiner_starts_with_corrupt_spool(tmp_path):
    (tmp_path / "chunks.sqlite").write_bytes(b"\xff" * 10_000)
    assert join_messages(tmp_path, [make_message()], join_on_disk=True) == [1]


def write_spool(directory, sensors):
    """Leave one chunk of each sensor in the spool, as a crash does."""
    with closing(JoinerHarness(directory, join_on_disk=True)) as harness:
        for sensor in sensors:
            harness.receive_message(make_message(sensor))
        harness.joiner.sync_spool()


def test_joiner_starts_on_full_disk_and_retains_spool(tmp_path):
    write_spool(tmp_path, ["41"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        JoinerHarness(tmp_path, join_on_disk=True).close()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert join_messages(tmp_path, [make_message("42", size=2 * CHUNK_BYTES)], join_on_disk=True) == [1, 2]


@pytest.mark.parametrize(
    ("sample_values", "offsets_s", "expected_counts"),
    [
        ([0] * 120, [index // 10 for index in range(120)], [100, 20]),
        ([1, 2, 2, 3], [0, 0, 0, 0], [3]),
        ([0] * 6, [0, 0.1, 0.1, 0, 0.1, 0.2], [3]),
    ],
    ids=["silence", "resent_audio", "resent_silence_with_fractional_times"],
)
def test_joiner_distinguishes_silence_from_resends(tmp_path, sample_values, offsets_s, expected_counts):
    messages = [
        make_message(index=value, recorded_at=START_S + offset_s)
        for value, offset_s in zip(sample_values, offsets_s, strict=True)
    ]
    assert join_messages(tmp_path, messages) == expected_counts


def test_joiner_rejects_only_recovered_segment_that_crashes_repeatedly(tmp_path):
    write_spool(tmp_path, ["41", "42"])
    for crash_count in range(MAX_CRASH_COUNT + 1):
        with closing(JoinerHarness(tmp_path, join_on_disk=True)) as harness:
            harness.journal.retire_candidates()
            poison, other = (harness.queue.get_batch(1)[0] for _ in range(2))
            assert (poison.crash_count, other.crash_count, other.rejection_cause) == (crash_count, 0, None)
            assert poison.rejection_cause is (CRASHED if crash_count == MAX_CRASH_COUNT else None)
            if poison.rejection_cause:
                harness.queue.mark_stored(2)
                harness.joiner.release_stored()
            elif poison.state.record:
                harness.journal.set_in_progress([poison.state.record], True)
    assert not (tmp_path / "chunks.sqlite").exists()
