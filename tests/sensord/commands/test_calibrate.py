import tomllib

import numpy as np
import pytest
from typer.testing import CliRunner

from sensord.cli import app
from tests.support.sounds import encode_audio, make_noise, make_tone


def invoke_calibrate(tmp_path, samples, *options):
    (tmp_path / "tone.wav").write_bytes(encode_audio(samples))
    return CliRunner().invoke(app, ["calibrate", str(tmp_path / "tone.wav"), *options])


@pytest.mark.parametrize(
    ("hz", "options", "expected"), [(1000, [], 120), (251.2, ["--level-db", "114"], 140)]
)
def test_calibrate_ignores_handling_noise_and_dc_offset(tmp_path, hz, options, expected):
    steady = make_tone(hz, 3.1, amplitude=10 ** (-26 / 20))
    samples = (
        np.r_[
            make_noise(1.1, rms=0.4), steady + make_noise(3.1, rms=1e-3), steady / 3, make_noise(1, rms=0.4)
        ]
        + 0.05
    )
    result = invoke_calibrate(tmp_path, samples, *options)
    assert tomllib.loads(result.stdout) == {"calibration_db": pytest.approx(expected, abs=0.02)}


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (make_noise(4), "no pure tone"),
        (np.zeros(4 * 48_000), "no pure tone"),
        (make_tone(1000, 4) * np.linspace(0.2, 1, 4 * 48_000), "no pure tone"),
        (make_tone(1000, 1), "3 s or more"),
        (np.clip(make_tone(1000, 4, amplitude=1.2), -1, 1), "clipped"),
        (np.clip(make_tone(1000, 4, amplitude=9), -1, 1), "clipped"),
    ],
)
def test_calibrate_rejects_unusable_recording(tmp_path, samples, message):
    result = invoke_calibrate(tmp_path, samples)
    assert result.exit_code == 1
    assert message in result.stderr
