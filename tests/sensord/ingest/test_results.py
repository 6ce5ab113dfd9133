import zlib
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord import synth
from sensord.audio.decode import decode
from sensord.ingest.message import Message, parse_message
from sensord.ingest.results import decode_results, encode_results
from sensord.model.segment_results import measure_segments
from sensord.model.tagger import Tagger
from sensord.settings.fleet import InputSettings
from sensord.util.errors import SegmentRejectedError
from tests.support.sounds import encode_audio

HEADER = b"sensord\x01"


@pytest.fixture(scope="module")
def results():
    rng = np.random.default_rng(3)
    samples = synth.GENERATORS["street_bed"](rng, 10, 48_000) / 20
    samples[240_000:336_000] += synth.GENERATORS["car_alarm"](rng, 2, 48_000) / 5
    samples[48_000:120_000] = 0
    segments = [(0, decode(encode_audio(samples)))]
    (segment,) = measure_segments(Tagger.load(device="cpu"), segments, extended_levels=True)
    return segment.results


def change_payload(results, **changes):
    fields = msgpack.unpackb(zlib.decompress(encode_results(results).removeprefix(HEADER)))
    return HEADER + zlib.compress(msgpack.packb(fields | changes))


def test_results_round_trip_in_under_one_kilobyte(results):
    decoded = decode_results(payload := encode_results(results))
    assert results.measurement.spans
    assert (decoded.measurement, decoded.model, decoded.flags) == (
        results.measurement,
        results.model,
        ("dropout",),
    )
    assert decoded.dropouts_s == (pytest.approx((1, 2.5), abs=0.01),)
    assert decoded.thresholds == pytest.approx(
        {key: results.thresholds.get(key, 0.5) for key in decoded.thresholds}, abs=0.001
    )
    assert len(payload) < 1000


@pytest.mark.parametrize(
    "changes",
    [
        {"model": "no id"},
        {"duration": 0},
        {"duration": 3_600_000},
        {"duration": 1000},
        {"flags": ["imported"]},
        {"tags": ["laeq"], "probabilities": [1], "thresholds": [1], "spans": []},
        {"probabilities": [1001]},
        {"thresholds": []},
        {"spans": [[999, 0, 500, -3000, -3000]]},
        {"spans": [[0, 500, 60_000, -3000, -3000]]},
        {"dropouts": [[2000, 1000]]},
        {"laeq": float("nan")},
        {"laeq": 24_300},
        {"laeq": 0, "lamax": -100},
        {"step_laeq": [0]},
        {"histogram": [10_000, 10_000]},
        {"extended": [0]},
    ],
    ids=str,
)
def test_decode_results_rejects_invalid_field(results, changes):
    with pytest.raises(SegmentRejectedError) as error:
        decode_results(change_payload(results, **changes))
    assert error.value.reason == "bad_results"


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"sensord\x02", "upgrade"),
        (HEADER + b"text", "invalid"),
        (HEADER + zlib.compress(bytes(2**24)), "exceed"),
    ],
    ids=["version", "not zlib", "oversized"],
)
def test_decode_results_rejects_invalid_envelope(payload, cause):
    with pytest.raises(SegmentRejectedError, match=cause):
        decode_results(payload)


@given(changes=st.dictionaries(st.integers(0, 999), st.integers(0, 255), min_size=1, max_size=3))
def test_decode_results_fuzzed_payload_is_valid_or_rejected(results, changes):
    packed = zlib.decompress(encode_results(results).removeprefix(HEADER))
    packed = bytes(changes.get(index, byte) for index, byte in enumerate(packed))
    with suppress(SegmentRejectedError):
        assert all(
            0 <= p <= 1 for p in decode_results(HEADER + zlib.compress(packed)).measurement.tags.values()
        )


def test_parse_message_accepts_results_only_if_input_opts_in(results):
    message = Message("sensors/41/audio", encode_results(results))
    with pytest.raises(SegmentRejectedError, match="accept_results"):
        parse_message(message, [InputSettings()])
    segment = parse_message(message, [InputSettings(accept_results=True, defaults={"encoding": "s16le"})])
    assert (segment.is_results, segment.metadata.pcm_format) == (True, None)
