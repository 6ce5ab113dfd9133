"""Encoding samples as FLAC, or as Opus for metered links."""

import io
from dataclasses import replace
from typing import Literal

import numpy as np
import soundfile
import soxr

from sensord.audio.damage import is_clipped, is_silent
from sensord.audio.decode import Audio
from sensord.audio.reader import DROPOUTS_TAG

Codec = Literal["flac", "opus"]

OPUS_BITS_PER_S = 24_000
OPUS_RATES_HZ = (8_000, 12_000, 16_000, 24_000, 48_000)


def encode_audio(audio: Audio, codec: Codec = "flac") -> bytes:
    """Encode one segment. FLAC is lossless for 16- and 24-bit samples."""
    audio = _preserve_damage(audio)
    if codec == "opus" and "silent" not in audio.flags:  # Opus would turn a dead microphone into noise.
        return _encode_opus(audio)
    file, samples, rate = io.BytesIO(), audio.samples, audio.sample_rate
    if np.abs(samples).max() > 1:  # FLAC stores integers, and would clip these samples.
        soundfile.write(file, samples, rate, "FLOAT", format="WAV")
    else:
        # 16-bit audio is no larger in this form: FLAC omits low bits that are always 0.
        pcm = np.minimum(np.rint(samples * 2**23), 2**23 - 1).astype(np.int32) << 8
        soundfile.write(file, pcm, rate, "PCM_24", format="FLAC")
    return file.getvalue()


def _preserve_damage(audio: Audio) -> Audio:
    """Return audio in which the daemon finds the same damage, without the source's codec and channels."""
    samples = audio.samples
    if "silent" in audio.flags and not is_silent(samples, float(np.ptp(samples))):
        samples = np.zeros_like(samples)
    if "clipped" in audio.flags and not is_clipped(samples, float(np.abs(samples).max()), has_headroom=True):
        samples = np.clip(samples, -1, 1)  # A lossy codec overshoots full scale.
    if audio.dropouts:
        samples = samples.copy()
        for start, end in audio.dropouts:  # From a lossy codec, they include its fades.
            samples[start:end] = samples[(start + end) // 2]
    return replace(audio, samples=samples)


def _encode_opus(audio: Audio) -> bytes:
    # In automatic mode, which libsndfile uses, Opus classifies street noise as speech and loses 1.5 dB.
    # The low-delay profile has no speech mode, and preserves the energy of every band.
    import av

    rate = next(
        (supported for supported in OPUS_RATES_HZ if supported >= audio.sample_rate), OPUS_RATES_HZ[-1]
    )
    samples = soxr.resample(audio.samples, audio.sample_rate, rate)
    frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
    frame.sample_rate, frame.pts, file = rate, 0, io.BytesIO()
    # Without `bitexact` the Ogg serial number is random, which would defeat deduplication.
    with av.open(file, "w", "ogg", container_options={"fflags": "+bitexact"}) as container:
        options = {"application": "lowdelay", "b": str(OPUS_BITS_PER_S), "vbr": "constrained"}
        stream = container.add_stream("libopus", rate, options, layout="mono", format="flt")
        if audio.dropouts:  # Opus fills a dropout with decaying noise, in which the daemon cannot find it.
            pairs = (f"{start_s * 1000:.0f}-{end_s * 1000:.0f}" for start_s, end_s in audio.dropouts_s)
            stream.metadata[DROPOUTS_TAG] = ",".join(pairs)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
