"""External teachers for knowledge distillation: ONNX classifiers with their own log-mel front ends."""

import csv
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from torch import Tensor

from sensord.domain.taxonomy import Taxonomy
from sensord.util.errors import ModelFileError, SettingsError
from trainer.data.taxonomies import find_tag_columns
from trainer.examples.batch import Batch
from trainer.examples.spectrogram import compute_power_spectrogram
from trainer.examples.teacher_settings import DistillationSettings, TeacherSettings

# ONNX Runtime plans CUDA convolutions again for each input shape, so all calls take this many frames.
CUDA_FRAMES_PER_CALL = 64_000
CPU_FRAMES_PER_CALL = 2_000

ClassMapping = Mapping[str, Sequence[str]]


class Teacher:
    """Maps audio to the logits of the teacher's own classes, and those to the student's tags."""

    def __init__(
        self,
        settings: TeacherSettings,
        mapping: ClassMapping,
        root: Path,
        taxonomy: Taxonomy,
        sample_rate: int,
    ) -> None:
        self.settings, self._path, self._sample_rate = settings, root / settings.model, sample_rate
        if not self._path.is_file():
            raise ModelFileError(f"the teacher {self._path} does not exist; set its `model` in the recipe")
        self.hash = sha256(self._path.read_bytes()).hexdigest()
        self.class_names = read_class_names(root / settings.classes)
        self._classes_by_column = _resolve_mapping(
            {**mapping, **settings.mapping}, self.class_names, taxonomy
        )
        self._tag_count = len(taxonomy.keys)
        self._sessions: dict[torch.device, Any] = {}

    def predict_logits(self, samples: Tensor) -> Tensor:
        """(n, samples) -> (n, classes): the log of the mean odds over the teacher's input windows."""
        features, frames = self.compute_features(samples), self.settings.frames
        # Audio shorter than one window is repeated.
        window_count = max(1, round(features.shape[1] / frames))
        frame_indices = torch.arange(window_count * frames, device=samples.device) % features.shape[1]
        windows = features[:, frame_indices].reshape(-1, 1, frames, self.settings.bands).transpose(2, 3)
        logits = self._run_graph(windows).reshape(len(samples), window_count, -1)
        return logits.logsumexp(1) - math.log(window_count)

    def map_to_tags(self, logits: Tensor) -> Tensor:
        """(n, classes) -> (n, keys): the highest logit among each tag's classes, or NaN if it has none."""
        tag_logits = logits.new_full((len(logits), self._tag_count), math.nan)
        for column, classes in self._classes_by_column.items():
            tag_logits[:, column] = torch.stack([logits[:, index] for index in classes], 1).amax(1)
        return tag_logits

    def compute_features(self, samples: Tensor) -> Tensor:
        """(n, samples) -> (n, frames, bands), as the teacher would compute them at its own sample rate."""
        settings = self.settings
        samples = samples * (settings.rms / (samples.std(1, keepdim=True) + 1e-20))
        window_size, hop, fft_size = map(
            self._convert_length, (settings.window, settings.hop, settings.fft_size)
        )
        window = torch.hann_window(window_size, device=samples.device)
        power = compute_power_spectrogram(samples, window, hop, fft_size)[:, :-1, : len(self._filters)]
        mel = power.pow(settings.exponent / 2) @ self._filters.to(samples.device)
        return (torch.log(mel + settings.log_offset) - settings.mean) / settings.deviation

    @cached_property
    def _filters(self) -> Tensor:
        """(bins, bands): triangles of height 1 on the HTK mel scale, times the pre-emphasis response."""
        settings = self.settings
        bin_count = min(settings.fft_size, self._convert_length(settings.fft_size)) // 2 + 1
        cycles_per_sample = np.arange(bin_count) / settings.fft_size
        bin_mels = np.log1p(cycles_per_sample * settings.sample_rate / 700)
        edges = np.linspace(
            math.log1p(settings.low_hz / 700), math.log1p(settings.high_hz / 700), settings.bands + 2
        )
        triangles = [np.interp(bin_mels, edges[band : band + 3], (0, 1, 0)) for band in range(settings.bands)]
        response = abs(1 - settings.pre_emphasis * np.exp(-2j * np.pi * cycles_per_sample))
        gains = (response * settings.sample_rate / self._sample_rate) ** settings.exponent
        return torch.tensor(np.stack(triangles, 1) * gains[:, None], dtype=torch.float32)

    def _convert_length(self, sample_count: int) -> int:
        """Convert a length at the teacher's sample rate to the same duration at the audio's."""
        return round(sample_count * self._sample_rate / self.settings.sample_rate)

    def _run_graph(self, windows: Tensor) -> Tensor:
        """(n, 1, bands, frames) -> (n, classes)"""
        session = self._open_session(windows.device)
        is_cuda = "CUDAExecutionProvider" in session.get_providers()
        size = max(1, (CUDA_FRAMES_PER_CALL if is_cuda else CPU_FRAMES_PER_CALL) // self.settings.frames)
        inputs = windows.new_zeros((size, *windows.shape[1:]), device=windows.device if is_cuda else "cpu")
        outputs = inputs.new_empty((size, len(self.class_names)))
        binding = session.io_binding()
        for bind, node, tensor in (
            (binding.bind_input, session.get_inputs()[0], inputs),
            (binding.bind_output, session.get_outputs()[0], outputs),
        ):
            bind(
                node.name,
                tensor.device.type,
                tensor.device.index or 0,
                np.float32,
                tensor.shape,
                tensor.data_ptr(),
            )
        results = []
        for chunk in torch.split(windows, size):
            inputs[: len(chunk)] = chunk
            if is_cuda:
                torch.cuda.current_stream().synchronize()  # ONNX Runtime has its own stream.
            try:
                session.run_with_iobinding(binding)
            except Exception as error:  # ONNX Runtime's errors share no narrower base class.
                shapes = f"{tuple(inputs.shape[1:])} to {len(self.class_names)} logits"
                raise ModelFileError(f"the teacher {self._path} does not map {shapes}: {error}") from None
            results.append(outputs[: len(chunk)].clone())
        return torch.cat(results).to(windows.device)

    def _open_session(self, device: torch.device) -> Any:
        if device not in self._sessions:
            options = {"device_id": device.index or 0, "cudnn_conv_algo_search": "HEURISTIC"}
            provider = ("CUDAExecutionProvider", options) if device.type == "cuda" else "CPUExecutionProvider"
            session_options = onnxruntime.SessionOptions()
            session_options.intra_op_num_threads = torch.get_num_threads()
            session_options.add_session_config_entry("session.intra_op.allow_spinning", "0")
            try:
                self._sessions[device] = onnxruntime.InferenceSession(self._path, session_options, [provider])
            except Exception as error:
                raise ModelFileError(f"cannot load the teacher {self._path}: {error}") from None
        return self._sessions[device]


class TeacherEnsemble:
    def __init__(
        self, settings: DistillationSettings, root: Path, taxonomy: Taxonomy, sample_rate: int
    ) -> None:
        self.settings = settings
        self.teachers = [
            Teacher(each, settings.mapping, root, taxonomy, sample_rate)
            for each in settings.teachers.values()
        ]
        self.class_count = sum(len(teacher.class_names) for teacher in self.teachers)
        self._logit_shift = torch.zeros(len(taxonomy.keys))
        shifted_columns = find_tag_columns(taxonomy, list(settings.logit_shift))
        self._logit_shift[shifted_columns] = torch.tensor(list(settings.logit_shift.values()))
        self.hash = "".join(teacher.hash for teacher in self.teachers)

    def label_batch(self, batch: Batch, samples: Tensor, is_fillable: Tensor) -> Batch:
        """Add all teachers' logits for `samples`, and fill unknown targets from their mean mapped logit."""
        logits = [teacher.predict_logits(samples) for teacher in self.teachers]
        tag_logits = torch.stack(list(map(Teacher.map_to_tags, self.teachers, logits))).nanmean(0)
        is_filled = (batch.mask == 0) & is_fillable & ~tag_logits.isnan()
        return batch._replace(
            target=torch.where(
                is_filled, (tag_logits + self._logit_shift.to(samples.device)).sigmoid(), batch.target
            ),
            mask=torch.where(is_filled, self.settings.weight, batch.mask),
            teacher_logits=torch.cat(logits, 1),
        )


def read_class_names(path: Path) -> list[str]:
    """Read AudioSet's class list format: the index in the first column and the name in the last."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [[cell.strip() for cell in row] for row in csv.reader(file) if row]
    names = {int(row[0]): row[-1] for row in rows if row[0].isdecimal() and len(row) > 1}
    if not names or sorted(names) != list(range(len(names))):
        raise SettingsError(f"{path}: expected comma-separated rows of index and class name, counting from 0")
    return [names[index] for index in range(len(names))]


def _resolve_mapping(
    mapping: ClassMapping, class_names: Sequence[str], taxonomy: Taxonomy
) -> dict[int, list[int]]:
    if unknown_names := {name for names in mapping.values() for name in names} - set(class_names):
        raise SettingsError(f"the teacher has no class named {', '.join(map(repr, sorted(unknown_names)))}")
    columns = find_tag_columns(taxonomy, list(mapping))
    return {
        column: [class_names.index(name) for name in names]
        for column, names in zip(columns, mapping.values(), strict=True)
        if names
    }
