"""Hot reload of the model and the settings when their files change."""

import logging
import shutil
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import xxhash

from sensord.model.archive import read_model, resolve_model_path
from sensord.model.tagger import Tagger
from sensord.settings import Settings
from sensord.settings.tables import read_toml
from sensord.util.errors import SensordError, SettingsError
from sensord.util.files import write_atomically

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.5
# Only a model up to this size is retained for worker processes. A larger one rarely holds the GIL.
MAX_SMALL_MODEL_BYTES = 16 * 2**20
RELOADABLE_SETTINGS = ("sensors", "timezone", "alerts", "capture")


class FileWatcher:
    """Detects changes to a file, debounced until its signature is the same in two consecutive polls."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._reported_signature = self._polled_signature = self._read_signature()

    def poll_change(self) -> bool:
        """Return True once for each change."""
        previous_signature, self._polled_signature = self._polled_signature, self._read_signature()
        if self._polled_signature != previous_signature or previous_signature == self._reported_signature:
            return False
        self._reported_signature = self._polled_signature
        return True

    def is_unchanged(self) -> bool:
        """Return whether the file is unmodified since the last reported change."""
        return self._read_signature() == self._reported_signature

    def _read_signature(self) -> tuple[int, ...]:
        with suppress(OSError):
            if self._path:
                status = self._path.stat()
                return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return ()


class Reloader:
    """Holds the active `tagger` and `settings`. Workers read them once a batch, so no batch mixes two."""

    def __init__(self, read_settings: Callable[[], Settings], settings: Settings, path: Path | None) -> None:
        self.settings, self._read_settings = settings, read_settings
        self.rejected_files: set[str] = set()  # "model" or "settings", while that file fails to load.
        self.reload_counts: Counter[str] = Counter(model=0, settings=0)
        self.reload_requested = False  # Set by SIGHUP.
        self._settings_watcher, self._model_watcher = FileWatcher(path), FileWatcher(settings.model_path)
        self._settings_path, self._had_settings = path, bool(path and read_toml(path))
        path_digest = xxhash.xxh3_64_hexdigest(bytes(settings.model_path.absolute()))
        self._last_good_path = settings.state_dir / f"last-good-{path_digest}.zip"
        try:
            self._reload_model()
        except SensordError as error:
            # A model file that a hot reload rejected must not prevent startup after the next reboot.
            if not (settings.model_path.exists() and self._last_good_path.exists()):
                raise
            log.error("falling back to the last good model: %s", error)
            self.rejected_files.add("model")
            self._load_tagger(self._last_good_path)

    def watch_files(
        self, on_reload: Callable[[Settings], None], stop_event: threading.Event, on_poll: Callable[[], None]
    ) -> None:
        """Reload changed files until `stop_event` is set. `on_reload` receives the new settings."""
        while not stop_event.wait(POLL_INTERVAL_S):
            on_poll()
            if forced := self.reload_requested:
                self.reload_requested = False
            settings_changed = self._settings_watcher.poll_change() or forced
            if settings_changed and self._try_reload("settings", self._reload_settings):
                on_reload(self.settings)
            if self._model_watcher.poll_change() or forced:
                self._try_reload("model", self._reload_model)

    def _try_reload(self, kind: str, reload_file: Callable[[], None]) -> bool:
        try:
            reload_file()
        except Exception as error:  # An invalid file must never stop a running daemon.
            log.error("cannot reload the %s: %s", kind, error, exc_info=not isinstance(error, SensordError))
            self.rejected_files.add(kind)
            return False
        self.rejected_files.discard(kind)
        self.reload_counts[kind] += 1
        return True

    def _reload_settings(self) -> None:
        old, new = self.settings, self._read_settings()
        new.get_site_timezone()  # Raises if there is none.
        has_settings = bool(self._settings_path and read_toml(self._settings_path))
        if self._had_settings and not has_settings:
            raise SettingsError(
                f"{self._settings_path} is empty, as after a failed write: restore it, or restart the daemon "
                "to use the defaults"
            )
        self._had_settings = has_settings
        self.settings = old.model_copy(update={key: getattr(new, key) for key in RELOADABLE_SETTINGS})
        log.info("reloaded the settings: %s changed", _format_changed_keys(old, self.settings) or "nothing")
        if unapplied_keys := _format_changed_keys(self.settings, new):
            log.warning("a restart is needed to change %s", unapplied_keys)

    def _reload_model(self) -> None:
        self._load_tagger(path := self.settings.find_custom_model())
        try:
            for backup_path in self.settings.state_dir.glob("last-good-*.zip"):
                backup_path.unlink()
            if path:
                with write_atomically(self._last_good_path) as temporary_path:
                    shutil.copyfile(path, temporary_path)
                    if not self._model_watcher.is_unchanged():
                        raise OSError(f"{path} changed after it was loaded")
        except OSError as error:
            log.warning("cannot back up the model: %s", error)

    def _load_tagger(self, path: Path | None) -> None:
        model = read_model(resolve_model_path(path), include_weights=False)
        self.tagger = tagger = Tagger(model, self.settings.device)
        is_small = sum(map(len, model.files.values())) <= MAX_SMALL_MODEL_BYTES
        self.small_model = model if is_small and tagger.device == "cpu" else None
        source, device = path or "the package", f"{tagger.device} ({tagger.device_reason})"
        log.info("serving %s from %s on %s", tagger.model_id, source, device)


def _format_changed_keys(old: Settings, new: Settings) -> str:
    return ", ".join(key for key, value in old if value != getattr(new, key))
