"""The starter model's tags are invariant to the audio's format, gain and duration."""

import numpy as np
import pytest
import soundfile
import soxr

from sensord import synth
from sensord.audio.decode import decode
from sensord.model.tagger import Tagger
from tests.support.sounds import encode_audio


@pytest.fixture(scope="module")
def predict_coarse():
    tagger = Tagger.load(device="cpu")
    return lambda data: np.array(
        [p for key, p in tagger.tag(decode(data)).items() if key.startswith("coarse")]
    )


@pytest.fixture(scope="module")
def clips(shared):
    return [
        soundfile.read(path, dtype="float32")[0]
        for path in sorted((shared / "data/sonyc/audio").iterdir())[::19]
    ]


def make_encoder(rate, **options):
    return lambda clip: encode_audio(soxr.resample(clip, 48_000, rate), rate, **options)


LOSSLESS_ENCODERS = {
    "24-bit": make_encoder(48_000, subtype="PCM_24"),
    "32 kHz": make_encoder(32_000),
    "44.1 kHz FLAC": make_encoder(44_100, container="FLAC"),
    "96 kHz float": make_encoder(96_000, subtype="FLOAT"),
    "20 dB louder": lambda clip: encode_audio(clip * 10, subtype="FLOAT"),
    "50 dB quieter": lambda clip: encode_audio(clip / 316, subtype="FLOAT"),
    "offset": lambda clip: encode_audio(clip + 0.2),
    "dead and opposite channels": lambda clip: encode_audio(np.stack([0 * clip, -clip, clip], axis=1)),
}
LOSSY_ENCODERS = {
    "Vorbis": make_encoder(48_000, container="OGG"),
    "Opus": make_encoder(48_000, container="OGG", subtype="OPUS"),
    "MP3": make_encoder(48_000, container="MP3"),
    "16 kHz": make_encoder(16_000),
    "8 kHz A-law": lambda clip: make_encoder(8_000, subtype="ALAW")(clip / np.abs(clip).max() / 2),
}


@pytest.mark.parametrize("variant", LOSSLESS_ENCODERS | LOSSY_ENCODERS)
def test_starter_tags_are_invariant_to_encoding(predict_coarse, clips, variant):
    errors = [
        np.abs(
            predict_coarse((LOSSLESS_ENCODERS | LOSSY_ENCODERS)[variant](clip))
            - predict_coarse(encode_audio(clip))
        )
        for clip in clips
    ]
    assert np.mean(errors) < (0.02 if variant in LOSSLESS_ENCODERS else 0.06)


@pytest.mark.parametrize(("seconds", "start_s"), [(0.5, 0), (3, 1), (120, 0), (120, 59), (117, 115)])
def test_starter_detects_event_at_any_offset(seconds, start_s):
    rng, tagger = np.random.default_rng(3), Tagger.load(device="cpu")
    samples = np.resize(synth.GENERATORS["street_bed"](rng, 10, 16_000), round(seconds * 16_000)) / 20
    background_tags = tagger.tag(decode(encode_audio(samples, 16_000)))
    event = synth.GENERATORS["car_alarm"](rng, min(seconds, 2), 16_000) / 5
    samples[start_s * 16_000 :][: len(event)] += event
    assert "coarse.alert-signal" not in tagger.present(background_tags)
    assert "coarse.alert-signal" in tagger.present(tagger.tag(decode(encode_audio(samples, 16_000))))


@pytest.mark.parametrize("gaps_s", [[(0, 1)], [(10, 3)], [(start, 0.2) for start in np.arange(9.5, 0, -1)]])
def test_dropouts_leave_tags_and_levels_of_the_rest(clips, gaps_s):
    tagger, errors = Tagger.load(device="cpu"), []
    for clip in clips:
        damaged = clip
        for start_s, duration_s in gaps_s:
            damaged = np.insert(damaged, round(start_s * 48_000), np.zeros(round(duration_s * 48_000)))
        (expected,), (actual,) = (tagger.tag_samples(samples, 48_000) for samples in (clip, damaged))
        assert "dropout" in actual.flags
        assert actual.levels.laeq_dbfs == pytest.approx(expected.levels.laeq_dbfs, abs=0.05)
        assert actual.levels.lamax_dbfs == pytest.approx(expected.levels.lamax_dbfs, abs=0.2)
        errors += [abs(actual.tags[key] - expected.tags[key]) for key in tagger.keys]
    assert np.mean(errors) < 0.005


@pytest.mark.parametrize("name", ["leading-zeros.flac", "dropouts.flac"])
def test_recording_with_dropouts_keeps_voice_and_gains_no_engine(shared, name):
    tagger = Tagger.load(device="cpu")
    (clean,), (damaged,) = (tagger.tag_file(shared / "inputs" / each) for each in ("clean.flac", name))
    assert "coarse.human-voice" in damaged.present
    assert "coarse.engine" not in damaged.present
    assert damaged.levels.laeq_dbfs == pytest.approx(clean.levels.laeq_dbfs, abs=0.5)
