import itertools
import threading
import time
from contextlib import contextmanager

import numpy as np
import pytest

from sensord.audio.decode import Audio
from sensord.capture.directory import CaptureDirectory
from sensord.capture.excerpts import ExcerptStore
from sensord.capture.service import CaptureService
from sensord.daemon.supervisor import ThreadSupervisor
from sensord.domain.context import Context
from sensord.domain.taxonomy import SONYC
from sensord.model.manifest import Manifest
from sensord.settings import Settings
from tests.support.entries import get_now_ms
from tests.support.servers import wait_until
from tests.support.web import add_clip, make_engine_entry

MANIFEST = Manifest.model_construct(taxonomy=SONYC, thresholds={})
VOICE = {"coarse.human-voice": 0.9}
START_MS = 1_780_000_000_000
SEEDS = itertools.count()


@pytest.fixture
def directory(tmp_path):
    return CaptureDirectory(tmp_path / "captures")


@contextmanager
def run_service(service):
    supervisor = ThreadSupervisor()
    with supervisor.run_threads({"capture": service.run}, join_timeout_s=5, on_stop=service.wake):
        yield service
    assert supervisor.check_threads() is None


def make_settings(directory, sensors=None, **capture):
    defaults = {"enabled": True, "clips_per_day": 10_000_000, "keep_free_mb": 0}
    return Settings(state_dir=directory.path.parent, capture=defaults | capture, sensors=sensors or {})


def run_capture_service(directory, **overrides):
    settings = make_settings(directory, **overrides)
    return run_service(CaptureService(lambda: settings))


def make_noise():
    return Audio(np.random.default_rng(next(SEEDS)).normal(0, 0.1, 8000).astype(np.float32), 16_000)


def submit_excerpt(service, index, is_match, sensor_id="41", **changes):
    entry = make_engine_entry(sensor_id, at=START_MS + index * 10_000, identity=str(index), **changes)
    service.submit_excerpt(entry, make_noise(), is_match)


def list_excerpt_indices(directory, *arguments):
    excerpts = ExcerptStore(directory.path).list_excerpts(*arguments)
    return [(excerpt.recorded_at - START_MS) // 10_000 for excerpt in excerpts]


def submit_noise(service, sensor_id="41", **changes):
    service.submit_segment(make_engine_entry(sensor_id, **changes), make_noise(), Context(), MANIFEST)


def list_sensor_ids(directory):
    return [clip.sensor_id for clip in directory.list_clips()]


def test_capture_is_disabled_by_default(directory):
    with run_service(CaptureService(lambda: make_settings(directory, enabled=False))) as service:
        submit_noise(service)
        time.sleep(0.1)
    assert not directory.path.exists()


def test_speech_silence_and_models_without_speech_tags_are_excluded(directory, caplog):
    with run_capture_service(directory) as service:

        def submit_segments():
            submit_noise(service, "voice", tags=VOICE)
            submit_noise(service, "silent", flags=("silent",))
            submit_noise(service, "no_speech_tags", tags={"coarse.dog": 0.5})
            submit_noise(service, "engine")
            return len(list_sensor_ids(directory)) >= 6

        wait_until(submit_segments)
    assert set(list_sensor_ids(directory)) == {"engine"}
    assert caplog.text.count("none of capture.speech_tags") == 1


def test_allow_speech_disables_speech_filter(directory):
    with run_capture_service(directory, allow_speech=True) as service:
        submit_noise(service, tags=VOICE)
        wait_until(directory.list_clips)
    assert directory.list_clips()[0].suggested == ("coarse.human-voice",)


def test_candidate_is_dropped_if_sensor_opts_out_before_write(directory):
    settings = make_settings(directory)
    service = CaptureService(lambda: settings)
    submit_noise(service)
    settings = make_settings(directory, {"41": {"capture": False}})
    with run_service(service):
        wait_until(lambda: service.get_status().cause == "no_audio")
    assert not directory.path.exists()


def test_enabling_capture_needs_no_restart(directory):
    settings = make_settings(directory, enabled=False)
    with run_service(CaptureService(lambda: settings)) as service:
        assert service.get_status().cause == "disabled"
        settings = make_settings(directory)
        submit_noise(service)
        wait_until(directory.list_clips)


def test_opt_out_withholds_labels_from_annotations_until_reverted(directory):
    for name in ("41", "42"):
        add_clip(directory, name, sensor_id=name)
        directory.set_labels(name, [])
    settings, path = make_settings(directory, {"41": {"capture": False}}), directory.path / "annotations.csv"
    with run_service(CaptureService(lambda: settings)) as service:
        wait_until(lambda: "41.flac" not in path.read_text())
        assert [clip.name for clip in directory.list_training_clips()] == ["42"]
        settings = make_settings(directory)
        service.wake()
        wait_until(lambda: "41.flac" in path.read_text())


def test_get_status_names_speech_filter_then_interval(directory):
    with run_capture_service(directory, clips_per_day=24) as service:
        assert service.get_status().cause == "no_audio"
        submit_noise(service, tags=VOICE)
        submit_noise(service, tags=VOICE)
        assert "speech filter has excluded all 2 segments" in service.get_status().detail
        submit_noise(service)
        wait_until(lambda: (service.get_status().next_capture_at or 0) > get_now_ms() + 3_500_000)
        assert service.get_status().cause == "interval"


def test_excerpts_include_contiguous_predecessor_in_either_order(directory):
    matches = {2, 3, 9, 21}
    with run_capture_service(directory, enabled=False) as service:
        for index in (0, 1, 2, 3, 3, 4, 5, 9, 21, 20, 22):
            submit_excerpt(service, index, index in matches)
    assert list_excerpt_indices(directory) == [1, 2, 3, 9, 20, 21]
    assert list_excerpt_indices(directory, "41", START_MS + 25_000, START_MS + 90_000) == [2, 3]
    assert directory.path.stat().st_mode & 0o777 == 0o700
    assert not directory.list_clips()


def test_excerpts_obey_speech_filter_and_opt_out(directory):
    with run_capture_service(directory, sensors={"private": {"capture": False}}) as service:
        submit_excerpt(service, 0, False, tags=VOICE)
        submit_excerpt(service, 1, True)
        submit_excerpt(service, 2, True, tags=VOICE)
        submit_excerpt(service, 3, True, "private")
    assert list_excerpt_indices(directory) == [1]


def test_excerpts_share_quota_and_expiry_with_clips(directory):
    add_clip(directory, "unlabeled", captured_at=get_now_ms() - 1000)
    store = ExcerptStore(directory.path)
    for index in range(4):
        with run_capture_service(directory, quota_mb=0.05) as service:
            submit_excerpt(service, index, True)
        assert sum(path.stat().st_size for path in directory.path.rglob("*.flac")) <= 50_000
    assert (list_excerpt_indices(directory), directory.list_clips()) == ([2, 3], [])
    with run_capture_service(directory, max_age_days=1e-12):
        wait_until(lambda: not store.list_excerpts())
    assert not list(directory.path.rglob("*.flac"))


def test_rate_limit_persists_across_restart(directory):
    add_clip(directory, "a")
    with run_capture_service(directory, clips_per_day=200) as service:
        submit_noise(service)
        time.sleep(0.2)
    assert len(directory.list_clips()) == 1


def test_unlabeled_clips_expire_while_capture_is_disabled(directory):
    for name, days in {"old": 15, "labeled": 400, "recent": 13}.items():
        add_clip(directory, name, sensor_id=name, captured_at=get_now_ms() - days * 86_400_000)
    directory.set_labels("labeled", [])
    with run_service(CaptureService(lambda: make_settings(directory, enabled=False))):
        wait_until(lambda: list_sensor_ids(directory) == ["labeled", "recent"])


def test_quota_evicts_oldest_unlabeled_clips(directory):
    add_clip(directory, "a", sensor_id="labeled")
    directory.set_labels("a", [])
    with run_capture_service(directory, quota_mb=0.08) as service:
        for name in "12345":
            submit_noise(service, name)
            wait_until(lambda name=name: name in list_sensor_ids(directory))
            assert sum(map(directory.get_audio_size, directory.list_clips())) <= 80_000
    assert list_sensor_ids(directory)[0] == "labeled"
    assert "1" not in list_sensor_ids(directory)


@pytest.mark.parametrize(
    ("settings", "cause"), [({"quota_mb": 0.01}, "quota_mb"), ({"keep_free_mb": 1e12}, "keep_free_mb")]
)
def test_insufficient_space_pauses_capture_and_logs_cause(directory, caplog, settings, cause):
    add_clip(directory, "a")
    directory.set_labels("a", [])
    with run_capture_service(directory, **settings) as service:
        submit_noise(service)
        wait_until(lambda: cause in service.get_status().detail)
    assert cause in caplog.text
    assert len(directory.list_clips()) == 1


def test_submit_segment_does_not_block_on_hung_or_failing_disk(directory, caplog, monkeypatch):
    write_started, fail_write = threading.Event(), threading.Event()

    def write_bytes(*_):
        write_started.set()
        fail_write.wait()
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", write_bytes)
    with run_capture_service(directory) as service:
        submit_noise(service)
        wait_until(write_started.is_set)
        submit_noise(service)
        fail_write.set()
        wait_until(lambda: "No space left" in caplog.text)
        submit_noise(service)
    assert not list(directory.path.glob("audio/*"))


def test_run_records_heartbeats_while_waiting(directory, monkeypatch):
    monkeypatch.setattr("sensord.capture.service.HEARTBEAT_INTERVAL_S", 0.01)
    service, stop_event, counter = (
        CaptureService(lambda: make_settings(directory, enabled=False)),
        threading.Event(),
        itertools.count(),
    )
    thread = threading.Thread(
        target=service.run, args=(stop_event, lambda: next(counter) < 5 or stop_event.set()), daemon=True
    )
    thread.start()
    thread.join(30)
    assert not thread.is_alive()
