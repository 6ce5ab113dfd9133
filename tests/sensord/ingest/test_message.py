import base64
import json
import random
import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sensord.ingest.message import FIELD_NAMES, Message, build_rejection, parse_message
from sensord.ingest.metadata import resolve_time_and_position
from sensord.settings import Settings
from sensord.settings.fleet import InputSettings
from sensord.util.errors import SegmentRejectedError

TOPIC = "sensors/41/audio"
INPUTS = (InputSettings(),)
AUDIO = b"RIFF" + random.Random(0).randbytes(2996 + 1)
AUDIO_BASE64 = base64.b64encode(AUDIO).decode()


def make_json_payload(**fields) -> bytes:
    return json.dumps({"audio": AUDIO_BASE64, **fields}).encode()


def parse_payload(payload=AUDIO, topic=TOPIC, inputs=INPUTS, **properties):
    return parse_message(Message(topic, payload, properties), inputs)


def test_parse_message_returns_same_segment_for_both_payload_forms():
    binary = parse_payload(seq="7", recorded_at="1781091000", latitude="40.7", longitude="-74")
    text = parse_payload(
        make_json_payload(seq=7, recorded_at=1781091000000, latitude=40.7, longitude=-74, sensor_id=41)
    )
    assert binary == text
    assert (binary.sensor_id, binary.audio, binary.metadata.seq) == ("41", AUDIO, 7)


def test_parse_message_accepts_numeric_strings_unknown_fields_and_nulls():
    segment = parse_payload(
        make_json_payload(seq="7", block=547, segment_id=12, battery={"v": 3.3}, latitude=None, hour="")
    )
    assert (segment.segment_id, segment.metadata.seq, segment.metadata.block) == ("12", 7, "547")
    assert segment.metadata.latitude is segment.metadata.hour is None


@pytest.mark.parametrize(
    "payload",
    [
        make_json_payload(audio=base64.encodebytes(AUDIO).decode()),
        make_json_payload(audio=base64.encodebytes(AUDIO).decode().replace("\n", "\r\n")),
        b'{"audio": "%b"}' % base64.encodebytes(AUDIO),  # As a shell script builds it.
        make_json_payload(audio=base64.urlsafe_b64encode(AUDIO).decode().rstrip("=")),
        make_json_payload(audio=f"data:audio/wav;base64,{AUDIO_BASE64}"),
        make_json_payload().replace(b"/", b"\\/"),
        make_json_payload().replace(b"+", b"\\u002B"),
        b"\xef\xbb\xbf \r\n" + make_json_payload() + b"\n",
        json.dumps({"meta": {"audio": "x"}, "audio": AUDIO_BASE64}, indent=2).encode(),
        make_json_payload(photo="A" * 10_000),
    ],
    ids=range(10),
)
def test_parse_message_accepts_base64_variants(payload):
    assert parse_payload(payload).audio == AUDIO


@pytest.mark.parametrize(
    ("payload", "reason", "detail"),
    [
        (make_json_payload(sensor_id="42"), "sensor_mismatch", "'42'.*'41'"),
        (make_json_payload()[:-9], "bad_json", "not valid JSON"),
        (make_json_payload(audio=None), "no_audio", "'audio'"),
        (make_json_payload(audio=[1, 2]), "no_audio", "base64"),
        (make_json_payload(audio="not base64!"), "bad_base64", "base64"),
        (make_json_payload(recorded_at="10/06/2026 12:00"), "bad_metadata", "recorded_at.*RFC 3339"),
        (make_json_payload(week=54), "bad_metadata", "week is 54"),
        (make_json_payload(segment_id="x" * 300), "bad_metadata", "segment_id.*256"),
        (b'{"a":' + b"[" * 100_000, "bad_json", "not valid JSON"),
    ],
    ids=range(9),
)
def test_parse_message_rejects_invalid_payload_with_reason(payload, reason, detail):
    with pytest.raises(SegmentRejectedError, match=detail) as error:
        parse_payload(payload)
    assert error.value.reason == reason


def test_parse_message_rejects_oversized_json_without_allocating():
    payload = b'{"audio": [' + b"{}," * 10_000_000 + b"{}]}"
    tracemalloc.start()
    with pytest.raises(SegmentRejectedError, match="1 MiB"):
        parse_payload(payload)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 100_000


@pytest.mark.parametrize("sensor_id", ["café 1", "a:b", "{a}", "<b>x", "=SUM(A1)", " a", "A"])
def test_parse_message_preserves_sensor_id_text(sensor_id):
    assert parse_payload(topic=f"sensors/{sensor_id}/audio").sensor_id == sensor_id


def test_identity_depends_on_audio_sensor_and_boot_id():
    for fields in ({"segment_id": "a.wav"}, {"seq": "0"}, {"recorded_at": "1781091000"}):
        assert parse_payload(**fields).identity == parse_payload(**fields).identity
        assert parse_payload(**fields).identity != parse_payload(AUDIO + b"x", **fields).identity
        assert parse_payload(**fields).identity != parse_payload(topic="sensors/42/audio", **fields).identity
        assert parse_payload(**fields).identity != parse_payload(boot_id="b", **fields).identity


def test_identity_without_metadata_depends_on_nonce():
    message = Message(TOPIC, AUDIO)
    assert (
        parse_message(message, INPUTS).identity
        == parse_message(message, INPUTS).identity
        != parse_payload().identity
    )
    assert parse_message(message, INPUTS).segment_id == parse_payload().segment_id


def test_parse_message_applies_custom_topics_and_field_names():
    inputs = (
        InputSettings(
            topic="city/+/mic-{sensor_id}/#", fields={"audio": "data", "latitude": "gps.lat", "seq": "n"}
        ),
        InputSettings(topic="uplink", fields={"sensor_id": "device"}),
    )
    payload = json.dumps({"data": AUDIO_BASE64, "gps": {"lat": 59.9}, "n": 3}).encode()
    segment = parse_payload(payload, "city/oslo/mic-7/a/b", inputs)
    assert (segment.sensor_id, segment.audio) == ("7", AUDIO)
    assert (segment.metadata.latitude, segment.metadata.seq) == (59.9, 3)
    assert parse_payload(make_json_payload(device=9), "uplink", inputs).sensor_id == "9"
    for topic, reason in [("uplink", "bad_sensor_id"), ("city/oslo/cam-7", "unknown_topic")]:
        with pytest.raises(SegmentRejectedError) as error:
            parse_payload(AUDIO, topic, inputs)
        assert error.value.reason == reason


@pytest.mark.parametrize("start", [b"{\x00", b' {"\x01', b"{}"])
def test_parse_message_treats_pcm_with_leading_brace_as_pcm(start):
    inputs = (InputSettings(defaults={"encoding": "pcm_s16le", "sample_rate": 16000}),)
    segment = parse_payload(start + AUDIO, inputs=inputs)
    assert (segment.audio, segment.metadata.sample_rate) == (start + AUDIO, 16000)
    assert parse_payload(make_json_payload(sample_rate=8000), inputs=inputs).metadata.sample_rate == 8000


def test_build_rejection_takes_sensor_id_from_topic():
    rejection = build_rejection(
        Message(TOPIC, b"", received_at=5), SegmentRejectedError("empty", "no bytes"), INPUTS
    )
    assert (rejection.sensor_id, rejection.topic, rejection.received_at) == ("41", TOPIC, 5)


def assert_parses_or_rejects(message: Message) -> None:
    with suppress(SegmentRejectedError):
        segment = parse_message(message, INPUTS)
        resolved = resolve_time_and_position(
            segment.metadata, "41", 1781091000000, 1.0, Settings(timezone="Europe/Oslo")
        )
        assert 978307200000 <= resolved.recorded_at <= 1781091060000
        assert len(segment.segment_id.encode()) <= 1024


FIELD_VALUES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(0, 60),
    st.integers(),
    st.floats(),
    st.text(st.characters()),
    st.datetimes().map(str),
    st.tuples(st.datetimes(), st.sampled_from(["Z", "+23:59", "-23:59", "+00:00:30"])).map(
        lambda p: f"{p[0]}{p[1]}"
    ),
    st.lists(st.integers(), max_size=2),
)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.dictionaries(st.sampled_from(FIELD_NAMES), FIELD_VALUES, max_size=3))
def test_parse_message_parses_or_rejects_arbitrary_metadata(fields):
    assert_parses_or_rejects(Message(TOPIC, make_json_payload(**fields)))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    st.sampled_from([0, 1, 1970, 2020, 2026, 9999]),
    st.sampled_from([1, 52, 53]),
    st.integers(0, 6),
    st.integers(0, 23),
)
def test_parse_message_parses_or_rejects_arbitrary_hour_fields(year, week, day, hour):
    assert_parses_or_rejects(Message(TOPIC, make_json_payload(year=year, week=week, day=day, hour=hour)))


def test_parse_message_parses_or_rejects_corrupted_payload():
    rng = random.Random(0)
    valid_payload = make_json_payload(
        audio=AUDIO_BASE64[:160], seq=1, recorded_at="2026-06-10T11:30:00+02:00", segment_id="é"
    )
    fragments = [
        b'"',
        b"\\",
        b"\\u",
        b"\\ud800",
        b"{",
        b"}",
        b"[",
        b":",
        b",",
        b"=",
        b"\xff",
        b"\0",
        b"9" * 5000,
        b"\xef\xbf\xbc",
        b"",
    ]
    for _ in range(5000):
        payload = bytearray(valid_payload)
        for _ in range(rng.randint(1, 3)):
            offset = rng.randrange(len(payload))
            payload[offset : offset + rng.choice([0, 1, 1, 8])] = rng.choice([*fragments, rng.randbytes(1)])
        assert_parses_or_rejects(Message(TOPIC, bytes(payload)))
