import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from sensord.audio.decode import MAX_BYTES, decode
from sensord.audio.frontend import FrontEnd, compute_log_mel_windows
from sensord.util.errors import DatasetError
from tests.support.labelled import write_tones
from tests.support.servers import wait_until
from trainer.data import features as features_module
from trainer.data.audio import read_audio_segments
from trainer.data.dataset import Clip
from trainer.data.features import extract_features, hash_content
from trainer.data.read import read_clips

SHORT_FRONT_END = FrontEnd(frames=32, overlap=0)


@pytest.fixture
def clips(tmp_path):
    for index in range(4):
        write_tones(tmp_path / f"audio/{index}.wav", 300 + 200 * index, seconds=0.5 * (index + 1))
    return read_clips(tmp_path / "audio")


@pytest.fixture
def decoded_paths(monkeypatch):
    """The paths passed to the decoder."""
    paths = []
    monkeypatch.setattr(
        features_module, "read_audio_segments", lambda path: paths.append(path) or read_audio_segments(path)
    )
    return paths


def test_extract_features_matches_daemon_front_end_in_float16(tmp_path, clips):
    features = extract_features(clips, SHORT_FRONT_END, tmp_path / "cache")
    assert features.window_counts.tolist() == [1, 2, 3, 4]
    for clip, stored, digest in zip(clips, features, features.hashes, strict=True):
        assert isinstance(stored, np.memmap)
        assert digest == hash_content(clip.path.read_bytes())
        np.testing.assert_allclose(
            stored, compute_log_mel_windows(decode(clip.path.read_bytes()), SHORT_FRONT_END), atol=0.04
        )
    np.testing.assert_array_equal(features.select_rows([3, 1])[0], features[3])


def test_extract_features_skips_silent_segments(tmp_path):
    samples = np.random.default_rng(0).normal(0, 0.1, 130 * 8000)
    samples[20 * 8000 : 50 * 8000] = 0
    soundfile.write(tmp_path / "long.wav", samples, 8000)
    soundfile.write(tmp_path / "silent.wav", samples * 0, 8000)
    assert extract_features(read_clips(tmp_path), FrontEnd(), tmp_path / "cache").window_counts.tolist() == [
        10,
        1,
    ]


def test_extract_features_ignores_daemon_size_limit(tmp_path):
    samples = np.random.default_rng(0).integers(-999, 999, (96_000, 8), np.int16)
    soundfile.write(tmp_path / "large.wav", np.tile(samples, (22, 1)), 96_000, "PCM_32")
    assert (tmp_path / "large.wav").stat().st_size > MAX_BYTES
    assert extract_features(read_clips(tmp_path), FrontEnd(), tmp_path / "cache").window_counts.tolist() == [
        3
    ]


def test_extract_features_recomputes_only_changed_audio_or_settings(tmp_path, clips, decoded_paths):
    first = extract_features(clips, SHORT_FRONT_END, tmp_path / "cache")
    write_tones(clips[0].path, 5000)
    moved = Clip("moved", clips[1].path.rename(tmp_path / "moved.wav"))
    second = extract_features([clips[0], moved, *clips[2:]], SHORT_FRONT_END, tmp_path / "cache")
    assert len(decoded_paths) == 5
    assert (second.hashes[0] != first.hashes[0], second.hashes[1:]) == (True, first.hashes[1:])
    assert extract_features(clips[2:3], FrontEnd(frames=64), tmp_path / "cache")[0].shape[1] == 64


def test_extract_features_lists_all_failures_and_caches_successes(tmp_path, clips, decoded_paths):
    clips[0].path.write_bytes(b"")
    clips[1].path.write_text("not audio" * 20)
    clips[2].path.unlink()
    with pytest.raises(DatasetError, match=r"(?s)\(3\).*0\.wav: .*1\.wav: .*2\.wav: No such file"):
        extract_features(clips, SHORT_FRONT_END, tmp_path / "cache")
    decoded_paths.clear()
    assert len(extract_features(clips[3:], SHORT_FRONT_END, tmp_path / "cache")) == 1
    assert not decoded_paths


def test_extract_features_decodes_once_for_concurrent_callers(tmp_path, clips, decoded_paths):
    with ThreadPoolExecutor(3) as ranks:
        results = list(
            ranks.map(lambda _: extract_features(clips, SHORT_FRONT_END, tmp_path / "cache"), range(3))
        )
    assert len(decoded_paths) == len(clips)
    assert len({result.hashes for result in results}) == 1


def test_extract_features_recovers_from_killed_writer(tmp_path, clips):
    blocking_script = f"""
import time, numpy
from pathlib import Path
from trainer.data.features import FrontEnd, extract_features
from trainer.data.read import read_clips
numpy.save = lambda path, _: (path.write_bytes(b"half"), time.sleep(600))
front_end = FrontEnd(frames=32, overlap=0)
extract_features(read_clips(Path(r"{tmp_path}/audio")), front_end, Path(r"{tmp_path}/cache"))
"""
    with subprocess.Popen([sys.executable, "-c", blocking_script]) as process:
        try:
            wait_until(lambda: list(tmp_path.glob("cache/*/.*.npy")))
        finally:
            process.kill()
    features = extract_features(clips, SHORT_FRONT_END, tmp_path / "cache")
    assert [len(stored) for stored in features] == [1, 2, 3, 4]
    assert not list(features.directory.glob(".*"))


def test_cache_is_private_including_directories_of_earlier_versions(tmp_path):
    for name in ("v1-0123456789abcdef", "0123456789abcdef", "unrelated"):
        (tmp_path / "cache" / name).mkdir(mode=0o755, parents=True)
    extract_features([Clip("a", write_tones(tmp_path / "a.wav", 500))], FrontEnd(), tmp_path / "cache")
    readable = [path.name for path in (tmp_path / "cache").iterdir() if path.stat().st_mode & 0o077]
    assert readable == ["unrelated"]
