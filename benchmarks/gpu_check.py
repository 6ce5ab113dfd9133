"""Check that training and inference work on this machine's NVIDIA GPU, and measure their speed.

make gpu-check [ARGS="--clips DIR --quick"]

Prints a table for a bug report. The exit status is 1 if there is no usable GPU, or if any check fails.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import soxr

import sensord
from benchmarks.speed_services import Service, compare_throughput, run_service
from benchmarks.speed_tables import print_heading, print_row
from sensord.audio.decode import Audio
from sensord.model.archive import STARTER_MODEL_PATH, read_model
from sensord.model.cuda import load_cuda
from sensord.model.device_selection import measure_throughput
from sensord.model.runtime import CudaUnavailableError, onnxruntime
from sensord.model.tagger import Tagger
from sensord.util.cpu import configure_worker_process, count_usable_cores
from sensord.util.files import find_audio_files
from tests.support.models import compile_graph
from tests.support.sounds import encode_audio, make_noise, make_tone
from tests.support.training import TINY_OVERRIDES, to_set_options, write_sonyc_dataset

RATE_HZ, CLIP_COUNT, ENSEMBLE_SIZE = 48_000, 48, 11
# liu-1 keeps its full size, because the benchmarks serve it. The others are small.
FAMILY_OVERRIDES = {
    "liu-1": ["epochs=1", "batch_size=8"],
    "edge": TINY_OVERRIDES,
    **{f"iqbal-{family}-a": [*TINY_OVERRIDES, "folds=2"] for family in ("vgg13", "crnn", "gcnn", "gcrnn")},
}
MAX_MEAN_DIFFERENCE, MAX_DIFFERENCE = 0.01, 0.2  # Of probabilities: int8 on the CPU against float16.
MAX_LEVEL_DIFFERENCE_DB = 0.02
MIN_TORCH_RATIO, MIN_DISCARD_RATIO = 3, 0.8
PROCESS_TIMEOUT_S = 150


@dataclass(frozen=True)
class Result:
    status: str  # "pass", "FAIL", or "below target" for a speed, which depends on the hardware.
    detail: str


def run_python(*arguments):
    """Return the standard output, or raise an error with the end of both outputs."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, timeout=PROCESS_TIMEOUT_S, check=False)
    if process.returncode:
        output = f"{process.stdout[-4000:]}\n{process.stderr[-2000:]}"
        raise RuntimeError(f"exit status {process.returncode} from {' '.join(command[1:5])}\n{output}")
    return process.stdout


def query_nvidia_smi(field):
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[0]
    except (OSError, subprocess.CalledProcessError):
        return "nan"


def load_clips(directory):
    """Return mono 10 s clips at RATE_HZ: recordings from `directory`, or else tones in noise."""
    if not directory:
        signals = (
            make_noise(10, seed=seed) + make_tone(100 * (seed + 1), 10) / 4 for seed in range(CLIP_COUNT)
        )
    else:
        recordings = map(sensord.load_audio, find_audio_files([directory])[:CLIP_COUNT])
        signals = (soxr.resample(samples, rate, RATE_HZ) for samples, rate in recordings)
    return [Audio(np.resize(signal, 10 * RATE_HZ).astype(np.float32), RATE_HZ) for signal in signals]


def measure_clips(tagger, clips):
    return tagger.measure_batch([tagger.preprocess_audio(clip) for clip in clips])


def check_tests():
    output = run_python(
        "-m", "pytest", "-q", "--tb=short", "-k", "not CPUExec", "tests/sensord/model/test_cuda.py"
    )
    assert "needs an NVIDIA GPU" not in output, output
    return Result("pass", output.splitlines()[-1])


def train_family(name, directory):
    options = [
        "--data",
        directory / "data",
        "--out",
        directory / name,
        *to_set_options(FAMILY_OVERRIDES[name]),
    ]
    start_s = time.perf_counter()
    run_python("-m", "trainer", "train", name, *options)
    return directory / name / "model.zip", time.perf_counter() - start_s


def check_training(training, clips):
    import torch

    assert torch.cuda.is_available(), f"torch {torch.__version__} cannot use the GPU"
    path, duration_s = training.result()
    # The int8 graph is calibrated on the training tones, so the reference is the GPU's graph on the CPU.
    model = read_model(path, include_weights=False)
    members = [member.model_copy(update={"cpu_graph": member.gpu_graph}) for member in model.manifest.members]
    result = compare_devices(
        replace(model, manifest=model.manifest.model_copy(update={"members": members})), clips[:3]
    )
    return replace(result, detail=f"trained in {duration_s:.0f} s; {result.detail}")


def compare_devices(model, clips):
    """Compare whole clips, and the same clips cut to lengths from 0.5 s up."""
    cpu, gpu = Tagger(model, "cpu"), Tagger(model, "cuda")
    cuts = [
        Audio(clip.samples[: (index % 19 + 1) * RATE_HZ // 2], RATE_HZ) for index, clip in enumerate(clips)
    ]
    probabilities, levels = [], []
    for tagger in cpu, gpu:
        measurements = measure_clips(tagger, clips + cuts)
        probabilities.append([list(each.tags.values()) for each in measurements])
        levels.append([(each.levels.laeq_dbfs, each.levels.lamax_dbfs) for each in measurements])
    assert gpu.device == "cuda", gpu.device_reason
    differences, level_db = np.abs(np.subtract(*probabilities)), np.abs(np.subtract(*levels)).max()
    is_close = differences.mean() <= MAX_MEAN_DIFFERENCE and differences.max() <= MAX_DIFFERENCE
    return Result(
        "pass" if is_close and level_db <= MAX_LEVEL_DIFFERENCE_DB else "FAIL",
        f"{len(differences)} segments differ from the CPU's by {differences.mean():.4f} on average, "
        f"{differences.max():.3f} at most; levels by {level_db:.2f} dB",
    )


def check_short_segments(clips):
    tagger = Tagger.load(device="cuda")

    def measure_median_ms(lengths):
        segments = [tagger.preprocess_audio(Audio(clips[0].samples[:length], RATE_HZ)) for length in lengths]
        times_s = [time.perf_counter()]
        for segment in segments:
            tagger.measure_batch([segment])
            times_s.append(time.perf_counter())
        return 1000 * np.median(np.diff(times_s))

    varying_ms = measure_median_ms([steps * RATE_HZ // 2 for steps in range(1, 20)])
    fixed_ms = measure_median_ms([5 * RATE_HZ] * 19)
    detail = f"{varying_ms:.1f} ms each for 19 new lengths; {fixed_ms:.1f} ms for one repeated length"
    return Result("pass" if varying_ms < 2 * fixed_ms else "below target", detail)


def check_auto_device(path, clips):
    tagger, core_count = Tagger.load(path, "auto"), count_usable_cores()
    rates = {}
    for device in "cpu", "cuda":
        each = Tagger.load(path, device)
        measure = partial(lambda tagger, count: measure_clips(tagger, clips[:count]), each)
        rates[device] = measure_throughput(measure, each.batch_size, core_count)
    detail = f"chose {tagger.device}; segments/s: CPU {rates['cpu']:.0f}, CUDA {rates['cuda']:.0f}"
    return Result("pass" if rates[tagger.device] >= 0.8 * max(rates.values()) else "below target", detail)


def check_ensemble(path, clips):
    """Load eleven copies of liu-1, which is the size of liu-submission-1."""
    model = read_model(path, include_weights=False)
    key_count = len(model.manifest.taxonomy.keys)
    head = compile_graph(f"""g (float[N, M, {key_count}] members) => (float[N, {key_count}] probabilities) {{
        probabilities = ReduceMean<axes = [1], keepdims = 0>(members) }}""")
    manifest = model.manifest.model_copy(
        update={"members": model.manifest.members * ENSEMBLE_SIZE, "head": "head"}
    )
    before_mib, start_s = float(query_nvidia_smi("memory.used")), time.perf_counter()
    tagger = Tagger(replace(model, manifest=manifest, files={**model.files, "head": head}), "cuda")
    loaded_s = time.perf_counter()
    measure_clips(tagger, clips)
    rate, gpu_mib = (
        len(clips) / (time.perf_counter() - loaded_s),
        float(query_nvidia_smi("memory.used")) - before_mib,
    )
    assert tagger.device == "cuda", tagger.device_reason
    return Result(
        "pass", f"loads in {loaded_s - start_s:.1f} s, {gpu_mib:.0f} MiB of GPU memory, {rate:.0f} segments/s"
    )


def compare_services(settings, peer, min_ratio, payloads, count, round_count):
    with run_service("sensord", **settings) as service, run_service("peer", peer=peer) as peer_service:
        results = compare_throughput(
            [service, peer_service], payloads, count, Service.measure_drain_rate, round_count
        )
        assert "CUDA failed" not in service.read_log(), service.read_log()
    (cpu_ms, rate), (peer_cpu_ms, peer_rate) = results["sensord"], results["peer"]
    return Result(
        "pass" if rate >= min_ratio * peer_rate else "below target",
        f"{rate:.0f} against {peer_rate:.0f} segments/s: {rate / peer_rate:.2f} times (target {min_ratio}); "
        f"{cpu_ms:.1f} against {peer_cpu_ms:.1f} ms of CPU",
    )


def run_check(name, function, *arguments):
    """Return the table row. A failure prints its traceback, and the other checks still run."""
    start_s = time.perf_counter()
    try:
        result = function(*arguments)
    except Exception as error:
        traceback.print_exc()
        result = Result(
            "FAIL", f"{type(error).__name__}: {str(error).strip().partition(os.linesep)[0][:150]}"
        )
    print(
        f"{name}: {result.status} after {time.perf_counter() - start_s:.0f} s: {result.detail}",
        file=sys.stderr,
    )
    return name, result.status, result.detail


def run_checks(directory, clips, source, is_quick):
    """Yield the table's rows. The timed checks run after the parallel ones have ended."""
    write_sonyc_dataset(directory / "data")
    families = ["liu-1"] if is_quick else FAMILY_OVERRIDES
    with ThreadPoolExecutor(max(count_usable_cores() // 2, 1)) as executor:
        trainings = {name: executor.submit(train_family, name, directory) for name in families}
        tests = executor.submit(check_tests)
        yield run_check(f"starter on {source}", compare_devices, read_model(STARTER_MODEL_PATH), clips)
        yield run_check("CUDA tests", tests.result)
        for name, training in trainings.items():
            yield run_check(f"train and serve {name}", check_training, training, clips)
    liu_path = directory / "liu-1/model.zip"
    yield run_check("starter, short segments", check_short_segments, clips)
    yield run_check("starter, device = auto", check_auto_device, None, clips)
    payloads = [encode_audio(clip.samples, subtype="PCM_16") for clip in clips]
    # The backlog is in the broker's memory.
    count = min(600 if is_quick else 1500, psutil.virtual_memory().available // len(payloads[0]) // 6)
    load = payloads, count, 1 if is_quick else 3
    liu_settings = {"model": liu_path, "device": "cuda"}
    name = "liu-1 from MQTT to Redis, against torch on this GPU"
    yield run_check(
        name, compare_services, liu_settings, ["liu", "cuda"], MIN_TORCH_RATIO, payloads, count // 2, load[2]
    )
    for device in ("cuda",) if is_quick else ("cuda", "cpu"):
        name = f"starter on {device} from MQTT to Redis, against a subscriber that discards"
        yield run_check(name, compare_services, {"device": device}, ["discard"], MIN_DISCARD_RATIO, *load)
    if not is_quick:
        yield run_check("liu-1, device = auto", check_auto_device, liu_path, clips)
        yield run_check(f"ensemble of {ENSEMBLE_SIZE} liu-1", check_ensemble, liu_path, clips)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clips", type=Path, help="a directory of recordings; default: synthetic clips")
    parser.add_argument("--quick", action="store_true", help="train only liu-1, and run shorter benchmarks")
    options = parser.parse_args()
    try:
        device = load_cuda()
    except CudaUnavailableError as error:
        sys.exit(f"No usable GPU: {error}")
    configure_worker_process()
    source = "real clips" if options.clips else "synthetic clips"
    with tempfile.TemporaryDirectory() as directory:
        rows = list(run_checks(Path(directory), load_clips(options.clips), source, options.quick))
    print_heading("check", "status", "result")
    print_row("GPU", "", f"{device}, driver {query_nvidia_smi('driver_version')}")
    software = f"Python {platform.python_version()}, ONNX Runtime {onnxruntime.__version__}"
    print_row("host", "", f"{platform.machine()}, {count_usable_cores()} cores, {software}")
    for row in rows:
        print_row(*row)
    sys.exit(any(status == "FAIL" for _, status, _ in rows))


if __name__ == "__main__":
    main()
