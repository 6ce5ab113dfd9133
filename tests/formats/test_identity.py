"""The deduplication identity is stored in Redis, so it must not change between releases.

The expected digests were computed by the message parser of commit 6790f67, from the messages below.
"""

import base64
import json

import pytest

from sensord.ingest.message import Message, build_rejection, parse_message
from sensord.settings.fleet import InputSettings
from sensord.util.errors import SegmentRejectedError

TOPIC = "sensors/41/audio"
AUDIO = b"RIFF" + bytes(range(256))
NONCE = bytes(range(8))
ALL_FIELDS = {
    "segment_id": "clip-7",
    "recorded_at": "2026-06-10T08:00:00.250-04:00",
    "year": "2026",
    "week": "24",
    "day": "2",
    "hour": "8",
    "latitude": "40.73",
    "longitude": "-73.99",
    "borough": "1",
    "block": "547",
    "seq": "12",
    "boot_id": "b00t",
    "encoding": "s16le",
    "sample_rate": "48000",
    "channels": "2",
}
CASES = {
    "all_fields": (ALL_FIELDS, "014eec4e23579fb1f548af99146a50a9"),
    "no_fields": ({}, "576f09e18b6784f958fe5cf5cbaa1c3e0001020304050607"),
    "seq_zero": ({"seq": "0"}, "477090103cdc1be18627e0b758ef0aca"),
    "hour_fields": (
        {"year": "2019", "week": "1", "day": "0", "hour": "0"},
        "322a646ed3f55d5c7c817b6c6008da16",
    ),
    "unix_seconds": ({"recorded_at": "1781092800"}, "1842720614b14a545aab0a9905934288"),
    "unix_milliseconds": ({"recorded_at": "1781092800123"}, "7bc214ced1a7fcfd42729a3e389ccc34"),
    "utc_time": ({"recorded_at": "2026-06-10T12:00:00Z"}, "463b6e4103e4fb616dcdcd12dfe349f0"),
    "naive_time": ({"recorded_at": "2026-06-10 12:00"}, "52ae82bc7e58da1dc4586a75a1192d8f"),
    "leap_second": ({"recorded_at": "2016-12-31T23:59:60Z"}, "c46c43ea9e3aefc018010b949206c597"),
    "nan_time": ({"recorded_at": "nan"}, "576f09e18b6784f958fe5cf5cbaa1c3e"),
    "escaped_text": ({"segment_id": 'Bjørvika "東"\n\\'}, "93f3085b93427b808d9ea08413334be2"),
    "non_finite_position": (
        {"seq": "1", "latitude": "nan", "longitude": "-inf"},
        "f9b8cf60bce9a74393a3c31417151df7",
    ),
    "exponent_position": (
        {"seq": "1", "latitude": "1e-7", "longitude": "1e22"},
        "31b87419b1537ee51b82f704c0b90ce6",
    ),
}


@pytest.mark.parametrize(("properties", "expected"), CASES.values(), ids=CASES)
def test_identity_matches_release_for_both_payload_forms(properties, expected):
    json_payload = json.dumps(properties | {"audio": base64.b64encode(AUDIO).decode()}).encode()
    for message in (Message(TOPIC, AUDIO, properties, 0, NONCE), Message(TOPIC, json_payload, {}, 0, NONCE)):
        segment = parse_message(message, [InputSettings()])
        assert segment.identity == expected
        assert segment.segment_id == properties.get("segment_id", expected[:32])


def test_rejection_identity_matches_release():
    rejection = build_rejection(
        Message(TOPIC, AUDIO, {}, 0, NONCE),
        SegmentRejectedError("corrupt", "invalid header"),
        [InputSettings()],
    )
    assert rejection.identity == "c617130cc53814e7cd65dbbf2ff735ab0001020304050607"
