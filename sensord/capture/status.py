"""What currently limits capture, for the Review page."""

from dataclasses import dataclass
from typing import Literal

CaptureCause = Literal["disabled", "storage", "speech_filter", "interval", "no_audio"]


@dataclass(frozen=True, slots=True)
class CaptureStatus:
    cause: CaptureCause  # Why no clip is being written now.
    detail: str
    next_capture_at: int | None = None  # Unix milliseconds, if the cause is "interval".


DISABLED_STATUS = CaptureStatus("disabled", "Capture is off. Set enabled = true under [capture].")
