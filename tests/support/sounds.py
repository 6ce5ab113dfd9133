"""Generation and encoding of test audio."""

import io

import numpy as np
import soundfile

from sensord.audio.decode import Audio


def make_tone(hz, seconds=1.0, rate=48_000, amplitude=0.5):
    return (amplitude * np.sin(2 * np.pi * hz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def make_noise(seconds=1.0, rate=48_000, rms=0.05, seed=0):
    return np.random.default_rng(seed).normal(0, rms, round(seconds * rate)).astype(np.float32)


def make_audio(samples, rate=48_000):
    return Audio(np.asarray(samples, np.float32), rate)


def encode_audio(samples, rate=48_000, container="WAV", subtype=None, **options):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=container, **options)
    return file.getvalue()


def encode_with_ffmpeg(samples, container, codec, rate=48_000, layout="mono", dropped_packets=(), **options):
    """Return a file of interleaved float samples, without the packets at the given indices."""
    import av

    file, frame = io.BytesIO(), av.AudioFrame.from_ndarray(samples.reshape(1, -1), "flt", layout)
    frame.sample_rate, frame.pts = rate, 0
    with av.open(file, "w", container, container_options={"fflags": "+bitexact"}) as output:
        stream = output.add_stream(codec, rate, options, layout=layout)
        if codec == "wavpack":  # Its default is 8 bits.
            stream.format = "s16p"
        packets = [*stream.encode(frame), *stream.encode(None)]
        output.mux([packet for index, packet in enumerate(packets) if index not in dropped_packets])
    return file.getvalue()


def strip_flac_length(flac):
    """Return `flac` with a zero sample count in its header, as an encoder writes it to a pipe."""
    return flac[:21] + bytes([flac[21] & 0xF0, 0, 0, 0, 0]) + flac[26:]
