from dataclasses import replace

import numpy as np
import pytest

from sensord.demo.simulation import SENSORS, Schedule, synthesize_street_scene
from sensord.model.tagger import Tagger

SCENE_COUNT = 6


@pytest.fixture(scope="module")
def starter():
    return Tagger.load(device="cpu")


@pytest.mark.parametrize(
    ("sensor", "source"),
    [
        pytest.param(sensor, schedule.source, id=f"{sensor.id}-{schedule.source.name}")
        for sensor in SENSORS
        for schedule in sensor.schedules
    ],
)
def test_starter_ranks_each_demo_source_first(starter, sensor, source):
    single_source_sensor, rng = replace(sensor, schedules=(Schedule(source, 1),)), np.random.default_rng(0)
    results = [starter.tag(synthesize_street_scene(single_source_sensor, rng)[1]) for _ in range(SCENE_COUNT)]
    coarse = [key for key in starter.manifest.tags if key.startswith("coarse.")]
    assert max(coarse, key=lambda key: sum(result[key] for result in results)) == source.tags[0]
