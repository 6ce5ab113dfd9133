"""A tone dataset on which a tiny network converges in a second, and recipes sized for it."""

import numpy as np
import safetensors.torch

from sensord.model.archive import read_model
from tests.support.labelled import write_tones
from trainer.recipe import load_recipe

PITCHES_HZ = {"1_engine": 200, "5-1_car-horn": 1000, "5-3_siren": 4000}
TINY_OVERRIDES = ["front_end.frames=32", "width=0.125", "epochs=3", "batch_size=8"]


def load_tiny_recipe(name, *assignments):
    return load_recipe(name, [*TINY_OVERRIDES, *assignments])


def to_set_options(assignments):
    return [part for assignment in assignments for part in ("--set", assignment)]


def write_sonyc_dataset(directory, clips=64):
    """Write SONYC's layout with one tone per tag. The dog tag has no sound, and depends only on the hour."""
    rng = np.random.default_rng(0)
    tags = [*PITCHES_HZ, "5_alert-signal", "8_dog"]
    columns = "split,sensor_id,audio_filename,annotator_id,latitude,longitude,year,week,day,hour"
    lines = [",".join([columns, *(f"{tag}_presence" for tag in tags)])]
    for row in range(clips):
        presence, hour = [row >> bit & 1 for bit in range(3)], rng.choice([2, 14])
        pitches = [hz for hz, is_present in zip(PITCHES_HZ.values(), presence, strict=True) if is_present]
        write_tones(directory / "audio" / f"{row}.wav", *pitches, seed=row)
        sensor = row * 4 // clips
        context_values = [40.70 + sensor / 100, -73.99, 2018 + sensor % 2, 20, 3, hour]
        labels = [*presence, max(presence[1:]), int(hour == 2)]
        cells = ["validate" if sensor == 3 else "train", sensor, f"{row}.wav", 0, *context_values, *labels]
        lines.append(",".join(map(str, cells)))
    (directory / "annotations.csv").write_text("\n".join(lines))
    return directory


def read_weights(path, member=0):
    model = read_model(path)
    return safetensors.torch.load(model.files[model.manifest.members[member].weights])


def has_same_weights(first, second):
    return first.keys() == second.keys() and all(first[name].equal(second[name]) for name in first)
