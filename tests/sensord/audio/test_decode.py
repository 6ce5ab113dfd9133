import gc
import struct
import subprocess
import sys

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sensord.audio.container import open_audio
from sensord.audio.decode import PcmFormat, decode, read_segments
from sensord.util.errors import SegmentRejectedError
from tests.support.sounds import encode_audio, encode_with_ffmpeg, make_noise, make_tone, strip_flac_length

SAMPLES = make_noise(2) + make_tone(440, 2, amplitude=0.2)
WAV, FLAC = encode_audio(SAMPLES), encode_audio(SAMPLES, container="FLAC")


def build_wav_with_length(length):
    return WAV[:4] + struct.pack("<I", length) + WAV[8:40] + struct.pack("<I", length) + WAV[44:]


@pytest.mark.parametrize(
    "data",
    [
        *(
            encode_audio(SAMPLES, subtype=subtype)
            for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")
        ),
        *(encode_audio(SAMPLES, container=container) for container in ("WAVEX", "RF64", "FLAC", "AIFF")),
        *(build_wav_with_length(length) for length in (0, 0xFFFFFFFF, 0x80000000, 0x7FFFF000)),
        strip_flac_length(FLAC),
    ],
    ids=lambda data: "",
)
def test_decode_lossless_formats_match_with_or_without_length_header(data):
    audio = decode(data)
    assert (audio.sample_rate, audio.flags) == (48_000, ())
    np.testing.assert_allclose(audio.samples, SAMPLES, atol=1e-4)


def test_decode_reads_all_of_vbr_mp3_without_xing_header():
    loud_then_quiet = np.concatenate([make_noise(1, rms=0.3), make_tone(200, 7, amplitude=0.01)])
    mp3 = encode_audio(loud_then_quiet, container="MP3", bitrate_mode="VARIABLE", compression_level=0.2)
    piped = mp3[mp3.index(b"\xff\xfb", mp3.index(b"Xing") + 160) :]  # Remove the Xing header frame.
    assert decode(piped).duration_s == pytest.approx(8, abs=0.1)
    assert decode(piped).flags == ()
    assert decode(piped[:-50]).duration_s == pytest.approx(8, abs=0.1)


@pytest.mark.parametrize("data", [WAV, FLAC, strip_flac_length(FLAC)], ids=["wav", "flac", "piped flac"])
def test_decode_flags_truncated_file_and_returns_available_samples(data):
    audio = decode(data[: len(data) // 2 + 1])
    assert audio.flags == ("truncated",)
    assert audio.duration_s == pytest.approx(1, abs=0.1)
    np.testing.assert_allclose(audio.samples, SAMPLES[: len(audio.samples)], atol=1e-4)


@pytest.mark.parametrize(
    "other_channels",
    [
        [0 * SAMPLES],
        [-SAMPLES],
        [SAMPLES],
        [0 * SAMPLES + 0.4],
        [make_noise(2, rms=1e-3, seed=1), -SAMPLES, SAMPLES],
    ],
    ids=["dead", "opposite", "same", "stuck", "four"],
)
def test_downmix_ignores_dead_channels_and_aligns_polarity(other_channels):
    samples = decode(encode_audio(np.stack([*other_channels, SAMPLES], axis=1), subtype="FLOAT")).samples
    np.testing.assert_allclose(samples * np.sign(samples @ SAMPLES), SAMPLES, atol=1e-4)


def test_downmix_preserves_level_of_uncorrelated_channels():
    left, right = make_tone(440), make_tone(1000)
    samples = decode(encode_audio(np.stack([left, right], axis=1))).samples
    assert samples.std() == pytest.approx(left.std(), rel=0.01)
    assert abs(samples @ left) == pytest.approx(abs(samples @ right), rel=0.01)


def test_downmix_is_unchanged_above_buffer_limit():
    active = make_noise(23)
    channels = np.zeros((len(active), 8), np.float32)
    channels[:, 5] = active
    np.testing.assert_allclose(decode(encode_audio(channels)).samples, active, atol=1e-4)


@pytest.mark.parametrize(
    ("data", "flags"),
    [
        (encode_audio(np.zeros(48_000)), ("silent",)),
        (encode_audio(np.full((48_000, 2), 0.25)), ("silent",)),
        (encode_audio(np.clip(SAMPLES * 30, -1, 1)), ("clipped",)),
        (encode_audio(np.r_[SAMPLES, 1.0]), ()),
        (encode_audio(SAMPLES, 8_000, subtype="ALAW"), ("narrowband",)),
        (encode_audio(SAMPLES, 16_000, subtype="ULAW"), ("narrowband",)),
        (encode_audio(SAMPLES, 32_000), ()),
    ],
    ids=["zeros", "constant", "clipped", "one peak", "a-law", "mu-law", "32 kHz"],
)
def test_decode_sets_signal_flags(data, flags):
    assert decode(data).flags == flags


@pytest.mark.parametrize(
    ("encoding", "dtype", "scale"), [("pcm_s16le", "<i2", 2**15), ("pcm_f32le", "<f4", 1)]
)
def test_decode_headerless_pcm_uses_given_sample_rate(encoding, dtype, scale):
    audio = decode((SAMPLES.repeat(2) * scale).astype(dtype).tobytes(), PcmFormat(encoding, 44_100, 2))
    assert audio.sample_rate == 44_100
    np.testing.assert_allclose(audio.samples, SAMPLES, atol=1e-4)


def test_decode_prefers_header_over_pcm_format():
    assert decode(WAV, PcmFormat("pcm_s16le", 8_000)).sample_rate == 48_000


@pytest.mark.parametrize("first", [0, 1, -1, -2, -1025, -1281, -7169])
def test_decode_never_detects_container_in_headerless_pcm(first):
    pcm = np.r_[first, make_noise(3, rms=3000)].astype("<i2").tobytes()
    with pytest.raises(SegmentRejectedError, match="sample_rate"):
        decode(pcm)


INVALID_AUDIO_BY_REASON = {
    "empty": [b"", WAV[:44]],
    "too_short": [encode_audio(SAMPLES[:100])],
    "undecodable": [
        b"hello",
        b"\xff\xf1\x4c\x40" + bytes(99),
        WAV[:20],
        FLAC[:60],
        FLAC[:30_000] + bytes(9_000) + FLAC[39_000:],
    ],
    "not_finite": [encode_audio(np.r_[SAMPLES, bad], subtype="FLOAT") for bad in (np.nan, np.inf, -1e30)],
    "bad_sample_rate": [encode_audio(SAMPLES, rate) for rate in (1, 3_999, 384_001)],
    "bad_channels": [encode_audio(np.zeros((4800, 9)))],
    "too_long": [encode_audio(np.zeros(121 * 4_000), 4_000)],
}


@pytest.mark.parametrize("reason", INVALID_AUDIO_BY_REASON)
def test_decode_rejects_invalid_audio_with_reason_code(reason):
    for data in INVALID_AUDIO_BY_REASON[reason]:
        with pytest.raises(SegmentRejectedError) as exc_info:
            decode(data)
        assert exc_info.value.reason == reason


def test_decode_rejects_pcm_without_sample_rate():
    with pytest.raises(SegmentRejectedError, match="needs `sample_rate`"):
        decode(bytes(32_000), PcmFormat("pcm_s16le", None))


def build_mp4_with_sample_count(count):
    """Return a small file whose sample tables declare `count` packets of one byte."""
    mp4 = bytearray(encode_with_ffmpeg(SAMPLES, "ipod", "aac"))
    for box, offset, values in ((b"stsz", 8, (1, count)), (b"stts", 12, (count,)), (b"stsc", 16, (count,))):
        struct.pack_into(f">{len(values)}I", mp4, mp4.rindex(box) + offset, *values)
    return bytes(mp4)


RESOURCE_LIMITED_SCRIPT = """
import resource, sys, pathlib, psutil
import sensord.audio.ffmpeg
from sensord.audio.decode import decode
from sensord.util.errors import SegmentRejectedError
files = [pathlib.Path(name).read_bytes() for name in sys.argv[1:]] + [bytes(64 * 2**20 + 1)]
process = psutil.Process()
resource.setrlimit(resource.RLIMIT_AS, (process.memory_info().vms + 80 * 2**20,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(process.cpu_times()[:2])) + 5,) * 2)
for data in files:
    try:
        decode(data)
    except SegmentRejectedError as error:
        print(error.reason)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's resource limits")
def test_decode_rejects_within_memory_and_cpu_limits(tmp_path):
    hours = encode_audio(np.zeros(3 * 3600 * 4_000, np.int16), 4_000, "FLAC")
    wide = encode_audio(np.zeros((125 * 48_000, 8), np.int16), container="FLAC")
    files = [
        hours,
        strip_flac_length(hours),
        strip_flac_length(wide),
        encode_with_ffmpeg(np.zeros(48_000, np.float32), "adts", "aac") * 3600,
        encode_with_ffmpeg(np.zeros(8 * 48_000, np.float32), "adts", "aac", layout="7.1") * 130,
        build_mp4_with_sample_count(2**27),
        *(data for examples in INVALID_AUDIO_BY_REASON.values() for data in examples),
    ]
    for index, data in enumerate(files):
        (tmp_path / f"{index:02}").write_bytes(data)
    run = subprocess.run(
        [sys.executable, "-c", RESOURCE_LIMITED_SCRIPT, *sorted(tmp_path.iterdir())],
        capture_output=True,
        text=True,
    )
    reasons = [reason for reason, examples in INVALID_AUDIO_BY_REASON.items() for _ in examples]
    assert run.stdout.split() == ["too_long"] * 5 + ["undecodable"] + reasons + ["too_large"], run.stderr


FUZZ_SEEDS = [
    encode_audio(SAMPLES[:4000], container=container) for container in ("WAV", "WAVEX", "FLAC", "OGG", "MP3")
]


@pytest.mark.parametrize("seed", FUZZ_SEEDS, ids=["wav", "wavex", "flac", "ogg", "mp3"])
@given(changes=st.dictionaries(st.integers(0, 99), st.integers(0, 255), max_size=4), cut=st.integers(0, 999))
def test_decode_fuzzed_file_returns_finite_audio_or_rejects(seed, changes, cut):
    data = bytes(changes.get(index, byte) for index, byte in enumerate(seed[: len(seed) - cut]))
    try:
        audio = decode(data)
    except SegmentRejectedError:
        return
    assert np.isfinite(audio.samples).all()
    assert 0 < audio.duration_s < 121


def test_read_segments_splits_only_files_over_duration_limit(tmp_path):
    samples = make_noise(125, 8_000)
    (tmp_path / "long.flac").write_bytes(strip_flac_length(encode_audio(samples, 8_000, "FLAC")))
    (tmp_path / "whole.wav").write_bytes(encode_audio(samples[: 120 * 8_000], 8_000))
    starts, pieces = zip(*read_segments(tmp_path / "long.flac"), strict=True)
    assert starts == tuple(range(0, 125, 10))
    np.testing.assert_allclose(np.concatenate([piece.samples for piece in pieces]), samples, atol=1e-4)
    assert [audio.duration_s for _, audio in read_segments(tmp_path / "whole.wav")] == [120]


@pytest.mark.parametrize(
    "data",
    [FLAC, strip_flac_length(FLAC), encode_audio(SAMPLES, container="OGG")],
    ids=["flac", "piped flac", "ogg"],
)
@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data,
        lambda data: data[: len(data) // 2],
        lambda data: data[:20],
        lambda data: data[:9000] + bytes(3000) + data[12_000:],
    ],
    ids=["intact", "truncated", "truncated header", "zeroed range"],
)
def test_read_segments_matches_decode_and_closes_file(tmp_path, data, corrupt):
    def get_outcome(read):
        try:
            audio = read()
        except SegmentRejectedError as error:
            return error.reason
        return audio.flags, audio.samples.tobytes()

    (path := tmp_path / "sound").write_bytes(corrupt(data))
    assert get_outcome(lambda: dict(read_segments(path))[0]) == get_outcome(lambda: decode(path.read_bytes()))
    gc.collect()
    assert str(path) not in [file.path for file in psutil.Process().open_files()]


@pytest.mark.parametrize(("channels", "subtype"), [(2, "PCM_24"), (8, "PCM_16"), (8, "PCM_24")])
def test_decode_large_frame_flac_accepts_truncation_and_rejects_corruption(channels, subtype):
    data = encode_audio(make_noise(channels).reshape(-1, channels), container="FLAC", subtype=subtype)
    for length in np.linspace(len(data) // 2, len(data) - 9, 20, dtype=int):
        audio = decode(data[:length])
        assert audio.flags == ("truncated",)
        assert audio.duration_s == pytest.approx(length / len(data), abs=0.1)
    with pytest.raises(SegmentRejectedError, match="corrupt"):
        decode(data[: len(data) // 2] + bytes(3000) + data[len(data) // 2 + 3000 :])


def test_read_segments_ignores_data_appended_between_passes(tmp_path, monkeypatch):
    data, path = strip_flac_length(FLAC), tmp_path / "growing.flac"
    path.write_bytes(data[: len(data) // 2])
    expected = decode(path.read_bytes())
    lengths = iter([len(data) // 2, len(data)])

    def append_and_open(*arguments, **options):
        with path.open("ab") as file:
            file.write(data[file.tell() : next(lengths)])
        return open_audio(*arguments, **options)

    for name, value in {
        "MAX_BUFFERED_SAMPLES": 0,
        "BLOCK_SAMPLES": 10_000,
        "open_audio": append_and_open,
    }.items():
        monkeypatch.setattr(f"sensord.audio.decode.{name}", value)
    np.testing.assert_array_equal(dict(read_segments(path))[0].samples, expected.samples)
    assert path.read_bytes() == data
