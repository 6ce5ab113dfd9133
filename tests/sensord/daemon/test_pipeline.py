import tracemalloc

import numpy as np
import pytest

from sensord.daemon import pipeline
from sensord.domain.entry import Entry
from sensord.ingest.message import Message
from sensord.model.tagger import Tagger
from sensord.settings import Settings
from sensord.subscriber.work_queue import Delivery, DeliveryState
from tests.support.daemon import make_wav
from tests.support.sounds import encode_audio, make_noise

RECEIVED_AT_MS = 1781091000000


@pytest.fixture(scope="module")
def tagger():
    return Tagger.load(device="cpu")


def make_delivery(payload: bytes, sensor: str = "41", **properties: object) -> Delivery:
    user_properties = {name: str(value) for name, value in properties.items()}
    return Delivery(
        Message(f"sensors/{sensor}/audio", payload, user_properties, RECEIVED_AT_MS), DeliveryState(1, 0)
    )


def run_pipeline(tagger, *batch, settings=None, capture=None):
    return pipeline.process_batch(batch, tagger, settings or Settings(), capture)


def test_process_batch_returns_one_outcome_per_message(tagger):
    batch = [
        make_delivery(make_wav(seed=1)),
        make_delivery(b""),
        make_delivery(make_wav(12, seed=2)),
        make_delivery(b"{"),
        make_delivery(make_wav(2)),
    ]
    outcomes = run_pipeline(tagger, *batch)
    assert [isinstance(outcome, Entry) for outcome in outcomes] == [True, False, True, False, True]
    assert outcomes == [run_pipeline(tagger, delivery)[0] for delivery in batch]


def test_process_batch_lists_supported_pcm_encodings_in_rejection(tagger):
    [rejection] = run_pipeline(tagger, make_delivery(bytes(48_000), encoding="pcm_s23le", sample_rate=16_000))
    assert "pcm_s16le" in rejection.detail


def test_process_batch_decodes_headerless_pcm_only_with_sample_rate(tagger):
    stereo = np.repeat(make_noise(1, 16_000), 2).astype("<f4").tobytes()
    no_rate, multichannel, with_header = run_pipeline(
        tagger,
        make_delivery(stereo, encoding="pcm_f32le"),
        make_delivery(stereo, encoding="PCM_F32LE", sample_rate="16000.0", channels=2),
        make_delivery(make_wav(2), encoding="wav", sample_rate=8000),
    )
    assert no_rate.reason == "no_sample_rate"
    assert (multichannel.duration, multichannel.flags) == (1, ("narrowband", "time_estimated"))
    assert with_header.duration == 2


def test_process_batch_ignores_out_of_distribution_context(tagger):
    hourly = {"week": 20, "day": 2, "hour": 9}
    distant, unknown = run_pipeline(
        tagger,
        make_delivery(make_wav(), year=2003, latitude=-33.9, longitude=151.2, **hourly),
        make_delivery(make_wav(), **hourly),
    )
    assert distant.tags == unknown.tags
    assert (distant.latitude, unknown.latitude) == (-33.9, None)


def test_process_batch_rejects_only_message_with_internal_error(tagger, monkeypatch):
    decode = pipeline.decode
    monkeypatch.setattr(pipeline, "decode", lambda data, pcm: decode(data, pcm) if data else 1 / 0)
    rejection, entry = run_pipeline(tagger, make_delivery(b""), make_delivery(make_wav()))
    assert (rejection.reason, entry.duration) == ("internal_error", 0.5)


def test_process_batch_propagates_inference_error(tagger, monkeypatch):
    monkeypatch.setattr(tagger, "measure_batch", lambda batch: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        run_pipeline(tagger, make_delivery(make_wav()))


def test_process_batch_skips_capture_for_opted_out_sensor(tagger):
    settings, submitted = Settings(capture={"enabled": True}, sensors={"private": {"capture": False}}), []
    batch = make_delivery(make_wav(), "private"), make_delivery(make_wav(), "open")
    run_pipeline(
        tagger, *batch, settings=settings, capture=lambda entry, *_: submitted.append(entry.sensor_id)
    )
    assert submitted == ["open"]


def test_process_batch_bounds_memory_of_decoded_audio(tagger):
    settings, submitted = Settings(capture={"enabled": True}), []
    silence = encode_audio(np.zeros(100 * 48_000), container="FLAC")

    def measure_peak_bytes(count):
        batch = [make_delivery(silence, seq=seq) for seq in range(count)]
        tracemalloc.start()
        try:
            run_pipeline(
                tagger, *batch, settings=settings, capture=lambda entry, *_: submitted.append(entry.seq)
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(6) < 1.2 * measure_peak_bytes(1)
    assert submitted == [*range(6), 0]
