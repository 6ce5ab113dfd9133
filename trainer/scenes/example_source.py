"""Scenes as training examples: mixed per batch and filtered by a random microphone response."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from sensord.audio.frontend import Features, convert_power_to_db
from sensord.domain.context import ContextEncoder
from trainer.examples.sources import Example, IndexArray
from trainer.scenes.layer import convert_db_to_gain
from trainer.scenes.mixer import Mixer, Scene

CUTOFFS_HZ = (
    3400,
    3800,
    3800,
    5300,
    7700,
    7700,
    11_000,
)  # Bandwidths of 8 to 22 kHz audio, or of a lossy codec.


@dataclass(frozen=True)
class SceneSource:
    mixer: Mixer
    encoder: ContextEncoder
    time_stride: int = 0  # Frames per time step of the frame labels, or 0 for none.

    def __len__(self) -> int:
        return self.mixer.settings.count

    def get_batch(self, indices: Sequence[int], rng: Generator) -> Sequence[Example]:
        example_count, frame_count = self.draw_batch_shape(len(indices), rng)
        return [self.draw_example(frame_count, rng) for _ in range(example_count)]

    def draw_batch_shape(self, window_count: int, rng: Generator) -> tuple[int, int]:
        """Return the numbers of scenes and frames. Shorter scenes resemble short segments and cost less."""
        settings = self.mixer.settings
        frame_count = window_frame_count = self.mixer.renderer.front_end.frames
        if rng.random() < settings.short:
            frame_count = min(frame_count, int(rng.choice(settings.short_frames)))
        return window_count * window_frame_count // frame_count, frame_count

    def draw_example(self, frame_count: int, rng: Generator) -> Example:
        settings, renderer = self.mixer.settings, self.mixer.renderer
        tempo, pitch = np.exp(rng.normal(0, settings.warp, 2))
        scene = self.mixer.draw_scene(round(frame_count * tempo), rng)
        power = renderer.warp_power(scene.power, 0, frame_count, tempo, pitch)
        features = convert_power_to_db(power * self.draw_microphone_gains(rng), renderer.front_end)
        return self.label_example(features, scene, (np.arange(frame_count) * tempo).astype(np.intp))

    def draw_microphone_gains(self, rng: Generator) -> Features:
        """Return a random frequency response as (bands,) power ratios."""
        settings, renderer = self.mixer.settings, self.mixer.renderer
        tilt_db = rng.normal(0, 0.4 * settings.equaliser_db) * renderer.octaves
        response_db = renderer.draw_ripple_db(settings.equaliser_db, rng) + tilt_db
        if rng.random() < settings.narrowband:
            response_db[renderer.band_hz > rng.choice(CUTOFFS_HZ)] -= rng.uniform(20, 90)
        return convert_db_to_gain(response_db)

    def label_example(self, features: Features, scene: Scene, frame_indices: IndexArray) -> Example:
        """`frame_indices` gives the frame of `scene` behind each frame of the example."""
        context, labels = self.encoder.encode_context(scene.background.context), scene.labels
        example = Example(features, context, np.nan_to_num(labels), ~np.isnan(labels))
        if not self.time_stride:
            return example
        step_count = len(frame_indices) // self.time_stride
        steps = frame_indices[: step_count * self.time_stride].reshape(step_count, self.time_stride)
        return example._replace(frame_labels=scene.compute_frame_labels(steps))
