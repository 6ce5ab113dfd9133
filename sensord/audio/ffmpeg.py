"""Decoding through PyAV, for the formats that libsndfile cannot open."""

import ctypes
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import BinaryIO, cast

import av
import av._core
import numpy as np
from av.container import InputContainer

from sensord.audio.damage import Samples
from sensord.audio.pcm import convert_to_float
from sensord.audio.reader import UNDECODABLE_MESSAGE, AudioReader, BufferFile
from sensord.domain.pcm import SAMPLE_FORMATS, SampleFormat, SampleKind
from sensord.util.errors import SegmentRejectedError

LOSSLESS_DECODERS = (
    "flac",
    "alac",
    "wavpack",
    "ape",
    "tta",
    "wmalossless",
    *(f"pcm_{n}" for n in SAMPLE_FORMATS),
)
LOSSY_DECODERS = (
    "aac", "aac_latm", "opus", "libopus", "vorbis", "speex", "mp2", "mp3float", "ac3", "eac3", "wmav2",
    "amrnb", "amrwb", "g722", "g726", "g726le", "adpcm_ima_wav", "adpcm_ima_qt", "adpcm_ms",
)  # fmt: skip
DECODERS = LOSSLESS_DECODERS + LOSSY_DECODERS
# FFmpeg decodes while it opens a file. The list keeps that from running a video or image decoder.
DECODER_OPTIONS = {"codec_whitelist": ",".join(DECODERS), "max_streams": "16"}
MAX_ALLOCATION_BYTES = 2**27  # Holds the index of a day of AAC in one MP4 file.
CONVERSION_FRAME_COUNT = 2**14
SAMPLE_KINDS: dict[str, SampleKind] = {"i": "signed", "u": "unsigned", "f": "float"}  # By numpy's name.
MAX_LEADING_ERROR_COUNT = 4  # A stream that was cut can start with packets that refer to earlier ones.
MIN_GAP_S, MAX_GAP_S = 0.1, 60  # A larger jump in the timestamps is a discontinuity, and not lost audio.

# A small MP4 header can declare an index of gigabytes. PyAV does not wrap the function that limits this.
ctypes.CDLL(av._core.__file__).av_max_alloc(ctypes.c_size_t(MAX_ALLOCATION_BYTES))


def open_ffmpeg(data: memoryview, demuxer: str, fd: int | None = None) -> AudioReader:
    """Open `data` with `demuxer` alone. No protocol is allowed, so FFmpeg can open no file and no URL."""
    options = {**DECODER_OPTIONS, "format_whitelist": demuxer, "protocol_whitelist": "none"}
    with ExitStack() as stack, _translate_errors():
        file = stack.enter_context(BufferFile(data) if fd is None else os.fdopen(os.dup(fd), "rb"))
        file.seek(0)
        container = av.open(
            cast(BinaryIO, file), "r", demuxer, container_options=options, metadata_errors="ignore"
        )
        reader = FfmpegReader(stack.enter_context(container))
        reader.resources = stack.pop_all()
        return reader


def _select_audio_stream(container: InputContainer) -> av.AudioStream:
    """Return the first audio stream that has an allowed decoder, or raise `SegmentRejectedError`."""
    names = []
    for stream in container.streams.audio:
        names.append(stream.codec_context.name if stream.codec_context else "unknown")
        if names[-1] in DECODERS:
            stream.codec_context.thread_count = 1
            return stream
    detail = f"the audio codec {names[0]} is not supported" if names else "there is no audio track"
    raise SegmentRejectedError("unsupported_format", detail)


class _FrameBuffer:
    """Collects decoded frames of one layout, and converts them in large blocks, which is faster."""

    def __init__(self, channel_count: int) -> None:
        self._fifo = av.AudioFifo()
        self._empty = np.empty((0, channel_count), np.float32)

    def __len__(self) -> int:
        return self._fifo.samples

    def append_frame(self, frame: av.AudioFrame) -> None:
        """Raises ValueError if the sample format, rate or channels differ from the first frame's."""
        frame.pts = None
        self._fifo.write(frame)

    def pop_block(self, frame_count: int) -> Samples:
        """Remove and return up to `frame_count` frames: (frames, channels)."""
        if not (frame := self._fifo.read(frame_count, partial=True)):
            return self._empty
        # PyAV's resampler could convert these, but each instance starts threads.
        stored = frame.to_ndarray()
        sample_format = SampleFormat(SAMPLE_KINDS[stored.dtype.kind], stored.itemsize, "=")
        samples = convert_to_float(stored.data.cast("B"), sample_format)
        return (
            samples.reshape(-1, frame.samples).T
            if frame.format.is_planar
            else samples.reshape(frame.samples, -1)
        )


class FfmpegReader(AudioReader):
    """Lost packets become zeros, which keeps later samples at their times, and is detected as a dropout."""

    def __init__(self, container: InputContainer) -> None:
        self.resources, stream = ExitStack(), _select_audio_stream(container)
        self._frames = self._decode_frames(container, stream)
        # Headers misstate the layout of HE-AAC, so it is read from the first frame.
        if not (frame := next(self._frames, None)):
            raise SegmentRejectedError("undecodable", f"{UNDECODABLE_MESSAGE} (no frame can be decoded)")
        super().__init__(frame.sample_rate, frame.layout.nb_channels)
        self.is_lossy = self.has_codec_padding = stream.codec_context.name in LOSSY_DECODERS
        self.has_headroom = not self.is_lossy and frame.format.name.startswith(("flt", "dbl"))
        self._buffer, self._next_frame = _FrameBuffer(self.channel_count), cast(av.AudioFrame | None, frame)
        self._missing_frame_count = 0

    def read_block(self, frame_count: int) -> Samples:
        block, filled_count = np.zeros((frame_count, self.channel_count), np.float32), 0
        with _translate_errors():
            while filled_count < frame_count and (
                len(self._buffer) or self._missing_frame_count or self._next_frame
            ):
                count = min(frame_count - filled_count, CONVERSION_FRAME_COUNT)
                self._fill_buffer(count)
                if len(samples := self._buffer.pop_block(count)):
                    block[filled_count : filled_count + len(samples)] = samples
                    filled_count += len(samples)
                else:
                    filled_count += min(count, self._missing_frame_count)
                    self._missing_frame_count -= min(count, self._missing_frame_count)
        return block[:filled_count]

    def close(self) -> None:
        self._frames.close()
        self.resources.close()

    def _fill_buffer(self, frame_count: int) -> None:
        """Decode until `frame_count` frames are buffered, or up to a gap in the timestamps."""
        while (
            (frame := self._next_frame) and len(self._buffer) < frame_count and not self._missing_frame_count
        ):
            start_s = frame.time
            self._buffer.append_frame(frame)
            self._next_frame = next(self._frames, None)
            if self._next_frame and start_s is not None and self._next_frame.time is not None:
                gap_s = self._next_frame.time - start_s - frame.samples / self.sample_rate
                if MIN_GAP_S <= gap_s <= MAX_GAP_S:
                    self._missing_frame_count = round(gap_s * self.sample_rate)

    def _decode_frames(
        self, container: InputContainer, stream: av.AudioStream
    ) -> Generator[av.AudioFrame, None, None]:
        """Yield the frames. An error is tolerated in the first packets, and in a truncated last one."""
        last_error, has_frames = None, False
        for index, packet in enumerate(container.demux(stream)):
            if last_error and packet.size and (has_frames or index > MAX_LEADING_ERROR_COUNT):
                raise last_error
            try:
                frames = stream.decode(packet)
            except av.FFmpegError as error:
                last_error = error
                continue
            self.truncated |= packet.is_corrupt or bool(last_error and not packet.size)
            last_error, has_frames = None, has_frames or bool(frames)
            yield from frames


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise SegmentRejectedError("undecodable", f"the audio is corrupt ({error.strerror})") from error
    except (ValueError, IndexError):  # PyAV's errors for a layout or a stream that appears in mid-file.
        raise SegmentRejectedError("undecodable", "the audio is corrupt, or its format changes") from None
