"""Scenes for distillation: rendered as waveforms, so that each teacher can apply its own front end."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from trainer.examples.batch import Batch, collate_examples
from trainer.examples.sources import Example
from trainer.examples.spectrogram import compute_log_mel
from trainer.examples.teachers import TeacherEnsemble
from trainer.scenes.example_source import SceneSource
from trainer.scenes.waveform import LayerBatch, WaveformRenderer

DROPOUT_FRAME_COUNTS = (1, 14)  # The range of a dropout's length.
MAX_DROPOUT_SHARE = 0.2

CacheKey = tuple[int, int]  # The seed and the size of a reusable batch.


class BatchPlan(NamedTuple):
    labels: Batch  # Without features.
    layers: LayerBatch
    microphone_gains: Tensor  # (n, bands), as amplitudes.
    is_recorded: Tensor  # (n, frames): false in a dropout.
    is_label_lost: Tensor  # (n, keys): unknown labels that the teachers must not fill.
    seed: int


@dataclass(frozen=True)
class DistillationSource:
    """The teachers get the clean mixture. The student gets it through a random, faulty microphone."""

    scenes: SceneSource
    waveforms: WaveformRenderer
    teachers: TeacherEnsemble
    _cache: dict[CacheKey, Batch] = field(default_factory=dict)

    @property
    def teacher_class_count(self) -> int:
        return self.teachers.class_count

    def __len__(self) -> int:
        return len(self.scenes)

    def get_batch(self, indices: Sequence[int], rng: Generator) -> Sequence[Example]:
        return self.scenes.get_batch(indices, rng)

    def plan_batch(self, indices: Sequence[int], rng: Generator) -> Batch | BatchPlan | CacheKey:
        """Return a batch without teachers, the plan of a new one, or the key of a reusable one."""
        settings = self.teachers.settings
        if rng.random() >= settings.share:
            return collate_examples(self.get_batch(indices, rng))
        if settings.cached_batches:
            return int(rng.integers(settings.cached_batches)), len(indices)
        return self._draw_plan(len(indices), rng)

    def render_batch(self, plan: Batch | BatchPlan | CacheKey, device: torch.device) -> Batch:
        if isinstance(plan, Batch):
            return plan.to_device(device)
        if isinstance(plan, BatchPlan):
            return self._render_plan(plan, device)
        seed, size = plan
        if (seed, size) not in self._cache:
            batch = self._render_plan(self._draw_plan(size, np.random.default_rng(seed)), device)
            self._cache[seed, size] = batch._replace(features=batch.features.half())
        batch = self._cache[seed, size]
        return batch._replace(features=batch.features.float())

    def _draw_plan(self, window_count: int, rng: Generator) -> BatchPlan:
        scene_count, frame_count = self.scenes.draw_batch_shape(window_count, rng)
        mixer, no_features = self.scenes.mixer, np.empty(0, np.float32)
        speeds = np.exp(rng.normal(0, mixer.settings.warp, scene_count))
        scenes = [mixer.draw_scene(frame_count, rng, speed) for speed in speeds]
        examples = [self.scenes.label_example(no_features, scene, np.arange(frame_count)) for scene in scenes]
        return BatchPlan(
            collate_examples(examples),
            self.waveforms.pack_layers(scenes, rng),
            torch.tensor(np.sqrt([self.scenes.draw_microphone_gains(rng) for _ in scenes])),
            torch.stack([self._draw_dropouts(frame_count, rng) for _ in scenes]),
            torch.tensor(np.array([scene.is_label_lost for scene in scenes])),
            int(rng.integers(2**63)),
        )

    @torch.no_grad()
    def _render_plan(self, plan: BatchPlan, device: torch.device) -> Batch:
        def move_tensors(*tensors: Tensor) -> list[Tensor]:
            return [tensor.to(device, non_blocking=True) for tensor in tensors]

        waveforms, front_end = self.waveforms, self.scenes.mixer.renderer.front_end
        gains, is_recorded, is_lost = move_tensors(
            plan.microphone_gains, plan.is_recorded, plan.is_label_lost
        )
        scene_count, frame_count = is_recorded.shape
        generator = torch.Generator(device).manual_seed(plan.seed)
        with torch.autocast(device.type, enabled=False):
            spectra = waveforms.render_spectra(
                LayerBatch(*move_tensors(*plan.layers)), scene_count, generator
            )
            recorded = waveforms.to_samples(waveforms.apply_gains(spectra, gains), frame_count)
            features = compute_log_mel(recorded * is_recorded.repeat_interleave(front_end.hop, 1), front_end)
            batch = plan.labels.to_device(device)._replace(features=features)
            return self.teachers.label_batch(batch, waveforms.to_samples(spectra, frame_count), ~is_lost)

    def _draw_dropouts(self, frame_count: int, rng: Generator) -> Tensor:
        is_recorded = np.ones(frame_count, np.bool_)
        if rng.random() < self.scenes.mixer.settings.dropouts:
            length = int(rng.integers(*DROPOUT_FRAME_COUNTS))
            count = 1 + int(rng.random() * MAX_DROPOUT_SHARE * frame_count / length)
            for start in rng.integers(frame_count, size=count):
                is_recorded[start : start + length] = False
        return torch.from_numpy(is_recorded)
