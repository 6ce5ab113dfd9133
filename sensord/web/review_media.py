"""The audio and the spectrogram that the Review page shows for a stored FLAC file."""

import io
from pathlib import Path

import numpy as np
import soundfile

from sensord.audio.decode import Audio, decode
from sensord.audio.frontend import FrontEnd, compute_mel_power, convert_power_to_db
from sensord.audio.spectrum import compute_band_edges_hz
from sensord.util.errors import DatasetError, SegmentRejectedError

SPECTROGRAM_FRONT_END = FrontEnd(bands=96, scale="relative")
SPECTROGRAM_RANGE_DB = 70
MAX_SPECTROGRAM_FRAMES = 1280
PLAYBACK_PEAK = 0.7


def encode_playback_wav(path: Path) -> bytes:
    """Return the audio as WAV, peak-normalized so that it is audible at any microphone gain."""
    audio, buffer = _load_audio(path), io.BytesIO()
    samples = audio.samples - audio.samples.mean()
    samples *= PLAYBACK_PEAK / max(float(np.abs(samples).max()), 1e-9)
    soundfile.write(buffer, samples, audio.sample_rate, "PCM_16", format="WAV")
    return buffer.getvalue()


def build_spectrogram(path: Path) -> dict[str, object]:
    """Return the center frequency of each mel band, and (bands, frames) levels scaled from 0 to 255."""
    power = compute_mel_power(_load_audio(path), SPECTROGRAM_FRONT_END)
    pool_starts = np.arange(0, len(power), -(-len(power) // MAX_SPECTROGRAM_FRAMES))
    levels_db = convert_power_to_db(np.maximum.reduceat(power, pool_starts), SPECTROGRAM_FRONT_END)
    floor_db = max(np.percentile(levels_db, 5), levels_db.max() - SPECTROGRAM_RANGE_DB)
    shades = np.interp(levels_db.T, (floor_db, levels_db.max() + 1), (0, 255)).astype(np.uint8)
    centers_hz = compute_band_edges_hz(SPECTROGRAM_FRONT_END.mel_config)[1:-1]
    return {"bands_hz": centers_hz.round().tolist(), "shades": shades.tolist()}


def _load_audio(path: Path) -> Audio:
    try:
        return decode(path.read_bytes())
    except FileNotFoundError as error:
        raise DatasetError(f"The audio file {path.name} is missing.") from error
    except SegmentRejectedError as error:
        raise DatasetError(f"The audio file {path.name} is corrupt: {error}") from error
