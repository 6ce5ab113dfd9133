import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord.audio import encode
from sensord.audio.decode import decode, read_segments
from sensord.model.tagger import Tagger
from sensord.util.errors import SegmentRejectedError
from tests.support.sounds import encode_audio, make_noise, make_tone

RATE = 48_000
NOISE = make_noise(2)
RNG = np.random.default_rng(0)
LSB = 2.0**-15


def replace_samples(samples, start, end, values):
    return np.r_[samples[:start], np.broadcast_to(values, end - start), samples[end:]].astype(np.float32)


@given(start=st.integers(0, RATE), length=st.integers(400, RATE), value=st.sampled_from([0, 0.01, -1]))
def test_decode_finds_constant_run_at_any_offset(start, length, value):
    if value == -1:  # A short run at the limit is clipping.
        length = max(length, RATE // 4)
    audio = decode(encode_audio(replace_samples(NOISE, start, start + length, value)))
    assert "dropout" in audio.flags
    assert audio.dropouts == (pytest.approx((start, start + length), abs=1),)
    assert len(audio.remove_dropouts().samples) == pytest.approx(len(NOISE) - length, abs=2)


def test_decode_finds_microphone_that_dies_in_mid_segment():
    toggling = LSB * (RNG.random(RATE) < 0.001)
    ((start, end),) = decode(encode_audio(np.r_[NOISE, toggling])).dropouts_s
    assert (start, end) == pytest.approx((2, 3), abs=0.02)


def test_remove_dropouts_adds_no_click():
    rumble = make_tone(30, 2)
    spliced = decode(encode_audio(replace_samples(rumble, 30_000, 34_000, 0))).remove_dropouts().samples
    assert np.abs(np.diff(spliced)).max() < 5 * np.abs(np.diff(rumble)).max()


@pytest.mark.parametrize("container", ["OGG", "MP3", "opus"])
def test_dropout_survives_lossy_encoding(container):
    samples = replace_samples(NOISE, RATE, RATE + RATE // 4, 0)
    if container == "opus":
        data = encode.encode_audio(decode(encode_audio(samples)), "opus")
    else:
        data = encode_audio(samples, container=container)
    assert decode(data).dropouts_s == (pytest.approx((1, 1.25), abs=0.03),)


@pytest.mark.parametrize(
    "data",
    [
        encode_audio(LSB * RNG.integers(0, 2, RATE)),
        encode_audio(0.1 + LSB * RNG.integers(-1, 2, RATE)),
        encode_audio(LSB * RNG.integers(-1, 2, (RATE, 2))),
        encode_audio(LSB * RNG.integers(0, 2, RATE), subtype="FLOAT"),
        encode_audio(2.0**-23 * RNG.integers(0, 2, RATE), subtype="PCM_24"),
        encode_audio(2.0**-7 * RNG.integers(0, 2, RATE), subtype="PCM_U8"),
        encode_audio(LSB * RNG.choice([-8, 8], RATE), subtype="ALAW"),
        encode.encode_audio(decode(encode_audio(LSB * RNG.integers(0, 2, RATE))), "opus"),
    ],
    ids=["16-bit", "dither and offset", "stereo", "float", "24-bit", "8-bit", "a-law", "opus"],
)
def test_decode_flags_dead_microphone_as_silent(data):
    assert (decode(data).flags, decode(data).dropouts) == (("silent",), ())


@pytest.mark.parametrize(
    "data",
    [
        encode_audio(make_noise(rms=LSB)),
        encode_audio(make_noise(rms=LSB / 20), subtype="PCM_24"),
        encode_audio(make_noise(rms=1e-7), subtype="FLOAT"),
        encode_audio(make_tone(20, amplitude=2.2 * LSB)),
        encode_audio(0.1 * np.sign(make_tone(440))),
    ],
    ids=["one bit of noise", "24-bit", "float", "quantized hum", "square wave"],
)
def test_decode_does_not_flag_quiet_live_microphone(data):
    assert decode(data).flags == ()


def test_decode_does_not_take_clipped_crests_for_dropouts():
    assert decode(encode_audio(np.clip(10 * make_tone(25), -1, 1))).flags == ("clipped",)


@pytest.mark.parametrize(("value", "length"), [(1e9, 1), (-50, 1), (50, 4), (1e6, 500)])
def test_decode_rejects_float_spike(value, length):
    with pytest.raises(SegmentRejectedError, match="out of proportion") as error:
        decode(encode_audio(replace_samples(NOISE, 999, 999 + length, value), subtype="FLOAT"))
    assert error.value.reason == "sample_spike"


@pytest.mark.parametrize(
    "samples",
    [4 * make_tone(1000), NOISE * 2**15, NOISE / 50 + 400 * NOISE * np.exp(-np.arange(len(NOISE)) / 100)],
    ids=["tone", "integer scale", "gunshot"],
)
def test_decode_keeps_float_audio_above_full_scale(samples):
    audio = decode(encode_audio(samples, subtype="FLOAT"))
    assert audio.flags == ()
    np.testing.assert_allclose(audio.samples, samples, rtol=1e-6, atol=1e-30)


def test_decode_flags_float_audio_clipped_above_full_scale():
    assert decode(encode_audio(np.clip(20 * make_tone(440), -2, 2), subtype="FLOAT")).flags == ("clipped",)


@pytest.mark.parametrize("value", [1e9, np.nan])
def test_read_segments_skips_only_segment_with_invalid_sample(tmp_path, value):
    (path := tmp_path / "a.wav").write_bytes(
        encode_audio(replace_samples(NOISE, 30_000, 30_001, value), subtype="FLOAT")
    )
    rejected_s = []
    segments = read_segments(path, 0.5, 0.5, lambda start_s, _: rejected_s.append(start_s))
    assert ([start_s for start_s, _ in segments], rejected_s) == ([0, 1, 1.5], [0.5])


@pytest.fixture(scope="module")
def tag_input(shared):
    tagger = Tagger.load(device="cpu")
    return lambda name: next(tagger.tag_file(shared / "inputs" / name))


@pytest.mark.parametrize("name", ["leading-zeros.flac", "dropouts.flac"])
def test_real_clip_with_dropouts_has_tags_and_level_of_the_rest(tag_input, name):
    clean, damaged = tag_input("clean.flac"), tag_input(name)
    assert "dropout" in damaged.flags
    assert "coarse.human-voice" in damaged.present
    assert "coarse.engine" not in damaged.present
    assert damaged.levels.laeq_dbfs == pytest.approx(clean.levels.laeq_dbfs, abs=0.5)


@pytest.mark.parametrize("name", ["phone.m4a", "camera.aac", "browser.webm", "leading-zero-bytes.mp3"])
def test_real_clip_in_lossy_format_has_tags_of_original(tag_input, name):
    clean, encoded = tag_input("short-clean.flac"), tag_input(name)
    assert encoded.duration == pytest.approx(clean.duration, abs=0.02)
    assert np.mean([abs(encoded.tags[key] - p) for key, p in clean.tags.items()]) < 0.05


def test_real_12_bit_flac_and_dead_microphone(tag_input):
    assert tag_input("12-bit.flac").duration == pytest.approx(4.96, abs=0.01)
    assert "silent" in tag_input("dead-microphone.flac").flags
