"""Baseline services for benchmarks.speed, implemented without optimization.

python -m benchmarks.speed_peers MQTT_PORT REDIS_URL yamnet WEIGHTS
python -m benchmarks.speed_peers MQTT_PORT REDIS_URL liu [cpu|cuda]
python -m benchmarks.speed_peers MQTT_PORT REDIS_URL discard
"""

import base64
import io
import json
import socket
import sys
import threading
import time

import numpy as np
import soundfile
import soxr
from paho.mqtt.client import CallbackAPIVersion, Client
from redis import Redis

YAMNET_WINDOW = 15_600
DISCARDED_COUNT_KEY = "discarded"


def load_yamnet(weights):
    """Return a tagging function for YAMNet on LiteRT, with non-overlapping windows: its fastest setting."""
    from ai_edge_litert.interpreter import Interpreter

    model = Interpreter(weights, num_threads=1)
    model.allocate_tensors()
    input_index, scores = model.get_input_details()[0]["index"], model.get_output_details()[0]["index"]

    def tag_samples(samples, rate):
        samples = soxr.resample(samples, rate, 16_000) if rate != 16_000 else samples
        rows = []
        for start in range(0, len(samples) - YAMNET_WINDOW + 1, YAMNET_WINDOW):
            model.set_tensor(input_index, samples[start : start + YAMNET_WINDOW])
            model.invoke()
            rows.append(model.get_tensor(scores)[0])
        return np.max(rows, axis=0)[:8]

    return tag_samples


def build_librosa_front_end():
    import librosa
    import torch

    def compute_features(samples, rate):
        samples = librosa.resample(samples, orig_sr=rate, target_sr=32_000)
        power = librosa.feature.melspectrogram(
            y=samples, sr=32_000, n_fft=1024, hop_length=500, n_mels=64, fmin=50, fmax=14_000
        )
        return torch.from_numpy(librosa.power_to_db(power))

    return compute_features


def build_cuda_front_end():
    """Return a front end that runs wholly on the GPU, at 48 kHz, so that it needs no resampling."""
    import torch

    from sensord.audio.spectrum import MelConfig, build_mel_matrix

    window = torch.hann_window(1536, device="cuda")
    filters = torch.from_numpy(build_mel_matrix(MelConfig(), 1536).T).cuda()

    def compute_features(samples, _rate):
        spectra = torch.stft(torch.from_numpy(samples).cuda(), 1536, 750, window=window, return_complex=True)
        return 10 * torch.log10((filters @ spectra.abs() ** 2).clamp(min=1e-10))

    return compute_features


def build_liu_model(device="cpu"):
    """Return a tagging function for Liu's two towers on eager torch, with random weights."""
    import torch
    from torch import nn

    def build_tower(outputs):
        layers = []
        for in_channels, out_channels in (1, 64), (64, 128), (128, 256), (256, 512):
            for channels in in_channels, out_channels:
                layers += [
                    nn.Conv2d(channels, out_channels, 3, padding=1),
                    nn.BatchNorm2d(out_channels),
                    nn.ReLU(),
                ]
            layers.append(nn.AvgPool2d(2) if out_channels < 512 else nn.AdaptiveAvgPool2d(1))
        head = nn.Sequential(nn.Linear(528, 528), nn.ReLU(), nn.Linear(528, outputs), nn.Sigmoid())
        return nn.Sequential(*layers, nn.Flatten()).eval().to(device), head.to(device)

    torch.set_num_threads(1)
    towers, context = [build_tower(8), build_tower(29)], torch.zeros(1, 16, device=device)
    compute_features = build_cuda_front_end() if device == "cuda" else build_librosa_front_end()

    @torch.inference_mode()
    def tag_samples(samples, rate):
        features = compute_features(samples, rate).T[None, None, :640]
        outputs = [head(torch.cat([body(features), context], 1)) for body, head in towers]
        return torch.cat(outputs, 1)[0].cpu().numpy()

    return tag_samples


def build_tagging_handler(redis, tag_samples):
    def handle_message(message):
        payload = message.payload
        if payload.startswith(b"{"):
            payload = base64.b64decode(json.loads(payload)["audio"])
        scores = tag_samples(*decode_payload(payload))
        sensor = message.topic.split("/")[1]
        redis.xadd(f"sensord:{{{sensor}}}:tags", {index: f"{p:.3f}" for index, p in enumerate(scores)})

    return handle_message


def decode_payload(payload):
    if payload[4:8] != b"ftyp":
        return soundfile.read(io.BytesIO(payload), dtype="float32")
    import av

    with av.open(io.BytesIO(payload)) as container:
        frames = [frame.to_ndarray()[0] for frame in container.decode(audio=0)]
        return np.concatenate(frames), container.streams.audio[0].rate


def build_discarding_handler(redis):
    """Return a handler that only counts. Another thread reports the count, so that Redis delays nothing."""
    count = 0

    def report_count():
        while True:
            redis.set(DISCARDED_COUNT_KEY, count)
            time.sleep(0.01)

    def handle_message(_message):
        nonlocal count
        count += 1

    threading.Thread(target=report_count, daemon=True).start()
    return handle_message


def run_service(mqtt_port, handle_message):
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_message = lambda _client, _userdata, message: handle_message(message)
    client.on_subscribe = lambda *_: print("subscribed", flush=True)
    client.connect("127.0.0.1", mqtt_port)
    client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.subscribe("sensors/+/audio", qos=1)
    client.loop_forever()


if __name__ == "__main__":
    port, url, name, *arguments = sys.argv[1:]
    redis = Redis.from_url(url)
    if name == "discard":
        run_service(int(port), build_discarding_handler(redis))
    else:
        tag_samples = {"yamnet": load_yamnet, "liu": build_liu_model}[name](*arguments)
        run_service(int(port), build_tagging_handler(redis, tag_samples))
