"""Sampling a scene: a background, and events at random times, distances and levels."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from sensord.audio.frontend import Features, FrontEnd
from trainer.data.dataset import ABSENT, PRESENT, UNKNOWN, Clip, Labels
from trainer.scenes.labels import combine_labels
from trainer.scenes.layer import Layer, LayerRenderer, convert_db_to_gain
from trainer.scenes.library import LabeledRecording, Library, Pool, SettingsT
from trainer.scenes.recordings import Recording
from trainer.scenes.settings import EventSettings, SceneSettings

# Backgrounds have little treble energy, so unweighted treble would dominate an event's prominence.
TREBLE_CUTOFF_HZ, TREBLE_WEIGHT = 5500, 0.1
BLOCK_FRAME_COUNT = 4
MIN_COVERAGE = 0.9  # A background's tags become UNKNOWN if the scene contains less of it than this.
# Relative to an event's peak prominence. A block between the two has unknown frame labels.
ACTIVE_RATIO, INACTIVE_RATIO = 10**-1.2, 10**-2
ISOLATED_PROMINENCE_DB = (35, 70)


class Source(NamedTuple):
    """A layer with its labels."""

    layer: Layer
    labels: Labels  # (keys,)
    activity: Labels  # (frames,): PRESENT where the labeled sound is audible.
    # (keys,): the recording has the tag, but this excerpt may not. A teacher would often miss a faint one.
    is_label_lost: NDArray[np.bool_] | bool = False


@dataclass(frozen=True, eq=False)
class Scene:
    background: Clip
    sources: tuple[Source, ...]
    power: Features  # (frames, bands)

    @property
    def layers(self) -> list[Layer]:
        return [source.layer for source in self.sources]

    @property
    def labels(self) -> Labels:
        """(keys,)"""
        return reduce(combine_labels, (source.labels for source in self.sources))

    @property
    def is_label_lost(self) -> NDArray[np.bool_]:
        return np.asarray(reduce(np.logical_or, (source.is_label_lost for source in self.sources)))

    def compute_frame_labels(self, frame_indices: NDArray[np.intp]) -> Labels:
        """Return (steps, keys), for the (steps, frames per step) indices of each time step."""

        def label_steps(source: Source) -> Labels:
            frames = source.activity.take(frame_indices, mode="clip")
            is_active = (frames == PRESENT).any(axis=1, keepdims=True)
            activity = np.where(is_active, PRESENT, frames.max(axis=1, keepdims=True))
            return np.where(
                (activity == ABSENT) | (source.labels == ABSENT), ABSENT, activity * source.labels
            )

        return reduce(combine_labels, map(label_steps, self.sources))


class Mixer:
    def __init__(self, library: Library, settings: SceneSettings, front_end: FrontEnd) -> None:
        self.library, self.settings = library, settings
        self.renderer = LayerRenderer(front_end)
        self._band_weights = np.where(self.renderer.band_hz < TREBLE_CUTOFF_HZ, 1, TREBLE_WEIGHT)

    def draw_scene(self, frame_count: int, rng: Generator, background_speed: float = 1) -> Scene:
        renderer, settings, pool = self.renderer, self.settings, _choose_pool(self.library.backgrounds, rng)
        is_isolated = bool(settings.isolated and self.library.events) and rng.random() < settings.isolated
        item, steady = pool.draw_item(rng), pool.settings.steady or is_isolated
        if is_isolated:
            item = item._replace(labels=np.full_like(item.labels, ABSENT))
        sources = [self._make_background(item, steady, frame_count, background_speed, rng)]
        power = renderer.render_power(sources[0].layer, frame_count, rng) + np.float32(1e-9)
        can_double = frame_count > renderer.front_end.frames / 2 and not is_isolated
        if rng.random() < pool.settings.doubled and can_double:
            source = self._make_background(pool.draw_item(rng), steady, frame_count, 1, rng)
            layer_power = renderer.render_power(source.layer, frame_count, rng) + np.float32(1e-9)
            log_ratio = np.log(_estimate_noise_floor(power) / _estimate_noise_floor(layer_power)).mean()
            gain = np.exp(log_ratio + rng.normal(0, 0.5))
            sources.append(source._replace(layer=replace(source.layer, gains=source.layer.gains * gain)))
            power = renderer.add_powers(power, layer_power * gain, rng)
        if is_isolated or (self.library.events and rng.random() >= pool.settings.alone):
            for source, layer_power in self._draw_events(power, is_isolated, rng):
                sources.append(source)
                power = renderer.add_powers(power, layer_power, rng)
        return Scene(item.recording.clip, tuple(sources), power)

    def _make_background(
        self, item: LabeledRecording, steady: bool, frame_count: int, speed: float, rng: Generator
    ) -> Source:
        power, labels, activity = item.recording.power, item.labels, np.full(frame_count, UNKNOWN, np.float32)
        if steady:
            spectrum = np.median(power[:: max(1, len(power) // 64)], axis=0) + 1e-7 * power.mean()
            time_s = np.arange(frame_count) / self.renderer.frame_rate
            knots_s = np.arange(time_s[-1] + 2)
            envelope_db = np.interp(time_s, knots_s, rng.normal(0, rng.random(), len(knots_s)))
            layer = Layer(None, convert_db_to_gain(envelope_db), spectrum / spectrum.mean())
            return Source(layer, labels, activity, np.isnan(labels))
        is_label_lost = (labels == PRESENT) & (frame_count < MIN_COVERAGE * len(power))
        gains = np.full(power.shape[1], 1 / (power.mean() + 1e-30), np.float32)
        start = _draw_start_frame(power, frame_count, rng)
        layer = Layer(item.recording, np.ones(frame_count, np.float32), gains, start, speed=speed)
        return Source(layer, np.where(is_label_lost, UNKNOWN, labels), activity, is_label_lost)

    def _draw_events(
        self, background: Features, is_isolated: bool, rng: Generator
    ) -> Iterator[tuple[Source, Features]]:
        noise_floor, (min_db, max_db) = _estimate_noise_floor(background), self.settings.prominence_db
        for _ in range(1 if is_isolated else rng.poisson(self.settings.events_per_scene)):
            pool = _choose_pool(self.library.events, rng)
            recording, labels = pool.draw_item(rng)
            layer = self._make_event_layer(recording, pool.settings, len(background), rng)
            if not (pool.settings.near or is_isolated):
                layer = self._apply_distance(layer, pool.settings, rng)
            power = self.renderer.render_power(layer, len(background), rng)
            target_db = pool.settings.boost_db + min_db + (max_db - min_db) * rng.random() ** 1.5
            target_db += self.settings.close_db * rng.random() * (rng.random() < self.settings.close)
            target_db = rng.uniform(*ISOLATED_PROMINENCE_DB) if is_isolated else target_db
            if power.max() > 1e-5:  # Amplifying a near-silent excerpt would only add its noise.
                prominence = self._compute_prominence(power, noise_floor)
                gain = np.float32(10 ** (target_db / 10) / max(prominence.max(), 1e-12))
                activity = _label_activity(prominence * gain, pool.settings.sustained)[: len(power)]
                yield Source(replace(layer, gains=layer.gains * gain), labels, activity), power * gain

    def _make_event_layer(
        self, recording: Recording, event: EventSettings, frame_count: int, rng: Generator
    ) -> Layer:
        source, speed = recording.power, float(np.exp(rng.normal(0, 0.11)))
        one_second, length, fade_length = min(frame_count, round(self.renderer.frame_rate)), frame_count, 1.0
        if event.sustained:
            if rng.random() >= 0.6:
                length = int(rng.integers(min(frame_count, 2 * one_second), frame_count + 1))
            start = _draw_start_frame(source, length * speed, rng)
            fade_length = rng.uniform(5, 60) if length < frame_count else 1
        else:
            if rng.random() >= 0.5:
                length = int(rng.integers(one_second, frame_count + 1))
            if rng.random() < event.single:
                length = min(frame_count, round(rng.uniform(0.35, 0.9) * one_second))
            length = min(length, max(1, int(len(source) / speed)))
            energy = source[:, 3:].sum(axis=1)
            peak_frame = rng.choice(np.flatnonzero(energy >= 0.4 * energy.max()))
            max_start = max(0, len(source) - length * speed)
            start = int(np.clip(peak_frame - 0.75 * rng.random() * length * speed, 0, max_start))
        edge_distance = np.minimum(np.arange(1, length + 1), np.arange(length, 0, -1))
        envelope = np.minimum(edge_distance / fade_length, 1).astype(np.float32) ** 2
        gains = np.full(source.shape[1], 1 / (source.max() + 1e-30), np.float32)
        return Layer(recording, envelope, gains, start, int(rng.integers(frame_count - length + 1)), speed)

    def _apply_distance(self, layer: Layer, event: EventSettings, rng: Generator) -> Layer:
        """Add treble absorption by air and walls, bass roll-off of small sources, and reverberation."""
        settings, octaves, band_khz = self.settings, self.renderer.octaves, self.renderer.band_hz / 1000
        loss_db = rng.uniform(0, 6) * np.maximum(octaves, 0) + rng.uniform(0, 1.5) * band_khz
        loss_db += rng.uniform(0, 5) * np.maximum(-1 - octaves, 0) * (not event.bass)
        if rng.random() < event.muffled:
            loss_db += rng.uniform(8, 20) * np.maximum(octaves - rng.uniform(-3.3, -0.5), 0)
        reverb_db = _draw_uniform(settings.reverberation_db, rng)
        reverb_ratio = 10 ** (reverb_db / 10) * (rng.random() < settings.reverberant)
        gains = layer.gains * convert_db_to_gain(self.renderer.draw_ripple_db(3, rng) - loss_db)
        decay_s, rise_s = _draw_uniform(settings.decay_s, rng), _draw_uniform(settings.rise_s, rng)
        return replace(layer, gains=gains, reverb_ratio=reverb_ratio, decay_s=decay_s, rise_s=rise_s)

    def _compute_prominence(self, power: Features, noise_floor: Features) -> Features:
        """Return each block's ratio to `noise_floor`, as an RMS over bands so that pure tones count."""
        ratios = power * (self._band_weights / noise_floor)
        blocks = np.add.reduceat(ratios, np.arange(0, len(ratios), BLOCK_FRAME_COUNT)) / BLOCK_FRAME_COUNT
        return np.asarray(np.sqrt(np.square(blocks).mean(axis=1)))


def _label_activity(prominence: Features, is_sustained: bool) -> Labels:
    """(blocks,) -> (frames,). A quiet passage of a sustained sound is unknown while it is audible."""
    inactive_limit = min(INACTIVE_RATIO * prominence.max(), 1 if is_sustained else np.inf)
    activity = np.where(prominence < inactive_limit, ABSENT, UNKNOWN).astype(np.float32)
    activity[prominence >= ACTIVE_RATIO * prominence.max()] = PRESENT
    return activity.repeat(BLOCK_FRAME_COUNT)


def _choose_pool(pools: Sequence[Pool[SettingsT]], rng: Generator) -> Pool[SettingsT]:
    cumulative_weights = np.cumsum([pool.settings.weight for pool in pools])
    return pools[int(cumulative_weights.searchsorted(rng.random() * cumulative_weights[-1]))]


def _draw_uniform(limits: tuple[float, float], rng: Generator) -> float:
    return rng.uniform(min(limits), max(limits))


def _draw_start_frame(source: Features, frame_count: float, rng: Generator) -> int:
    """Draw an offset that avoids looping, or any offset if `frame_count` covers nearly all of `source`."""
    may_loop = frame_count >= MIN_COVERAGE * len(source)
    return int(rng.integers(len(source) if may_loop else int(len(source) - frame_count) + 1))


def _estimate_noise_floor(power: Features) -> Features:
    """Return each band's scaled geometric mean, (bands,), which is robust to transients."""
    noise_floor = 1.2 * np.exp(np.log(power[::BLOCK_FRAME_COUNT]).mean(axis=0))
    # Without a lower bound, an empty band would give any event a high prominence.
    return np.asarray(np.maximum(noise_floor, 1e-4 * noise_floor.mean()), np.float32)
