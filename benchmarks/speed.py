"""Compare sensord with YAMNet and the paper's towers, from MQTT to Redis, on real servers and clips.

make benchmark ARGS="--clips DIR --yamnet yamnet.tflite [--liu model.zip] [--baseline SENSORD]"
"""

import argparse
import base64
import io
import itertools
import json
import os
import shutil
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import av
import numpy as np
import soundfile
import soxr

from benchmarks.speed_services import compare_throughput, run_service
from benchmarks.speed_tables import print_heading, print_row
from sensord.util.files import find_audio_files
from tests.support.daemon import SENSORD_COMMAND
from tests.support.sounds import encode_audio

DEFAULT_FORMAT = "10 s, 48 kHz WAV"
PAYLOAD_FORMATS = {
    DEFAULT_FORMAT: lambda clip: encode_audio(clip),
    "FLAC": lambda clip: encode_audio(clip, container="FLAC"),
    "M4A": lambda clip: encode_m4a(clip),
    "16 kHz": lambda clip: encode_audio(soxr.resample(clip, 48_000, 16_000), 16_000),
    "44.1 kHz": lambda clip: encode_audio(soxr.resample(clip, 48_000, 44_100), 44_100),
    "JSON": lambda clip: json.dumps({"audio": base64.b64encode(encode_audio(clip)).decode()}).encode(),
    "1 s": lambda clip: encode_audio(clip[:48_000]),
    "60 s": lambda clip: encode_audio(np.tile(clip, 6)),
}
RULES = [
    {"name": "Voices", "tag": "human-voice", "count": 3, "of": 6},
    {"name": "Jackhammer", "tag": "jackhammer", "count": 3, "of": 6, "above_db": 70},
]
ALERT_SETTINGS = {"sensors": {"bench": {"calibration_db": 120}}, "alerts": {"rules": RULES}}


def encode_m4a(clip):
    frame = av.AudioFrame.from_ndarray(clip[None], "fltp", "mono")
    frame.sample_rate, frame.pts, file = 48_000, 0, io.BytesIO()
    with av.open(file, "w", "mp4") as container:
        stream = container.add_stream("aac", 48_000, layout="mono", bit_rate=96_000)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def measure_light_load(service, payloads, rate, count):
    """Return CPU ms per segment and the latencies, at a tenth of `rate`."""
    before_s = service.get_cpu_s()
    latencies_ms = service.measure_latencies_ms(payloads, rate / 10, count)
    return 1000 * (service.get_cpu_s() - before_s) / count, latencies_ms


def report_formats(services, clips, count, names):
    """`services` is sensord, then YAMNet."""
    print_heading(
        "input", "sensord, ms of CPU", "YAMNet", "ratio", "at light load: sensord", "YAMNet", "ratio"
    )
    for name in names:
        segment_count = round(count * {"1 s": 4, "60 s": 0.15}.get(name, 0.75))
        payloads = [PAYLOAD_FORMATS[name](clip) for clip in clips[: min(segment_count, 16)]]
        full_ms, rates = zip(*compare_throughput(services, payloads, segment_count).values(), strict=True)
        light_ms = [
            measure_light_load(service, payloads, rate, max(segment_count // 3, 2))[0]
            for service, rate in zip(services, rates, strict=True)
        ]
        print_row(name, *(cell for ms in (full_ms, light_ms) for cell in (*ms, f"{ms[1] / ms[0]:.2f}")))


def report_services(services, payloads, count, latency_count):
    results = compare_throughput(services, payloads, count)
    for service in services:
        cpu_ms, rate = results[service.name]
        light_load_cpu_ms, latencies_ms = measure_light_load(service, payloads, rate, latency_count)
        p50_ms, p99_ms = np.percentile(latencies_ms, [50, 99])
        print_row(
            service.name,
            cpu_ms,
            rate,
            light_load_cpu_ms,
            p50_ms,
            p99_ms,
            round(service.read_memory_mb("VmHWM")),
        )


def report_idle(device):
    with run_service("sensord", device=device) as service:
        service.measure_throughput(
            [PAYLOAD_FORMATS[DEFAULT_FORMAT](np.random.default_rng(0).normal(0, 0.1, 480_000))], 4
        )
        before = service.get_cpu_s()
        time.sleep(20)
        print_row("idle daemon, % of a core", f"{100 * (service.get_cpu_s() - before) / 20:.2f}")
        print_row("idle daemon, MB", round(service.read_memory_mb("VmRSS")))


def report_commands(files):
    def measure_command(*arguments, cores=2, runs=5):
        taskset_command = ["taskset", "-c", ",".join(map(str, sorted(os.sched_getaffinity(0))[:cores]))]
        times = []
        for _ in range(runs):
            start_s = time.perf_counter()
            subprocess.run(
                [*taskset_command, *SENSORD_COMMAND, *arguments], check=True, stdout=subprocess.DEVNULL
            )
            times.append(time.perf_counter() - start_s)
        return median(times)

    print_row("`sensord --help`, s", f"{measure_command('--help'):.2f}")
    print_row("`sensord tag` on one clip, s", f"{measure_command('tag', files[0]):.2f}")
    with tempfile.TemporaryDirectory() as directory:
        for index, file in zip(range(1500), itertools.cycle(files)):
            shutil.copy(file, Path(directory, f"{index}{file.suffix}"))
        one_core_s, two_cores_s = (
            measure_command("tag", directory, "--json", cores=cores, runs=3) for cores in (1, 2)
        )
    print_row(
        "`sensord tag` on 1,500 clips, s on one core; on two",
        f"{one_core_s:.1f}; {two_cores_s:.1f} ({one_core_s / two_cores_s:.2f} times)",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--clips", type=Path, required=True, help="a directory of mono 10 s, 48 kHz clips")
    parser.add_argument("--yamnet", required=True, help="YAMNet's .tflite file")
    parser.add_argument("--liu", help="a full-width liu-1 model.zip")
    parser.add_argument("--baseline", help="another installation's sensord executable, to compare with")
    parser.add_argument("--model", help="a model.zip; default: the starter")
    parser.add_argument("--formats", nargs="+", choices=PAYLOAD_FORMATS, default=PAYLOAD_FORMATS)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--segments", type=int, default=200, help="segments per round")
    parts = ["services", "forms", "liu", "rest"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    files, count = find_audio_files([options.clips]), options.segments
    clips = [soundfile.read(file, dtype="float32")[0] for file in files[:48]]
    payloads = [PAYLOAD_FORMATS[DEFAULT_FORMAT](clip) for clip in clips]
    columns = "service", "CPU, ms", "segments/s"
    columns += "at a tenth of that: CPU, ms", "median latency, ms", "99%, ms", "peak memory, MB"

    with (
        run_service("sensord", device=options.device, model=options.model) as sensord_service,
        run_service("YAMNet", peer=["yamnet", options.yamnet]) as peer,
    ):
        if "services" in options.only:
            print_heading(*columns)
            variants = {"sensord with alert rules": ALERT_SETTINGS | {"model": options.model}}
            if options.baseline:
                variants["baseline sensord"] = {"program": [options.baseline]}
            with ExitStack() as stack:
                others = [
                    stack.enter_context(run_service(name, device=options.device, **settings))
                    for name, settings in variants.items()
                ]
                report_services([sensord_service, *others, peer], payloads, 2 * count, count)
        if "forms" in options.only:
            report_formats([sensord_service, peer], clips, count, options.formats)
    if options.liu and "liu" in options.only:
        with (
            run_service("sensord, liu-1", model=options.liu, device=options.device) as sensord_service,
            run_service("librosa and torch", peer=["liu", options.device]) as peer,
        ):
            print_heading(*columns[:3], columns[-1])
            results = compare_throughput([sensord_service, peer], payloads, max(count // 20, 2))
            for service in sensord_service, peer:
                print_row(service.name, *results[service.name], round(service.read_memory_mb("VmHWM")))
    if "rest" in options.only:
        print_heading("measurement", "value")
        report_idle(options.device)
        report_commands(files)


if __name__ == "__main__":
    main()
