"""The start time that a field recorder wrote into a file's header or name."""

import math
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta, timezone, tzinfo
from pathlib import Path

from sensord.audio.decode import map_bytes
from sensord.audio.wav import iter_wav_chunks

MIN_YEAR = 2001  # Unset clocks start in 1970, 1980 or 2000.
MAX_HEADER_BYTES = 2**14
AUDIOMOTH_PATTERN = re.compile(
    rb"Recorded at (?P<hour>\d\d):(?P<minute>\d\d):(?P<second>\d\d)(?P<fraction>\.\d+)? "
    rb"(?P<day>\d\d)/(?P<month>\d\d)/(?P<year>\d{4}) \(UTC(?P<offset>[+-]\d\d?(?::\d\d)?|)\)"
)
GUANO_PATTERN = re.compile(rb"^[ \t]*Timestamp[ \t]*:[ \t]*([0-9][ -~]+)", re.MULTILINE)
# macOS writes U+202F before it. AM after a hyphen or an underscore may abbreviate AudioMoth.
MERIDIEM_PATTERN = rb"(?: |\xe2\x80\xaf)?(?i:[AP]M)(?![A-Za-z0-9])"
# Such as 20260602_023000, S4A01234_20260602$023000, 2026-06-02T02-30-00+0200 or 2026-06-02 at 02.30.
DATE_TIME_PATTERN = re.compile(
    rb"(?<!\d)(?P<year>20\d\d)(?P<separator>[-_.:/ ]?)(?P<month>\d\d)(?P=separator)(?P<day>\d\d)"
    rb"(?:(?P<iso>T)|[-_ $]|[-_ ][a-z]{1,10}[-_ ])?"
    # Four digits alone may be a counter. Only a 12-hour time has an hour of one digit.
    rb"(?P<hour>\d\d(?!\d\d(?!\d))|(?<!\d)\d(?=(?:[-_.:]\d\d){1,2}%b))"
    rb"(?P<time_separator>[-_.:h ]?)(?P<minute>\d\d)"
    rb"(?:(?:(?P=time_separator)|m)(?P<second>\d\d)(?P<fraction>\.\d+)?)?(?!\d)"
    rb"(?P<meridiem>%b)?"
    rb"(?P<offset>(?:Z|[-_ (]{0,2}(?:UTC|GMT))(?![A-Za-z])(?:(?<!Z)[+-][01]?\d(?::?[034][05])?(?!\d))?"
    rb"|(?(iso)[+-]|\+)[01]\d:?[034][05](?!\d)|(?(iso)\+[01]\d(?!\d)|(?!)))?"
    % (MERIDIEM_PATTERN, MERIDIEM_PATTERN)
)
BEXT_DATE_OFFSET, BEXT_TIME_OFFSET, BEXT_REFERENCE_OFFSET = 320, 330, 338
MAX_TIME_REFERENCE_ERROR_S = 2


def read_recorder_time(path: Path) -> datetime | None:
    """Return the time of the first sample, naive if it has no offset. A header overrides the name."""
    times: list[datetime | None] = []
    if path.is_file():  # Reading from a pipe would consume the audio.
        with map_bytes(path) as (data, _):
            times += _iter_header_times(data)
    times.sort(key=lambda time: not (time and time.tzinfo))
    times += map(_convert_match, DATE_TIME_PATTERN.finditer(path.stem.encode(errors="replace")))
    return next((time for time in times if time and time.year >= MIN_YEAR), None)


def read_recorder_times(
    paths: Iterable[Path], get_zone: Callable[[], tzinfo | None]
) -> list[datetime | None]:
    """Return each file's time, in `get_zone()` if it has no offset. `paths` are in recording order.

    When DST ends, a time in the repeated hour is the second occurrence if the clock has gone back before it.
    """
    times, previous_s = [], -math.inf
    for path in paths:
        try:
            time = read_recorder_time(path)
        except OSError:  # Decoding the file reports the error.
            time = None
        if time and not time.tzinfo and (zone := get_zone()):
            first, second = (time.replace(tzinfo=zone, fold=fold) for fold in (0, 1))
            time = second if first.timestamp() < previous_s < second.timestamp() else first
        previous_s = time.timestamp() if time else previous_s
        times.append(time)
    return times


def _iter_header_times(data: memoryview) -> Iterator[datetime | None]:
    is_wav = bytes(data[8:12]) == b"WAVE"
    chunks = {name: data[start : start + length] for name, start, length in iter_wav_chunks(data) if is_wav}
    if match := GUANO_PATTERN.search(chunks.get(b"guan", b"")[:MAX_HEADER_BYTES]):
        with suppress(ValueError):  # Song Meters write an offset such as -4:00.
            yield datetime.fromisoformat(re.sub(r"([+-])(\d:\d\d)$", r"\g<1>0\2", match[1].decode().strip()))
    # The comment survives conversion to FLAC, and editors move it behind the audio.
    for header in (data, chunks.get(b"LIST", b"")):
        yield _convert_match(AUDIOMOTH_PATTERN.search(header[:MAX_HEADER_BYTES]))
    if b"bext" in chunks:
        sample_rate = int.from_bytes(chunks.get(b"fmt ", b"")[4:8], "little")
        yield _parse_bext_time(bytes(chunks[b"bext"][: BEXT_REFERENCE_OFFSET + 8]), sample_rate)


def _parse_bext_time(chunk: bytes, sample_rate: int) -> datetime | None:
    text = chunk[BEXT_DATE_OFFSET:BEXT_TIME_OFFSET] + b" " + chunk[BEXT_TIME_OFFSET:BEXT_REFERENCE_OFFSET]
    if not (time := _convert_match(DATE_TIME_PATTERN.fullmatch(text))) or not sample_rate:
        return time
    # TimeReference counts samples since midnight. It is more precise, unless it is an unrelated timecode.
    reference_s = int.from_bytes(chunk[BEXT_REFERENCE_OFFSET:], "little") / sample_rate
    error_s = reference_s - (3600 * time.hour + 60 * time.minute + time.second)
    return time + timedelta(seconds=error_s) if abs(error_s) < MAX_TIME_REFERENCE_ERROR_S else time


def _convert_match(match: re.Match[bytes] | None) -> datetime | None:
    """Return the time in the groups of either pattern, or None if they are not a valid date and time."""
    if not match:
        return None
    year, month, day, hour, minute = map(int, match.group("year", "month", "day", "hour", "minute"))
    if (meridiem := match.groupdict().get("meridiem")) and 1 <= hour <= 12:
        hour = hour % 12 + 12 * meridiem.upper().endswith(b"PM")
    with suppress(ValueError):
        zone = None if match["offset"] is None else _parse_offset(match["offset"])
        time = datetime(year, month, day, hour, minute, int(match["second"] or 0), tzinfo=zone)
        return time + timedelta(seconds=float(match["fraction"] or 0))
    return None


def _parse_offset(text: bytes) -> timezone:
    """Parse text that ends in +2, -3:30 or +0200. Any other text means UTC."""
    sign, hours, minutes = (
        match.groups(b"0") if (match := re.search(rb"([+-])(\d\d?):?(\d\d)?$", text)) else (b"+", b"0", b"0")
    )
    return timezone(timedelta(hours=int(sign + hours), minutes=int(sign + minutes)))
