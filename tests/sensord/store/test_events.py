import math
import random
from dataclasses import replace

import pytest

from sensord.analytics.events import join_spans
from sensord.domain.measurement import TagSpan
from sensord.domain.timezones import DAY_MS, HOUR_MS
from sensord.store import days
from sensord.store.writer import Writer
from tests.support.entries import cut_recording, make_entry, make_measured_entry, parse_time_ms

NOON_MS = parse_time_ms("2026-06-01T12:00")
TAG = "fine.jackhammer"


def test_event_across_two_segments_has_its_own_times_and_levels(writer, reader, client):
    levels = [-70.0] * 14 + [-40.0] * 6 + [-30.0] * 6 + [-70.0] * 14
    writer.write_outcomes([cut_recording(NOON_MS, levels, step) for step in (20, 0)])
    client.delete("sensord:{41}:tags", "sensord:{41}:details")
    [event] = reader.events("41")
    assert (event.tag, event.started_at - NOON_MS, event.duration_s, event.probability) == (TAG, 7000, 6, 0.9)
    laeq = 10 * math.log10((1e8 + 1e9) / 2)
    expected = laeq, 91, laeq + 10 * math.log10(6)
    assert (event.laeq, event.lamax, event.sel) == pytest.approx(expected, abs=0.005)
    assert (event.laeq_dbfs + 120, event.lamax_dbfs + 120, event.sel_dbfs + 120) == pytest.approx(
        expected, abs=0.005
    )


@pytest.mark.parametrize("seed", range(6))
def test_shuffled_and_repeated_deliveries_to_two_daemons_give_events_of_whole_recording(
    settings, writer, reader, seed
):
    rng, start_ms, levels = random.Random(seed), parse_time_ms("2026-06-01T23:55:03"), []
    while len(levels) < 1200:
        levels += [rng.choice([-70.0, -60.0, -40.0, -30.5])] * rng.choice([1, 2, 3, 4, 30])
    zone, step_count = rng.choice(["UTC", "Asia/Kathmandu"]), rng.choice([3, 20, 240])
    entries = [
        cut_recording(start_ms, levels, i, step_count, timezone=zone)
        for i in range(0, len(levels), step_count)
    ]
    resent = [replace(entry, identity=f"resent-{i}") for i, entry in enumerate(rng.choices(entries, k=10))]
    deliveries = entries + resent + rng.choices(entries, k=10)
    rng.shuffle(deliveries)
    with Writer(settings) as second_writer:
        for index in range(0, len(deliveries), 7):
            rng.choice([writer, second_writer]).write_outcomes(deliveries[index : index + 7])
    spans = join_spans(cut_recording(start_ms, levels, 0, len(levels)).details.spans)
    events = list(reader.events("41"))
    times = [((event.started_at - start_ms) / 1000, (event.ended_at - start_ms) / 1000) for event in events]
    assert times == [(span.start, span.end) for span in spans]
    assert [event.lamax_dbfs for event in events] == [span.lamax_dbfs for span in spans]
    assert [event.laeq_dbfs for event in events] == pytest.approx(
        [span.laeq_dbfs for span in spans], abs=0.021
    )


def test_join_spans_joins_pauses_of_up_to_one_second_per_tag():
    spans = [TagSpan("a", 5.5, 6, 0.7, -40, -35), TagSpan("b", 1, 5, 0.6, -50, -45)]
    spans += [TagSpan("a", 3, 4, 0.9, -30, -20), TagSpan("a", 1, 2, 0.5, -40, -39)]
    assert join_spans(spans) == [TagSpan("a", 1, 4, 0.9, -32.6, -20), spans[1], spans[0]]
    assert join_spans([]) == []


def test_event_of_several_days_is_returned_whole_and_once(writer, reader, client, monkeypatch):
    monkeypatch.setattr(days, "EVENT_DAYS_PER_PAGE", 1)
    writer.write_outcomes(
        [make_entry(NOON_MS + i * HOUR_MS // 2, duration=1800.0, jackhammer=0.35) for i in range(144)]
    )
    for bounds in ((None, None), (NOON_MS, NOON_MS + 1)):
        assert [(e.started_at, e.ended_at) for e in reader.events("41", *bounds)] == [
            (NOON_MS, NOON_MS + 3 * DAY_MS)
        ]
    assert list(reader.events("41", NOON_MS + 1)) == list(reader.events("41", NOON_MS + DAY_MS // 2)) == []
    key = f"sensord:{{41}}:events:{NOON_MS // DAY_MS + 1}"
    assert [client.hstrlen(key, field) for field in client.hkeys(key)] == [27] * 24


def test_partly_calibrated_event_has_only_dbfs_levels(writer, reader):
    writer.write_outcomes(
        [cut_recording(NOON_MS, [-40.0] * 40, step, calibration_db=db) for step, db in ((0, None), (20, 120))]
    )
    [event] = reader.events("41")
    assert (event.duration_s, event.laeq, event.lamax, event.sel, event.laeq_dbfs) == (
        20,
        None,
        None,
        None,
        -40,
    )


def test_loudest_events_are_ranked_and_filtered(writer, reader):
    writer.write_outcomes(
        [
            make_measured_entry(NOON_MS + 10 * DAY_MS * i, [level] * 4, [(0, 1)], **overrides)
            for i, (level, overrides) in enumerate(
                [
                    (-40.0, {}),
                    (-10.0, {"calibration_db": None}),
                    (-20.0, {"flags": ("clipped",)}),
                    (-30.0, {"tag": "coarse.engine"}),
                ]
            )
        ]
    )

    def list_levels(count, **filters):
        return [event.laeq_dbfs for event in reader.find_loudest_events("41", None, None, count, **filters)]

    assert (list_levels(9), list_levels(2)) == ([-20, -30, -40, -10], [-20, -30])
    assert list_levels(1, tag=TAG, exclude=["clipped"]) == [-40]
    assert reader.find_loudest_events("42", None, None) == []


def test_source_share_comes_from_event_seconds(writer, reader):
    writer.write_outcomes([make_measured_entry(NOON_MS, [-40.0] * 4 + [-30.0] * 16, [(0, 2)])])
    [source], [hour] = reader.ledger("41").sources(), reader.hourly("41")
    assert (source.time_share, source.level) == (0.2, 80)
    assert source.energy_share == pytest.approx(2e8 / (2e8 + 8e9), abs=1e-4)
    assert (hour.tags[TAG].present_s, hour.tags[TAG].event_s, hour.tags[TAG].event_laeq) == (10, 2, 80)
