"""The sample formats of headerless PCM, under ffmpeg's and ALSA's names."""

from dataclasses import dataclass
from typing import Literal

# An `encoding` may also name a format that has a header. The header then describes the audio.
CONTAINER_ENCODINGS = frozenset({
    "wav", "wave", "flac", "ogg", "vorbis", "opus", "mp3", "aac", "m4a", "mp4", "webm", "aiff",
})  # fmt: skip
HEADER_SIGNATURES = (b"RIFF", b"RF64", b"fLaC", b"OggS")  # Long enough not to occur in PCM by chance.

SampleKind = Literal["signed", "unsigned", "float", "alaw", "mulaw"]


@dataclass(frozen=True, slots=True)
class SampleFormat:
    kind: SampleKind
    size_bytes: int
    byte_order: Literal["<", ">", "="] = "<"
    padding_bits: int = 0  # Unused high bits, as in ALSA's S24_LE.


def _build_sample_formats() -> dict[str, SampleFormat]:
    formats = {"s8": SampleFormat("signed", 1), "u8": SampleFormat("unsigned", 1)}
    formats |= dict.fromkeys(("alaw", "a_law"), SampleFormat("alaw", 1))
    formats |= dict.fromkeys(("mulaw", "mu_law", "ulaw"), SampleFormat("mulaw", 1))
    byte_orders: dict[str, Literal["<", ">"]] = {"le": "<", "be": ">"}
    for suffix, order in byte_orders.items():
        for kind in ("signed", "unsigned"):
            for size, alsa_name in ((2, "16_"), (3, "24_3"), (4, "32_")):
                names = f"{kind[0]}{8 * size}{suffix}", f"{kind[0]}{alsa_name}{suffix}"
                formats |= dict.fromkeys(names, SampleFormat(kind, size, order))
            formats[f"{kind[0]}24_{suffix}"] = SampleFormat(kind, 4, order, padding_bits=8)
        for size, alsa_name in ((4, "float"), (8, "float64")):
            names = f"f{8 * size}{suffix}", f"{alsa_name}_{suffix}"
            formats |= dict.fromkeys(names, SampleFormat("float", size, order))
    return formats


SAMPLE_FORMATS = _build_sample_formats()
ENCODING_EXAMPLES = "pcm_s16le, pcm_s24be, pcm_u8, pcm_f32le, pcm_alaw, S32_LE or MU_LAW"


def find_sample_format(encoding: str) -> SampleFormat | None:
    """Return the format for a name such as "pcm_s16le", "s16le" or "S16_LE", or None if it is not PCM."""
    return SAMPLE_FORMATS.get(encoding.strip().lower().removeprefix("pcm_"))


@dataclass(frozen=True, slots=True)
class PcmFormat:
    """The layout of headerless audio. Raises ValueError if `encoding` is not a PCM format."""

    encoding: str
    sample_rate: int | None
    channels: int = 1

    def __post_init__(self) -> None:
        _ = self.sample_format

    @property
    def sample_format(self) -> SampleFormat:
        if not (sample_format := find_sample_format(self.encoding)):
            raise ValueError(
                f"unknown encoding {self.encoding!r}; expected a name such as {ENCODING_EXAMPLES}"
            )
        return sample_format

    @property
    def frame_bytes(self) -> int:
        """The size of one sample of every channel."""
        return self.sample_format.size_bytes * self.channels
