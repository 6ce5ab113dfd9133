from itertools import pairwise

import pytest

from sensord.domain.pcm import PcmFormat
from sensord.publisher import stream, stream_clock
from sensord.publisher.stream import split_stream
from sensord.publisher.stream_clock import RawSegment, StreamClock

PCM_FORMAT, BOOT_TIME_S = PcmFormat("pcm_s16le", 100), 1.7e9
SECOND = b"ab" * 100


@pytest.fixture(autouse=True)
def system_clock(monkeypatch):
    times_s = {"uptime": 0, "boot": BOOT_TIME_S}
    monkeypatch.setattr(stream, "get_uptime_s", lambda: times_s["uptime"])
    monkeypatch.setattr(stream_clock, "get_boot_time_s", lambda: times_s["boot"])
    return times_s


def stamp_arrivals(clock, arrivals_s):
    """Return the start times of 10 s segments."""
    segments = (RawSegment(b"", PCM_FORMAT, 10, arrival_s) for arrival_s in arrivals_s)
    return [stamped.start_s for segment in segments for stamped in clock.add_segment(segment)]


def split_arrivals(system_clock, arrivals_s):
    """Return the start, duration and preceding gap of each segment, given the arrival of each second."""

    def iter_chunks():
        for arrival_s in arrivals_s:
            while system_clock["uptime"] + 1 < arrival_s:
                system_clock["uptime"] += 1
                yield b""
            system_clock["uptime"] = arrival_s
            yield SECOND

    segments = split_stream(iter_chunks(), PCM_FORMAT, 10, StreamClock())
    return [
        (round(start_s - BOOT_TIME_S, 1), raw.duration_s, round(gap_s)) for raw, start_s, gap_s in segments
    ]


def test_clock_corrects_drift_over_one_week():
    arrivals_s = [index * 10.001 + 0.3 * (index % 2) for index in range(1, 60_000)]
    starts_s = stamp_arrivals(StreamClock(), arrivals_s)
    assert max(abs(later - earlier - 10) for earlier, later in pairwise(starts_s)) < 0.011
    assert starts_s[-1] + 10 == pytest.approx(BOOT_TIME_S + arrivals_s[-1], abs=0.5)


def test_clock_follows_wall_clock_step(system_clock):
    system_clock["boot"] = 0
    starts_s = stamp_arrivals(clock := StreamClock(), [30, 40])
    system_clock["boot"] = BOOT_TIME_S
    assert starts_s + stamp_arrivals(clock, [50, 60]) == [20, 30, BOOT_TIME_S + 40, BOOT_TIME_S + 50]


def test_clock_with_start_time_ignores_arrival_times():
    assert stamp_arrivals(StreamClock(1000), [5, 500, 501]) == [1000, 1010, 1020]


@pytest.mark.parametrize("stall_s", [3, 14, 55])
@pytest.mark.parametrize("stall_start_s", [10, 14, 19])
def test_split_stream_stall_without_loss_keeps_times_contiguous(system_clock, stall_start_s, stall_s):
    stall = range(stall_start_s + 1, stall_start_s + stall_s)
    segments = split_arrivals(
        system_clock, [stall.stop if end_s in stall else end_s for end_s in range(1, 101)]
    )
    ends_s = [start_s + duration_s for start_s, duration_s, _ in segments]
    assert [start_s for start_s, *_ in segments] == pytest.approx([0, *ends_s[:-1]], abs=0.11)
    assert (ends_s[-1], {gap_s for *_, gap_s in segments}) == (pytest.approx(100, abs=0.11), {0})


def test_split_stream_stall_with_loss_leaves_gap_at_stall(system_clock):
    segments = split_arrivals(system_clock, [*range(1, 15), *range(29, 59)])
    assert segments == [(0, 10, 0), (10, 4, 0), (28, 10, 14), (38, 10, 0), (48, 10, 0)]


def test_split_stream_duty_cycled_source_has_time_of_each_period(system_clock):
    segments = split_arrivals(
        system_clock, [start_s + end_s for start_s in (0, 60, 600) for end_s in range(1, 11)]
    )
    assert [start_s for start_s, *_ in segments] == [0, 60, 600]


def test_split_stream_ends_segment_on_stall_at_frame_boundary(system_clock):
    def iter_chunks():
        yield SECOND + b"a"
        system_clock["uptime"] = 6
        yield b""
        yield b"b" + b"ab" * 49

    segments = split_stream(iter_chunks(), PCM_FORMAT, 10, StreamClock(0))
    assert [(start_s, raw.pcm) for raw, start_s, _ in segments] == [(0, SECOND), (1, b"ab" * 50)]
