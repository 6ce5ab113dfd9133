"""The outbox, format versions 1 and 2.

Each fixture is a state directory in which `OUTCOMES` was appended to a new outbox: version 1 by sensord at
commit 6790f67, and version 2 with `V2_ENTRY` after them.
"""

import shutil
from dataclasses import MISSING, fields, replace
from pathlib import Path

from sensord.domain.entry import Entry, Rejection
from sensord.domain.entry_details import EntryDetails
from sensord.domain.measurement import ExtendedLevels, TagSpan
from sensord.store.outbox import Outbox

FIXTURES_DIRECTORY = Path(__file__).parent / "fixtures"
OUTCOMES = [
    Entry(
        sensor_id="Café 41",
        segment_id="clip-1",
        recorded_at=1_780_315_200_000,
        received_at=1_780_315_211_000,
        duration=10.0,
        latitude=59.91,
        longitude=10.75,
        model="street@1",
        flags=("clipped", "narrowband"),
        laeq_dbfs=-50.25,
        lamax_dbfs=-44.5,
        laeq=69.75,
        lamax=75.5,
        tags={"coarse.engine": 0.125, "fine.jackhammer": 0.75},
        identity="identity-1",
        thresholds={"coarse.engine": 0.5, "fine.jackhammer": 0.3},
        timezone="Europe/Oslo",
        seq=7,
        boot_id="boot-a",
    ),
    Rejection(
        sensor_id="42",
        topic="sensors/42/audio",
        reason="corrupt",
        detail="unpaired surrogate: \udcff",
        received_at=1_780_315_212_000,
        identity="identity-2",
    ),
    Entry(
        sensor_id="42",
        segment_id="",
        recorded_at=1_780_315_210_000,
        received_at=1_780_315_213_000,
        duration=2.5,
        model="street@1",
        laeq_dbfs=-61.0,
        lamax_dbfs=-58.0,
        tags={"coarse.engine": 0.0, "fine.jackhammer": 0.0},
        identity="identity-3",
    ),
]
V2_ENTRY = replace(
    OUTCOMES[0],
    seq_count=100,
    extended=ExtendedLevels(-45.5, -30.25, (-70.0, -65.5)),
    details=EntryDetails(
        (-50.25, None),
        (-44.5, None),
        {-50: 500},
        (TagSpan("fine.jackhammer", 0, 0.5, 0.75, -50.25, -44.5),),
        ((500, 1000),),
    ),
)


def replay_fixture(version, directory):
    shutil.copytree(FIXTURES_DIRECTORY / version / "outbox", directory, dirs_exist_ok=True)
    outbox, replayed = Outbox(directory, 10**6), []
    outbox.replay_batch(replayed.extend, 100)
    assert (len(outbox), outbox.lost_row_count) == (0, 0)
    assert not [path for path in directory.rglob("*") if path.is_file()]
    return replayed


def test_outbox_replays_v1_entries_and_rejections(tmp_path):
    assert replay_fixture("v1", tmp_path) == OUTCOMES


def test_outbox_replays_v2_entries_and_rejections(tmp_path):
    assert replay_fixture("v2", tmp_path) == [*OUTCOMES, V2_ENTRY]


def test_outbox_round_trips_every_field_of_entry(tmp_path):
    defaults = {field.name: field.default for field in fields(Entry) if field.default is not MISSING}
    assert [name for name, default in defaults.items() if getattr(V2_ENTRY, name) == default] == []
    Outbox(tmp_path, 10**6).put_outcomes([V2_ENTRY])
    Outbox(tmp_path, 10**6).replay_batch((replayed := []).extend, 1)
    assert replayed == [V2_ENTRY]
