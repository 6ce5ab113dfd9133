"""Compare sensord's levels with phonometry, an independent implementation of IEC 61672-1 and IEC 61260-1.

python -m benchmarks.levels CLIPS [--count N]     (needs `pip install phonometry`, and Python 3.12 or newer)
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from phonometry import filters

from benchmarks.speed_tables import print_heading, print_row
from sensord.audio.decode import Audio, decode
from sensord.audio.extended_levels import compute_extended_levels
from sensord.domain.measurement import THIRD_OCTAVE_CENTERS_HZ
from sensord.model.tagger import Tagger
from sensord.util.cpu import configure_worker_process
from sensord.util.files import find_audio_files
from tests.support.levels import PERCENTILES, find_histogram_percentiles

# The reference runs on the whole clip, as a meter runs continuously. Both measure it without these margins.
MARGIN_S = 1


def compute_band_delay_s(center_hz):
    """Return the group delay of the reference's sixth-order Butterworth filter: 0.2 s at 25 Hz."""
    return 1 / np.sin(np.pi / 12) / (np.pi * center_hz * (10**0.05 - 10**-0.05))


def measure_reference_levels(samples, rate):
    """Return levels by name, in dB relative to a full-scale sine."""
    samples, margin = samples.astype(np.float64) - samples.mean(), MARGIN_S * rate
    a_weighted, c_weighted = (filters.weighting_filter(samples, rate, curve) for curve in "AC")
    fast = np.asarray(filters.time_weighting(a_weighted, rate, "fast"))[margin:-margin]
    a_weighted, c_weighted = a_weighted[margin:-margin], c_weighted[margin:-margin]
    # LAFmax belongs to the segment in which its sound occurred, so its detector starts at rest.
    powers = {
        "LAeq": np.mean(a_weighted**2),
        "LAFmax": np.max(filters.time_weighting(a_weighted, rate, "fast")),
    }
    powers |= {f"L{percent}": np.percentile(fast, 100 - percent) for percent in PERCENTILES}
    powers |= {"LCeq": np.mean(c_weighted**2), "LCpeak": np.max(c_weighted**2)}
    bank = filters.octave_filter(samples, rate, fraction=3, limits=[25, 20_000], sigbands=True)
    for hz, band in zip(bank.frequencies, bank.bands, strict=True):
        nominal_hz = min(THIRD_OCTAVE_CENTERS_HZ, key=lambda center: abs(np.log(center / hz)))
        if abs(np.log(nominal_hz / hz)) < 0.05:
            delay = round(compute_band_delay_s(hz) * rate)
            powers[f"{nominal_hz} Hz"] = np.mean(np.asarray(band)[margin + delay : delay - margin] ** 2)
    return {name: 10 * np.log10(2 * power) for name, power in powers.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clips", type=Path, help="a directory of recordings of 4 to 120 s")
    parser.add_argument("--count", type=int, help="use only this many clips")
    options = parser.parse_args()
    configure_worker_process()
    tagger, errors_db, costs_ms = Tagger.load(device="cpu"), defaultdict(list), []
    for file in find_audio_files([options.clips])[: options.count]:
        clip = decode(file.read_bytes()).remove_dropouts()
        margin = MARGIN_S * clip.sample_rate
        audio = Audio(clip.samples[margin:-margin], clip.sample_rate)
        levels, start_s = tagger.preprocess_audio(audio).levels, time.thread_time()
        extended = compute_extended_levels(audio)
        costs_ms.append(1000 * (time.thread_time() - start_s))
        actual = {"LAeq": levels.laeq_dbfs, "LAFmax": levels.lamax_dbfs}
        percentiles = find_histogram_percentiles(levels.fast_histogram_ms)
        actual |= {f"L{percent}": level for percent, level in zip(PERCENTILES, percentiles, strict=True)}
        actual |= {"LCeq": extended.lceq_dbfs, "LCpeak": extended.lcpeak_dbfs}
        bands = zip(THIRD_OCTAVE_CENTERS_HZ, extended.third_octaves_dbfs, strict=False)
        actual |= {f"{hz} Hz": level for hz, level in bands}
        expected = measure_reference_levels(clip.samples, clip.sample_rate)
        for name, level in actual.items():
            errors_db[name].append(abs(level - expected[name]))
    print_heading("level", "mean error, dB", "maximum, dB", f"clips of {len(costs_ms)} over 0.5 dB")
    for name, errors in errors_db.items():
        print_row(name, f"{np.mean(errors):.2f}", f"{max(errors):.2f}", sum(error > 0.5 for error in errors))
    print(f"\nThe extended levels take {np.median(costs_ms):.1f} ms of CPU per clip.")


if __name__ == "__main__":
    main()
