import threading

import pytest

from sensord.daemon.reload import FileWatcher, Reloader
from sensord.model.archive import STARTER_MODEL_PATH, read_model, write_model
from sensord.settings import Settings, SettingsSource
from sensord.util.errors import SensordError


def create_reloader(**values) -> Reloader:
    settings = Settings(device="cpu", **values)
    return Reloader(lambda: settings, settings, None)


def write_named_model(path, name: str) -> None:
    starter = read_model(STARTER_MODEL_PATH)
    write_model(path, starter.manifest.model_copy(update={"name": name}), starter.files)


def test_reloader_uses_starter_until_state_directory_has_model(tmp_path):
    assert create_reloader(state_dir=tmp_path).tagger.model_id == read_model(STARTER_MODEL_PATH).id
    write_named_model(tmp_path / "model.zip", "custom")
    assert create_reloader(state_dir=tmp_path).tagger.manifest.name == "custom"


def test_reloader_falls_back_to_last_good_model_at_startup(tmp_path):
    write_named_model(tmp_path / "model.zip", "custom")
    create_reloader(state_dir=tmp_path)
    (tmp_path / "model.zip").write_bytes(b"invalid")
    reloader = create_reloader(state_dir=tmp_path)
    assert (reloader.tagger.manifest.name, reloader.rejected_files) == ("custom", {"model"})


def test_reloader_raises_for_missing_or_corrupt_model_without_backup(tmp_path):
    write_named_model(tmp_path / "model.zip", "custom")
    create_reloader(state_dir=tmp_path)
    with pytest.raises(SensordError, match="cannot read"):
        create_reloader(state_dir=tmp_path, model=tmp_path / "other.zip")
    (tmp_path / "other.zip").write_bytes(b"invalid")
    with pytest.raises(SensordError, match="corrupt"):
        create_reloader(state_dir=tmp_path, model=tmp_path / "other.zip")


def test_file_watcher_debounces_writes(tmp_path):
    watcher = FileWatcher(path := tmp_path / "file")
    for size in (1, 2, 3):
        path.write_bytes(bytes(size))
        assert not watcher.poll_change()
    assert [watcher.poll_change(), watcher.poll_change()] == [True, False]


def test_reload_disables_capture_without_restart(tmp_path):
    before, after = (
        Settings(device="cpu", state_dir=tmp_path, capture={"enabled": enabled}) for enabled in (True, False)
    )
    reloader, stop_event = Reloader(lambda: after, before, None), threading.Event()
    reloader.reload_requested = True
    reloader.watch_files(lambda _: stop_event.set(), stop_event, lambda: None)
    assert not reloader.settings.capture.enabled


@pytest.mark.parametrize("text", ["", "\n", "# The site's settings.\n"])
def test_reload_refuses_truncated_settings_file(tmp_path, text):
    (path := tmp_path / "sensord.toml").write_text("[sensors.41]\ncalibration_db = 120\n")
    source = SettingsSource(path, flags={"device": "cpu", "state_dir": tmp_path})
    reloader, stop_event = Reloader(source.load_settings, source.load_settings(), path), threading.Event()
    path.write_text(text)
    reloader.reload_requested = True
    reloader.watch_files(lambda _: None, stop_event, stop_event.set)
    assert reloader.settings.get_sensor("41").calibration_db == 120
    assert reloader.rejected_files == {"settings"}
