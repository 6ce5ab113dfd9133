"""Decoding audio to mono samples, within limits on size and duration."""

import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from sensord.audio.container import open_audio
from sensord.audio.damage import (
    MAX_LOSSY_DEAD_PEAK_TO_PEAK,
    Samples,
    Span,
    check_spikes,
    count_fade_samples,
    find_dropouts,
    is_clipped,
    is_silent,
    splice_spans,
    widen_dropouts,
)
from sensord.audio.reader import UNDECODABLE_MESSAGE, AudioReader
from sensord.domain.pcm import PcmFormat
from sensord.util.errors import SegmentRejectedError

__all__ = ["MAX_BYTES", "MAX_SECONDS", "Audio", "PcmFormat", "Samples", "decode", "read_segments"]

MAX_BYTES = 64 * 2**20
MIN_SECONDS, MAX_SECONDS = 0.032, 120
SEGMENT_S, MIN_REMAINDER_S = 10, 0.5
ENCODER_PADDING_S = 0.2  # MP3 and Opus round the duration up to whole frames.
BLOCK_SAMPLES = 2**20
MAX_BUFFERED_SAMPLES = 2**23  # Over all channels. Larger audio is decoded twice instead of buffered.
WIDEBAND_RATE_HZ = 28_000
DEAD_CHANNEL_POWER_RATIO = 0.01  # Relative to the strongest channel.
MAX_SAMPLE = 2.0**31

ReaderFactory = Callable[[], AudioReader]
RejectionCallback = Callable[[float, SegmentRejectedError], None]


@dataclass(frozen=True, slots=True)
class Audio:
    """Mono samples with full scale at 1. The flags are silent, clipped, narrowband, truncated and dropout.

    `samples` includes the `dropouts`, which are sorted, disjoint, and empty if the audio is silent.
    """

    samples: Samples
    sample_rate: int
    flags: tuple[str, ...] = ()
    dropouts: tuple[Span, ...] = ()

    @property
    def duration_s(self) -> float:
        return len(self.samples) / self.sample_rate

    @property
    def dropouts_s(self) -> tuple[tuple[float, float], ...]:
        """The start and end of each dropout, in seconds from the first sample."""
        return tuple((start / self.sample_rate, end / self.sample_rate) for start, end in self.dropouts)

    def remove_dropouts(self) -> "Audio":
        """Return the rest of the audio, spliced: at least `MIN_SECONDS`. Without dropouts, `self`."""
        if not self.dropouts:
            return self
        edges = [0, *(edge for dropout in self.dropouts for edge in dropout), len(self.samples)]
        spans = [(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if end > start]
        return Audio(splice_spans(self.samples, spans, self.sample_rate), self.sample_rate, self.flags)


def decode(data: bytes | bytearray | memoryview, pcm: PcmFormat | None = None) -> Audio:
    """Decode one segment, or raise `SegmentRejectedError`. `pcm` applies to data with no header."""
    if (size := len(data)) > MAX_BYTES:
        raise SegmentRejectedError("too_large", f"the audio is {size / 2**20:.1f} MiB; the limit is 64 MiB")
    return decode_whole(lambda: open_audio(memoryview(data), pcm))


def read_segments(
    path: Path,
    seconds: float = SEGMENT_S,
    max_whole_s: float = MAX_SECONDS,
    on_rejection: RejectionCallback | None = None,
) -> Iterator[tuple[float, Audio]]:
    """Yield (start_s, audio): the whole file if it is within `max_whole_s`, else segments of `seconds`.

    With `on_rejection`, a segment with invalid samples is reported with its start, and skipped.
    """
    with map_file(path) as open_reader:
        yield from decode_segments(open_reader, seconds, max_whole_s, on_rejection)


def split_file(
    path: Path, seconds: float | None, on_rejection: RejectionCallback
) -> Iterator[tuple[float, Audio]]:
    """Like `read_segments`, for a command's --seconds, which if given also splits short files."""
    return read_segments(path, seconds or SEGMENT_S, seconds or MAX_SECONDS, on_rejection)


@contextmanager
def map_file(path: Path) -> Iterator[ReaderFactory]:
    """Yield a function that opens a reader, so that the file can be decoded more than once."""
    with map_bytes(path) as (data, fd):
        yield partial(open_audio, data, fd=fd)


@contextmanager
def map_bytes(path: Path) -> Iterator[tuple[memoryview, int | None]]:
    """Memory-map a regular file, and yield its bytes and descriptor. A pipe is buffered, and has None."""
    with path.open("rb") as file:
        if path.is_file() and path.stat().st_size > 0:
            yield memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)), file.fileno()
        else:
            yield memoryview(file.read()), None


def decode_segments(
    open_reader: ReaderFactory,
    seconds: float = SEGMENT_S,
    max_whole_s: float = MAX_SECONDS,
    on_rejection: RejectionCallback | None = None,
) -> Iterator[tuple[float, Audio]]:
    """Like `read_segments`, for any source."""
    try:
        yield 0.0, decode_whole(open_reader, max_whole_s)
        return
    except SegmentRejectedError as error:
        # Invalid samples can precede the limit in a long file whose header has no length.
        if error.reason != "too_long" and not (on_rejection and error.reason == "not_finite"):
            raise
    with closing(open_reader()) as reader:
        start = 0
        for block, truncated in _read_segment_blocks(reader, round(seconds * reader.sample_rate)):
            try:
                _check_finite(block, reader)
                audio = _build_flagged_audio(
                    _downmix_channels(block, _compute_scatter_matrix(block)), reader, truncated
                )
            except SegmentRejectedError as error:
                if not on_rejection:
                    raise
                on_rejection(start / reader.sample_rate, error)
            else:
                yield start / reader.sample_rate, audio
            start += len(block)


def decode_whole(open_reader: ReaderFactory, max_s: float = MAX_SECONDS) -> Audio:
    with closing(open_reader()) as reader:
        rate, channel_count = reader.sample_rate, reader.channel_count
        _check_duration(reader.header_frame_count / rate, max_s)
        block_size = BLOCK_SAMPLES // channel_count
        buffered, frame_count, scatter = [], 0, np.zeros((channel_count, channel_count))
        for block in _read_blocks(reader, block_size):
            frame_count += len(block)
            _check_duration(frame_count / rate, max_s)
            _check_finite(block, reader)
            scatter += _compute_scatter_matrix(block)
            if all_buffered := frame_count * channel_count <= MAX_BUFFERED_SAMPLES:
                buffered.append(block)
    if frame_count < reader.min_frame_count:
        raise SegmentRejectedError("undecodable", UNDECODABLE_MESSAGE)
    if frame_count < MIN_SECONDS * rate:
        detail = f"the audio lasts {frame_count / rate:.3f} s; the minimum is {MIN_SECONDS} s"
        raise SegmentRejectedError("too_short" if frame_count else "empty", detail)
    truncated = reader.truncated or frame_count < reader.header_frame_count
    if all_buffered:
        parts = [_downmix_channels(block, scatter) for block in buffered]
        samples = parts[0] if len(parts) == 1 else np.concatenate(parts)
    else:
        samples = np.empty(frame_count, np.float32)
        with closing(open_reader()) as second_reader:
            # A file that is still being written can be longer in the second pass.
            for start, block in zip(
                range(0, frame_count, block_size), _read_blocks(second_reader, block_size), strict=False
            ):
                samples[start : start + block_size] = _downmix_channels(block[: frame_count - start], scatter)
    if reader.has_codec_padding:  # The model takes even 50 ms of near silence for an event.
        start, end = count_fade_samples(samples, rate), frame_count - count_fade_samples(samples[::-1], rate)
        samples = samples[start:end] if end - start >= MIN_SECONDS * rate else samples
    return _build_flagged_audio(samples, reader, truncated, reader.declared_dropouts_s)


def _check_duration(duration_s: float, max_s: float) -> None:
    if duration_s > max_s + ENCODER_PADDING_S:
        detail = f"the audio lasts at least {duration_s:.1f} s; the limit is {max_s} s"
        raise SegmentRejectedError("too_long", detail)


def _check_finite(block: Samples, reader: AudioReader) -> None:
    if (
        reader.has_headroom or reader.is_lossy
    ) and not -MAX_SAMPLE <= block.min() <= block.max() <= MAX_SAMPLE:
        raise SegmentRejectedError("not_finite", "the audio has NaN, infinite or out-of-range samples")


def _read_blocks(reader: AudioReader, block_size: int) -> Iterator[Samples]:
    """Yield (frames, channels) blocks of at most `block_size` frames."""
    while len(block := reader.read_block(block_size)):
        yield block


def _read_segment_blocks(reader: AudioReader, segment_size: int) -> Iterator[tuple[Samples, bool]]:
    """Yield (block, truncated). A remainder too short to tag is appended to the last segment."""
    rate, frame_count, block = reader.sample_rate, 0, reader.read_block(segment_size)
    if reader.has_codec_padding and (delay := count_fade_samples(block[:, 0], rate)):
        block = np.concatenate([block[delay:], reader.read_block(delay)])
    while len(block):
        try:
            following = reader.read_block(segment_size)
        except SegmentRejectedError:
            yield block, False
            raise
        if (
            len(following) < min(MIN_REMAINDER_S * rate, segment_size)
            and len(following) + len(block) <= MAX_SECONDS * rate
        ):
            block, following = np.concatenate([block, following]), following[:0]
        frame_count += len(block)
        if reader.has_codec_padding and not len(following):
            block = block[: len(block) - count_fade_samples(block[::-1, 0], rate)]
        if len(block) >= MIN_SECONDS * rate:
            yield block, not len(following) and (reader.truncated or frame_count < reader.header_frame_count)
        block = following


def _compute_scatter_matrix(block: Samples) -> NDArray[np.float64]:
    """Return the channels' covariance multiplied by the frame count: (channels, channels)."""
    if block.shape[1] == 1:
        return np.ones((1, 1))
    channels = np.ascontiguousarray(block.T)
    channels -= channels.mean(axis=1, keepdims=True)
    return np.array([[np.dot(a, b) for b in channels] for a in channels], np.float64)


def _downmix_channels(block: Samples, scatter: NDArray[np.float64]) -> Samples:
    """Sum the active channels in phase, scaled to preserve their mean power."""
    if len(scatter) == 1:
        return block[:, 0]
    power = scatter.diagonal()
    active = power >= DEAD_CHANNEL_POWER_RATIO * power.max()
    signs = np.where(scatter[power.argmax()] < 0, -1.0, 1.0) * active
    gain = np.sqrt(power[active].mean() / (signs @ scatter @ signs)) if power.any() else 1 / len(power)
    return block @ np.asarray(signs * gain, np.float32)


def _build_flagged_audio(
    samples: Samples,
    reader: AudioReader,
    truncated: bool,
    known_dropouts_s: Iterable[tuple[float, float]] = (),
) -> Audio:
    rate, low, high = reader.sample_rate, float(samples.min()), float(samples.max())
    peak = max(high, -low)
    if reader.has_headroom:
        check_spikes(samples, peak)
    silent = is_silent(samples, high - low, reader.channel_count)
    silent |= reader.is_lossy and high - low <= MAX_LOSSY_DEAD_PEAK_TO_PEAK
    dropouts = () if silent else find_dropouts(samples, rate)
    if reader.is_lossy and not silent:
        known = ((round(start_s * rate), round(end_s * rate)) for start_s, end_s in known_dropouts_s)
        dropouts = widen_dropouts(samples, [*dropouts, *known], rate)
    if dropouts and len(samples) - sum(end - start for start, end in dropouts) < MIN_SECONDS * rate:
        silent, dropouts = True, ()
    flags = {
        "silent": silent,
        "clipped": is_clipped(samples, peak, reader.has_headroom),
        "narrowband": rate < WIDEBAND_RATE_HZ,
        "truncated": truncated,
        "dropout": dropouts,
    }
    return Audio(samples, rate, tuple(flag for flag, is_set in flags.items() if is_set), dropouts)
