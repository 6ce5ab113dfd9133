"""Captures clips for labeling and excerpts for alerts. Workers only submit; one thread does all disk I/O."""

import logging
import shutil
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from threading import Event, Lock

import numpy as np
import xxhash

from sensord.audio.decode import Audio
from sensord.capture.clip import CapturedClip, CaptureReason
from sensord.capture.directory import CaptureDirectory, find_opted_out_sensors
from sensord.capture.excerpts import Excerpt, ExcerptSelector, ExcerptStore
from sensord.capture.sampling import CaptureSampler, Score, is_speech_possible, select_clips_to_evict
from sensord.capture.status import DISABLED_STATUS, CaptureStatus
from sensord.domain.context import Context
from sensord.domain.entry import Entry
from sensord.model.manifest import Manifest
from sensord.settings import CaptureSettings, Settings
from sensord.util.errors import SensordError

log = logging.getLogger(__name__)

DAY_S = 86_400
EVICTION_INTERVAL_S = 3600
RETRY_DELAY_S = 60
HEARTBEAT_INTERVAL_S = 30
EXCERPT_BATCH_INTERVAL_S = 1.0  # Each batch scans the directory for the quota.
MAX_PENDING_EXCERPT_BYTES = 128 * 2**20
BYTES_PER_SAMPLE = 3


@dataclass(frozen=True, slots=True)
class CaptureCandidate:
    score: Score
    uncertain_tag: str | None
    entry: Entry
    audio: Audio
    context: Context
    manifest: Manifest


class CaptureService:
    """Writes at most one clip per interval. Expired audio is evicted even if capture is disabled."""

    def __init__(self, get_settings: Callable[[], Settings]) -> None:
        self._get_settings, settings = get_settings, get_settings()
        self._directory = CaptureDirectory(settings.captures_dir)
        self._excerpt_store = ExcerptStore(settings.captures_dir)
        self._lock, self._wakeup_event = Lock(), Event()
        # Guarded by `_lock`:
        self._sampler = CaptureSampler([], settings.capture.random_share)
        self._candidate: CaptureCandidate | None = None  # The highest score of the current interval.
        self._excluded_counts = Counter[str]()  # Segments since the last clip, by cause.
        self._excerpt_selector, self._pending_excerpts = ExcerptSelector(), list[tuple[Entry, Audio]]()
        self._pending_bytes = self._dropped_excerpt_count = 0
        self._warned_model: str | None = None
        # Written only by `run`. Times are monotonic.
        self._last_capture_s: float | None = None
        self._next_eviction_s = self._next_excerpt_batch_s = self._retry_at_s = -np.inf
        self._storage_error: str | None = None

    def submit_segment(self, entry: Entry, audio: Audio, context: Context, manifest: Manifest) -> None:
        """Submit a tagged segment as a candidate for labeling. Never blocks on disk I/O."""
        if not (settings := self._get_settings()).is_capture_enabled(entry.sensor_id):
            return
        with self._lock:
            if cause := self._find_exclusion_cause(entry, settings.capture):
                self._excluded_counts[cause] += 1
                return
            score, tag = self._sampler.score_segment(entry.sensor_id, entry.tags, manifest.get_threshold)
            if self._candidate is None:
                self.wake()
            if self._candidate is None or score > self._candidate.score:
                self._candidate = CaptureCandidate(score, tag, entry, audio, context, manifest)

    def submit_excerpt(self, entry: Entry, audio: Audio, is_match: bool) -> None:
        """Submit every segment of a sensor whose rules keep audio. Never blocks on disk I/O.

        A segment with `is_match` is stored with its predecessor, subject to the opt-out and speech filter.
        """
        if not (settings := self._get_settings()).get_sensor(entry.sensor_id).capture:
            return
        with self._lock:
            for segment in self._excerpt_selector.select_segments(entry, audio, is_match):
                if self._find_exclusion_cause(segment[0], settings.capture):
                    continue
                if self._pending_bytes + segment[1].samples.nbytes > MAX_PENDING_EXCERPT_BYTES:
                    self._dropped_excerpt_count += 1
                    continue
                self._pending_excerpts.append(segment)
                self._pending_bytes += segment[1].samples.nbytes
                self.wake()

    def get_status(self) -> CaptureStatus:
        """Return why no clip is being written now."""
        if not (settings := self._get_settings().capture).enabled:
            return DISABLED_STATUS
        if self._storage_error:
            return CaptureStatus("storage", f"Capture is paused: {self._storage_error}.")
        with self._lock:
            has_candidate, counts = self._candidate is not None, self._excluded_counts.copy()
        if counts["no_speech_tags"] and not has_candidate:
            detail = f"Model {self._warned_model} has none of capture.speech_tags, so no segment is captured."
            return CaptureStatus("speech_filter", detail)
        if counts["speech"] and not has_candidate:
            detail = (
                f"The speech filter has excluded all {counts['speech']} segments since the last clip: their "
                f"voice probability reached capture.speech_threshold, {settings.speech_threshold:g}."
            )
            return CaptureStatus("speech_filter", detail)
        if has_candidate or (self._compute_delay_s() > 0 and not counts):
            detail = (
                f"Capture stores one clip per interval: capture.clips_per_day is {settings.clips_per_day}."
            )
            return CaptureStatus("interval", detail, round((time.time() + self._compute_delay_s()) * 1000))
        if counts:
            return CaptureStatus(
                "no_audio", f"All {counts['silent']} segments since the last clip were silent."
            )
        return CaptureStatus("no_audio", "No audio has arrived from a sensor that allows capture.")

    def run(self, stop_event: Event, record_heartbeat: Callable[[], None]) -> None:
        """Evict and write audio until `stop_event` is set and `wake` is called."""
        while not stop_event.is_set():
            record_heartbeat()
            self._wakeup_event.clear()
            if time.monotonic() >= self._retry_at_s:
                self._update_storage()
            if not stop_event.is_set():
                self._wakeup_event.wait(self._compute_timeout_s())
        if self._pending_excerpts:
            self._next_excerpt_batch_s = -np.inf
            self._update_storage()

    def wake(self) -> None:
        """Make `run` check its `stop_event` and the settings immediately."""
        self._wakeup_event.set()

    def _find_exclusion_cause(self, entry: Entry, settings: CaptureSettings) -> str | None:
        if "silent" in entry.flags:
            return "silent"
        if settings.allow_speech:
            return None
        if entry.tags.keys().isdisjoint(settings.speech_tags):
            if entry.model != self._warned_model:
                self._warned_model = entry.model
                log.warning("no audio is captured: model %s has none of capture.speech_tags", entry.model)
            return "no_speech_tags"
        return "speech" if is_speech_possible(entry.tags, settings) else None

    def _compute_delay_s(self) -> float:
        """Return the rest of the current capture interval."""
        interval_s = DAY_S / self._get_settings().capture.clips_per_day
        return max(0, self._last_capture_s + interval_s - time.monotonic()) if self._last_capture_s else 0

    def _compute_timeout_s(self) -> float:
        now_s, timeouts_s = time.monotonic(), [float(HEARTBEAT_INTERVAL_S)]
        if self._candidate:
            timeouts_s.append(self._compute_delay_s())
        if self._pending_excerpts:
            timeouts_s.append(self._next_excerpt_batch_s - now_s)
        return min(max(min(timeouts_s), self._retry_at_s - now_s), HEARTBEAT_INTERVAL_S)

    def _update_storage(self) -> None:
        try:
            self._directory.write_opted_out_sensors(find_opted_out_sensors(self._get_settings()))
            if time.monotonic() >= self._next_eviction_s:
                self._evict_audio()
            if time.monotonic() >= self._next_excerpt_batch_s:
                self._write_excerpts()
            if self._last_capture_s is None:  # The newest stored clip enforces the interval across restarts.
                newest_ms = max((clip.captured_at for clip in self._directory.list_clips()), default=0)
                self._last_capture_s = time.monotonic() - max(0, time.time() - newest_ms / 1000)
            if not self._compute_delay_s():
                self._write_candidate()
        except Exception as error:  # A disk error must not stop tagging.
            log.warning("capture failed, retrying in %g s: %s", RETRY_DELAY_S, error)
            self._storage_error, self._retry_at_s = str(error), time.monotonic() + RETRY_DELAY_S

    def _write_candidate(self) -> None:
        if not self._candidate:
            return
        clips, settings = self._directory.list_clips(), self._get_settings()
        with self._lock:
            candidate, self._candidate = self._candidate, None
            clip = _build_clip(candidate, self._sampler.reason)
            self._sampler = CaptureSampler([*clips, clip], settings.capture.random_share)
            self._excluded_counts.clear()
            # A hot reload may have changed the settings since the submission.
            is_excluded = self._find_exclusion_cause(candidate.entry, settings.capture)
        if settings.is_capture_enabled(clip.sensor_id) and not is_excluded:
            self._reserve_disk_space(BYTES_PER_SAMPLE * len(candidate.audio.samples))
            self._directory.add_clip(clip, candidate.audio, candidate.manifest.taxonomy)
            self._last_capture_s, self._storage_error = time.monotonic(), None

    def _write_excerpts(self) -> None:
        with self._lock:
            self._excerpt_selector.discard_stale_segments()
            pending, dropped_count = self._pending_excerpts, self._dropped_excerpt_count
            self._pending_excerpts, self._pending_bytes, self._dropped_excerpt_count = [], 0, 0
        if dropped_count:
            log.warning("dropped %d excerpts, because the disk did not keep up", dropped_count)
        opted_out = find_opted_out_sensors(self._get_settings())
        if pending := [(entry, audio) for entry, audio in pending if entry.sensor_id not in opted_out]:
            self._reserve_disk_space(BYTES_PER_SAMPLE * sum(len(audio.samples) for _, audio in pending))
            for entry, audio in pending:
                self._excerpt_store.add_excerpt(entry, audio)
            self._next_excerpt_batch_s, self._storage_error = (
                time.monotonic() + EXCERPT_BATCH_INTERVAL_S,
                None,
            )

    def _reserve_disk_space(self, new_bytes: int) -> None:
        settings = self._get_settings().capture
        if self._evict_audio(new_bytes) + new_bytes > settings.quota_mb * 1e6:
            raise SensordError("the audio would exceed capture.quota_mb: increase it, or purge labeled clips")
        # The outbox is on the same disk and has priority.
        if shutil.disk_usage(self._directory.path.parent).free - new_bytes < settings.keep_free_mb * 1e6:
            raise SensordError("free disk space is below capture.keep_free_mb")

    def _evict_audio(self, reserved_bytes: int = 0) -> int:
        """Delete expired audio, and the oldest audio beyond the quota. Return the bytes that remain."""
        settings, clips = self._get_settings().capture, self._directory.list_clips()
        excerpts = self._excerpt_store.list_excerpts()
        sizes = {clip.name: self._directory.get_audio_size(clip) for clip in clips}
        sizes |= {excerpt.name: self._excerpt_store.get_audio_size(excerpt) for excerpt in excerpts}
        cutoff_ms = round((time.time() - settings.max_age_days * DAY_S) * 1000)
        stored: list[CapturedClip | Excerpt] = [*clips, *excerpts]
        max_bytes = settings.quota_mb * 1e6 - reserved_bytes
        evicted = select_clips_to_evict(stored, lambda each: sizes[each.name], cutoff_ms, max_bytes)
        if evicted or not reserved_bytes:  # The periodic run also deletes orphaned files.
            self._directory.purge_clips({each.name for each in evicted}, include_labeled=False)
            self._excerpt_store.remove_excerpts([each for each in evicted if isinstance(each, Excerpt)])
        if not reserved_bytes:
            self._next_eviction_s = time.monotonic() + EVICTION_INTERVAL_S
        return sum(sizes.values()) - sum(sizes[each.name] for each in evicted)


def _build_clip(candidate: CaptureCandidate, reason: CaptureReason) -> CapturedClip:
    return CapturedClip(
        # The name is a hash of the samples, which deduplicates a redelivered segment.
        name=xxhash.xxh3_64_hexdigest(np.ascontiguousarray(candidate.audio.samples).data),
        sensor_id=candidate.entry.sensor_id,
        recorded_at=candidate.entry.recorded_at,
        captured_at=round(time.time() * 1000),
        timezone=candidate.entry.timezone,
        context=candidate.context,
        reason=reason,
        uncertain_tag=candidate.uncertain_tag,
        model=candidate.entry.model,
        probabilities=dict(candidate.entry.tags),
        suggested=candidate.entry.present,
    )
