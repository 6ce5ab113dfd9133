"""Selects the decoder for a file from its first bytes."""

import re

from sensord.audio.frame_sync import find_first_frame, get_id3_size
from sensord.audio.pcm import PcmReader
from sensord.audio.reader import UNDECODABLE_MESSAGE, AudioReader
from sensord.audio.sndfile import open_sndfile
from sensord.audio.wav import open_plain_wav
from sensord.domain.pcm import HEADER_SIGNATURES, PcmFormat
from sensord.util.errors import SegmentRejectedError

# The only FFmpeg demuxers that input can reach. Playlists, which name other files and URLs, are not here.
SIGNATURE_BY_DEMUXER = {
    "mov": rb"....(?:ftyp|styp|moov|mdat|wide)",
    "matroska": rb"\x1a\x45\xdf\xa3",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "wav": rb"(?:RIFF|RF64|BW64)....WAVE",
    "avi": rb"RIFF....AVI ",
    "aiff": rb"FORM....AIF",
    "caf": rb"caff",
    "asf": rb"\x30\x26\xb2\x75\x8e\x66\xcf\x11",
    "amr": rb"#!AMR",
    "wv": rb"wvpk",
    "ape": rb"MAC ",
    "tta": rb"TTA1",
    "mpegts": rb".{0,400}?(?:G.{187}){8}",  # Last, since the content of another format can match it.
}
SIGNATURE_PATTERN = re.compile(
    b"|".join(b"(?P<%b>%b)" % (name.encode(), signature) for name, signature in SIGNATURE_BY_DEMUXER.items()),
    re.DOTALL,
)
SNDFILE_DEMUXERS = {"flac", "ogg", "wav", "aiff"}  # libsndfile is faster, so it is tried first.


def open_audio(data: memoryview, pcm: PcmFormat | None = None, fd: int | None = None) -> AudioReader:
    """Open a file's bytes. `fd` is their file descriptor, if they are on disk. A header overrides `pcm`."""
    if not data:
        raise SegmentRejectedError("empty", "there is no audio: it is 0 bytes long")
    if pcm and bytes(data[:4]) not in HEADER_SIGNATURES:
        return PcmReader(data, pcm)
    match = SIGNATURE_PATTERN.match(data, get_id3_size(data))
    demuxer = match.lastgroup if match else None
    # A file is read through its descriptor: reading its mapping would keep all of it resident.
    if demuxer == "wav" and fd is None and (reader := open_plain_wav(data)):
        return reader
    if not demuxer and (first_frame := find_first_frame(data)):
        kind, offset = first_frame
        demuxer = "aac" if kind == "aac" else None
        if offset > get_id3_size(data):
            data, fd = data[offset:], None
    if (not demuxer or demuxer in SNDFILE_DEMUXERS) and (reader := open_sndfile(data, fd)):
        return reader
    if not demuxer:
        raise SegmentRejectedError("undecodable", UNDECODABLE_MESSAGE)
    from sensord.audio.ffmpeg import open_ffmpeg  # Loading FFmpeg takes 30 MB, and most sites never need it.

    return open_ffmpeg(data, demuxer, fd)
