import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from sensord.audio.decode import PcmFormat, decode, read_segments
from sensord.audio.ffmpeg import open_ffmpeg
from sensord.settings.fleet import InputSettings
from sensord.util.errors import SegmentRejectedError
from tests.support.sounds import encode_audio, encode_with_ffmpeg, make_noise, make_tone

SAMPLES = make_noise(1, rms=0.01) + make_tone(440, 1, amplitude=0.3)
ALSA_NAMES = {
    "u8": "U8", "s8": "S8", "s16le": "S16_LE", "s16be": "S16_BE", "u16le": "U16_LE", "u16be": "U16_BE",
    "s24le": "S24_3LE", "s24be": "S24_3BE", "u24be": "U24_3BE", "s32le": "S32_LE", "s32be": "S32_BE",
    "u32le": "U32_LE", "f32le": "FLOAT_LE", "f32be": "FLOAT_BE", "f64le": "FLOAT64_LE", "alaw": "A_LAW",
    "mulaw": "MU_LAW",
}  # fmt: skip
LOSSLESS_FORMATS = [
    ("ipod", "alac"),
    ("matroska", "flac"),
    ("ogg", "flac"),
    ("wv", "wavpack"),
    ("caf", "pcm_s16be"),
]
LOSSY_FORMATS = [
    ("ipod", "aac"),
    ("adts", "aac"),
    ("mpegts", "aac"),
    ("webm", "libopus"),
    ("mp3", "libmp3lame"),
]
FILES = {name: encode_with_ffmpeg(SAMPLES, *name) for name in LOSSLESS_FORMATS + LOSSY_FORMATS}


@pytest.mark.parametrize("name", ALSA_NAMES)
def test_decode_pcm_matches_ffmpeg_under_each_name(name):
    data = encode_with_ffmpeg(SAMPLES, name, f"pcm_{name}")
    tolerance = 0.01 if len(data) == len(SAMPLES) else 1e-4
    for encoding in (name, f"pcm_{name}", ALSA_NAMES[name]):
        np.testing.assert_allclose(decode(data, PcmFormat(encoding, 48_000)).samples, SAMPLES, atol=tolerance)


@pytest.mark.parametrize(("encoding", "dtype"), [("S24_LE", "<i4"), ("S24_BE", ">i4")])
def test_decode_alsa_24_bit_pcm_ignores_padding_byte(encoding, dtype):
    data = ((SAMPLES * 2**23).astype(np.int32) & 0xFFFFFF).astype(dtype).tobytes()
    np.testing.assert_allclose(decode(data, PcmFormat(encoding, 48_000)).samples, SAMPLES, atol=1e-6)


def test_input_settings_reject_unknown_encoding():
    assert InputSettings(defaults={"encoding": "WAV"}).defaults
    with pytest.raises(ValidationError, match="unknown encoding 'pcm_s16'"):
        InputSettings(defaults={"encoding": "pcm_s16"})


@pytest.mark.parametrize("name", LOSSLESS_FORMATS, ids=str)
def test_decode_lossless_codec_from_bytes_and_file(name, tmp_path):
    (path := tmp_path / "sound").write_bytes(FILES[name])
    for audio in (decode(FILES[name]), dict(read_segments(path))[0]):
        np.testing.assert_allclose(audio.samples, SAMPLES, atol=1e-4)


@pytest.mark.parametrize("name", LOSSY_FORMATS, ids=str)
def test_decode_lossy_codec_removes_encoder_padding(name):
    audio = decode(FILES[name])
    assert (audio.duration_s, audio.flags) == (pytest.approx(1, abs=0.015), ())
    assert audio.samples.std() == pytest.approx(SAMPLES.std(), rel=0.06)  # LAME scales its input by 0.95.


@pytest.mark.parametrize("name", [("adts", "aac"), ("mpegts", "aac"), ("mp3", "libmp3lame")], ids=str)
def test_decode_stream_that_starts_off_a_frame(name):
    assert decode(bytes(100) + FILES[name][45:]).duration_s == pytest.approx(1, abs=0.4)
    assert 0.2 < decode(FILES[name][len(FILES[name]) // 3 + 1 :]).duration_s < 0.8


def test_decode_eight_planar_channels():
    data = encode_with_ffmpeg(SAMPLES.repeat(8), "wv", "wavpack", layout="7.1")
    np.testing.assert_allclose(decode(data).samples, SAMPLES, atol=1e-4)


def test_decode_leaves_no_threads_behind():
    thread_count = psutil.Process().num_threads()
    for data in FILES.values():
        decode(data)
        assert psutil.Process().num_threads() <= thread_count


def test_decode_lost_packets_become_dropout():
    audio = decode(encode_with_ffmpeg(SAMPLES, "webm", "libopus", dropped_packets=range(20, 30)))
    assert audio.duration_s == pytest.approx(1, abs=0.02)
    assert audio.dropouts_s == (pytest.approx((0.4, 0.6), abs=0.03),)


def test_decode_flags_truncated_aac():
    assert decode(FILES["adts", "aac"][:-2000]).flags == ("truncated",)


def test_decode_names_codec_that_is_not_allowed():
    with pytest.raises(SegmentRejectedError, match="codec real_144 is not supported") as error:
        decode(encode_with_ffmpeg(SAMPLES, "matroska", "real_144", 8000))
    assert error.value.reason == "unsupported_format"


def test_decode_never_follows_playlist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "local.aac").write_bytes(FILES["adts", "aac"])
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.aac"
        playlists = {
            "concat": b"ffconcat version 1.0\nfile local.aac\n",
            "hls": f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{url}\n#EXT-X-ENDLIST\n".encode(),
        }
        for demuxer, playlist in playlists.items():
            with pytest.raises(SegmentRejectedError):
                decode(playlist)
            with pytest.raises(SegmentRejectedError):  # The protocol list is a second, independent barrier.
                open_ffmpeg(memoryview(playlist), demuxer)
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize("name", FILES, ids=str)
@given(changes=st.dictionaries(st.integers(-800, 800), st.integers(0, 255), min_size=1, max_size=4))
def test_decode_fuzzed_ffmpeg_file_returns_finite_audio_or_rejects(name, changes):
    data = bytearray(FILES[name])
    for index, byte in changes.items():
        data[index] = byte
    try:
        audio = decode(data)
    except SegmentRejectedError:
        return
    assert np.isfinite(audio.samples).all()


def test_decode_wav_does_not_import_pyav(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encode_audio(SAMPLES))
    script = "import sys, sensord; sensord.load_audio(sys.argv[1]); assert 'av' not in sys.modules"
    subprocess.run([sys.executable, "-c", script, path], check=True)


def test_read_segments_appends_short_remainder_to_last_segment(tmp_path):
    (path := tmp_path / "a.wav").write_bytes(encode_audio(make_noise(4.25)))
    assert [audio.duration_s for _, audio in read_segments(path, 2, 2)] == [2, 2.25]
