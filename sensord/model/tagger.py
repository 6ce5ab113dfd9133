"""The inference path: front end, member graphs, pooling over windows, head graph, tag spans."""

import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple, Self, TypeVar, get_args

import numpy as np
from numpy.typing import ArrayLike

from sensord.analytics.events import join_spans
from sensord.audio.decode import Audio, read_segments
from sensord.audio.frontend import Windows, extract_windows
from sensord.audio.inputs import split_samples
from sensord.audio.levels import compute_levels, select_levels_mel_config
from sensord.audio.timeline import Timeline
from sensord.domain.context import Context
from sensord.domain.entry import select_present_tags
from sensord.domain.measurement import Levels, Measurement, TagSpan
from sensord.domain.taxonomy import clip_to_parents
from sensord.model.archive import ModelFile, read_model, resolve_model_path
from sensord.model.backend import Backend, CpuBackend
from sensord.model.device_selection import load_cuda_backend, validate_backend
from sensord.model.probabilities import pool_windows
from sensord.model.runtime import CpuGraph, CudaUnavailableError, Device, Tensor
from sensord.model.spans import compute_step_probabilities, find_tag_spans
from sensord.util.errors import ModelFileError

log = logging.getLogger(__name__)

NO_CONTEXT = Context()

Result = TypeVar("Result")

# Never released: after a CUDA error, ONNX Runtime's destructors can throw, which aborts the process.
_failed_backends: list[Backend] = []


@dataclass(frozen=True, slots=True)
class PreprocessedAudio:
    """The front end's output for one segment. It retains no samples."""

    windows: tuple[Windows, ...]  # For each member.
    context: Context
    levels: Levels
    timeline: Timeline
    silent: bool

    @property
    def size_bytes(self) -> int:
        return sum({id(windows): windows.nbytes for windows in self.windows}.values())


@dataclass(frozen=True, slots=True)
class TaggedSegment:
    """The result for one segment of a file or an array."""

    start: float  # Seconds from the start of the audio.
    duration: float  # Seconds.
    levels: Levels
    tags: dict[str, float]  # The probability of each trained tag, by key, such as "coarse.engine".
    present: tuple[str, ...]  # The keys whose probability reaches the model's threshold.
    flags: tuple[str, ...]  # Any of silent, clipped, narrowband, truncated and dropout.
    events: tuple[TagSpan, ...] = ()  # When the present tags are active, from the start of the audio.

    @classmethod
    def from_measurement(
        cls, measurement: Measurement, present: tuple[str, ...], start_s: float, audio: Audio
    ) -> Self:
        events = tuple(
            replace(span, start=round(start_s + span.start, 3), end=round(start_s + span.end, 3))
            for span in join_spans(measurement.spans)
        )
        return cls(
            start_s, audio.duration_s, measurement.levels, measurement.tags, present, audio.flags, events
        )


class _Prediction(NamedTuple):
    probabilities: Tensor  # (segments, keys)
    frame_probabilities: list[list[Tensor | None]]  # By member and segment, (windows, steps, keys).


class Tagger:
    """A loaded model. It is thread-safe, and each call uses one core.

    If CUDA fails after loading, the failed call and all later calls run on the CPU.
    """

    def __init__(self, model: ModelFile, device: Device = "auto") -> None:
        self.manifest, self.model_id = model.manifest, model.id
        members, all_keys = self.manifest.members, self.manifest.taxonomy.keys
        self.keys = tuple(key for key in all_keys if key in self.manifest.tags)
        self._columns = {key: all_keys.index(key) for key in self.keys}
        self._trained_mask = np.isin(all_keys, self.keys)
        self._levels_mel_config = select_levels_mel_config(member.front_end.mel_config for member in members)
        # Hashing a front end is slow, so the members' distinct inputs are indexed once.
        inputs = [(member.front_end, member.frame_step) for member in members]
        self._inputs = list(dict.fromkeys(inputs))
        self._input_indices = [self._inputs.index(member_input) for member_input in inputs]
        mel_configs = {front_end.mel_config for front_end, _ in inputs if not front_end.remove_silence}
        self._mel_configs = mel_configs | {self._levels_mel_config}
        self._head = CpuGraph(model.files[self.manifest.head]) if self.manifest.head else None
        self._cpu_backend = CpuBackend(model)
        self._backend: Backend = self._cpu_backend
        self._backend_lock, self.device_reason = threading.Lock(), "as requested"
        validate_backend(self._cpu_backend, self._probe_backend, model.id, ModelFileError)
        if device != "cpu":
            try:
                alternative = self._cpu_backend if device == "auto" else None
                self._backend, self.device_reason = load_cuda_backend(model, self._probe_backend, alternative)
            except CudaUnavailableError as error:
                if device == "cuda":
                    raise CudaUnavailableError(f"the device is set to cuda, but {error}") from None
                self.device_reason = str(error)

    @property
    def device(self) -> str:
        return self._backend.device

    @property
    def batch_size(self) -> int:
        """The segment count above which a batch is no more efficient."""
        return self._backend.batch_size

    @classmethod
    def load(cls, path: str | os.PathLike[str] | None = None, device: Device = "auto") -> Self:
        """Load and warm up the model file at `path`, by default the starter model."""
        if device not in get_args(Device):
            raise ValueError(f"device must be one of {', '.join(get_args(Device))}, not {device!r}")
        return cls(read_model(resolve_model_path(path), include_weights=False), device)

    def tag_file(
        self, path: str | os.PathLike[str], *, extended_levels: bool = False
    ) -> Iterator[TaggedSegment]:
        """Yield one result for a file of up to 120 s, or one per 10 s for a longer file.

        The file is decoded incrementally, so `OSError` and `SegmentRejectedError` are raised while iterating.
        """
        return (
            self.tag_segment(*segment, extended_levels=extended_levels)
            for segment in read_segments(Path(path))
        )

    def tag_samples(
        self, samples: ArrayLike, sample_rate: float, *, extended_levels: bool = False
    ) -> list[TaggedSegment]:
        """Return the results that `tag_file` gives for a file with these samples.

        `samples` is (frames,), (frames, channels) or (channels, frames), and holds floats with full scale
        at 1, or 8-, 16- or 32-bit PCM integers. Another dtype raises `TypeError`, and another shape
        `ValueError`. Audio that the daemon would reject, such as NaN samples, raises `SegmentRejectedError`.
        """
        return [
            self.tag_segment(*segment, extended_levels=extended_levels)
            for segment in split_samples(samples, sample_rate)
        ]

    def tag(self, audio: Audio, context: Context = NO_CONTEXT) -> dict[str, float]:
        """Return one segment's probabilities by tag key."""
        return self.tag_batch([self.preprocess_audio(audio, context)])[0]

    def present(self, tags: Mapping[str, float]) -> tuple[str, ...]:
        """Return the keys of `tags` whose probabilities reach the model's thresholds."""
        return select_present_tags(tags, self.manifest.thresholds)

    def preprocess_audio(
        self, audio: Audio, context: Context = NO_CONTEXT, *, extended_levels: bool = False
    ) -> PreprocessedAudio:
        """Run the front end on the audio without its dropouts."""
        live_audio, timeline = audio.remove_dropouts(), Timeline.from_audio(audio)
        segment = self._call_with_fallback(partial(self._run_front_end, live_audio, timeline, context))
        if not extended_levels:
            return segment
        from sensord.audio.extended_levels import compute_extended_levels  # scipy.signal is slow to import.

        return replace(segment, levels=replace(segment.levels, extended=compute_extended_levels(live_audio)))

    def predict_probabilities(self, batch: Sequence[PreprocessedAudio]) -> Tensor:
        """Return unrounded probabilities, (segments, taxonomy.keys), with NaN for untrained tags."""
        return self._call_with_fallback(partial(self._run_networks, batch)).probabilities

    def tag_batch(self, batch: Sequence[PreprocessedAudio]) -> list[dict[str, float]]:
        """Return each segment's probabilities by trained tag key, rounded to three decimals."""
        return self._convert_to_tags(self.predict_probabilities(batch))

    def measure_batch(self, batch: Sequence[PreprocessedAudio]) -> list[Measurement]:
        """Return each segment's probabilities, levels and tag spans."""
        probabilities, frame_probabilities = self._call_with_fallback(partial(self._run_networks, batch))
        rows = zip(batch, self._convert_to_tags(probabilities), *frame_probabilities, strict=True)
        return [
            Measurement(tags, segment.levels, self._find_spans(segment, tags, outputs))
            for segment, tags, *outputs in rows
        ]

    def tag_segment(self, start_s: float, audio: Audio, *, extended_levels: bool = False) -> TaggedSegment:
        """Return the result for a segment that starts `start_s` into a recording."""
        (measurement,) = self.measure_batch([self.preprocess_audio(audio, extended_levels=extended_levels)])
        return TaggedSegment.from_measurement(measurement, self.present(measurement.tags), start_s, audio)

    def _call_with_fallback(self, function: Callable[[Backend], Result]) -> Result:
        if (backend := self._backend) is not self._cpu_backend:
            try:
                return function(backend)
            except FloatingPointError as error:  # Half precision overflows on this input only.
                log.warning("repeating a CUDA call on the CPU: %s", error)
            except Exception as error:  # ONNX Runtime's errors share no narrower base class.
                result = function(self._cpu_backend)  # If this raises too, the GPU was not the cause.
                with self._backend_lock:
                    if self._backend is backend:
                        _failed_backends.append(backend)
                        self._backend, self.device_reason = self._cpu_backend, f"CUDA failed: {error}"
                        log.error("CUDA failed; inference runs on the CPU until a restart: %s", error)
                return result
        return function(self._cpu_backend)

    def _run_front_end(
        self, audio: Audio, timeline: Timeline, context: Context, backend: Backend
    ) -> PreprocessedAudio:
        """Members and levels with equal parameters share one computation."""
        spectrograms = {mel: backend.compute_spectrogram(audio, mel) for mel in self._mel_configs}
        unique_windows = [
            extract_windows(audio, *inputs, spectrograms.__getitem__) for inputs in self._inputs
        ]
        windows = tuple(unique_windows[index] for index in self._input_indices)
        levels = compute_levels(spectrograms[self._levels_mel_config], timeline)
        return PreprocessedAudio(windows, context, levels, timeline, "silent" in audio.flags)

    def _run_networks(self, batch: Sequence[PreprocessedAudio], backend: Backend) -> _Prediction:
        results = [self._run_member(index, batch, backend) for index in range(len(self.manifest.members))]
        members = [pooled for pooled, _ in results]
        probabilities = self._head({"members": np.stack(members, axis=1)}) if self._head else members[0]
        probabilities[[segment.silent for segment in batch]] = 0
        probabilities[:, ~self._trained_mask] = np.nan
        clip_to_parents(probabilities, self.manifest.taxonomy)
        return _Prediction(probabilities, [frame_outputs for _, frame_outputs in results])

    def _run_member(
        self, index: int, batch: Sequence[PreprocessedAudio], backend: Backend
    ) -> tuple[Tensor, list[Tensor | None]]:
        """Return one member's pooled probabilities, (segments, keys), and its frame probabilities."""
        member, rows_by_frame_count = self.manifest.members[index], defaultdict(list)
        for row, segment in enumerate(batch):
            rows_by_frame_count[segment.windows[index].features.shape[1]].append(row)
        pooled = np.empty((len(batch), len(self._trained_mask)), np.float32)
        frame_outputs: list[Tensor | None] = [None] * len(batch)
        for rows in rows_by_frame_count.values():
            features = [batch[row].windows[index].features for row in rows]
            window_counts = [len(windows) for windows in features]
            contexts = [member.context.encode_context(batch[row].context) for row in rows]
            stacked = features[0] if len(features) == 1 else np.concatenate(features)
            inputs = {"features": stacked, "context": np.array(contexts).repeat(window_counts, 0)}
            outputs, *optional_outputs = backend.run_member(index, inputs)
            pooled[rows] = pool_windows(outputs, window_counts, member.pooling, self.manifest.single_label)
            for frames in optional_outputs:
                for row, count, stop in zip(rows, window_counts, accumulate(window_counts), strict=True):
                    frame_outputs[row] = frames[stop - count : stop]
        return pooled, frame_outputs

    def _convert_to_tags(self, probabilities: Tensor) -> list[dict[str, float]]:
        rows = probabilities[:, self._trained_mask].astype(np.float64).round(3)
        return [dict(zip(self.keys, row, strict=True)) for row in rows.tolist()]

    def _find_spans(
        self, segment: PreprocessedAudio, tags: Mapping[str, float], outputs: Sequence[Tensor | None]
    ) -> tuple[TagSpan, ...]:
        """Average the probabilities over time of the members that have them."""
        if not (present := self.present(tags)):
            return ()
        columns, timeline = [self._columns[key] for key in present], segment.timeline
        steps = [
            compute_step_probabilities(output[..., columns], windows, member.front_end.frame_s, timeline)
            for member, windows, output in zip(self.manifest.members, segment.windows, outputs, strict=True)
            if output is not None and windows.starts is not None
        ]
        rows = (sum(steps[1:], steps[0]) / len(steps)).T.tolist() if steps else [None] * len(present)
        return tuple(
            span
            for key, row in zip(present, rows, strict=True)
            for span in find_tag_spans(key, tags[key], row, segment.levels, timeline.duration_s)
        )

    def _probe_backend(self, backend: Backend, audio: Audio, count: int) -> None:
        """Tag `count` copies of `audio`, and raise `ValueError` if the first one's outputs are invalid."""
        timeline = Timeline.from_audio(audio)
        batch = [self._run_front_end(audio, timeline, NO_CONTEXT, backend) for _ in range(count)]
        probabilities, frame_probabilities = self._run_networks(batch, backend)
        outputs = [probabilities[0]]
        for windows, (frames, *_) in zip(batch[0].windows, frame_probabilities, strict=True):
            if frames is None:
                continue
            max_step_count, key_count = windows.features.shape[1], len(self._trained_mask)
            if frames.shape[2:] != (key_count,) or not 0 < frames.shape[1] <= max_step_count:
                expected = f"(N, 1 to {max_step_count} steps, {key_count})"
                raise ValueError(f"frame_probabilities has the shape {frames.shape}, not {expected}")
            outputs.append(frames)
        if not all(((values >= 0) & (values <= 1.001))[..., self._trained_mask].all() for values in outputs):
            raise ValueError("it returns values that are not probabilities")
