"""The state of the system clock when each segment was spooled.

A sensor with no real-time clock starts at 1970, or at its last shutdown, and steps when NTP synchronizes.
Within one boot the size of the step is known, so the times of earlier segments can be corrected.

The file is a JSON list of [first spool index, kernel boot id, Unix time of the boot].
"""

import json
import logging
import secrets
from bisect import bisect_right
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from sensord.publisher.stream_clock import get_boot_time_s
from sensord.util.files import write_atomically

log = logging.getLogger(__name__)

BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
MIN_STEP_S = 1.0


class _ClockState(NamedTuple):
    first_index: int
    boot_id: str
    boot_time_s: float


_UNKNOWN_STATE = _ClockState(0, "", 0)


@cache
def get_kernel_boot_id() -> str:
    """Return an id that changes at each boot. Without Linux's, it changes at each start."""
    try:
        return BOOT_ID_PATH.read_text().strip()
    except OSError:
        return secrets.token_hex(8)


class ClockHistory:
    """The clock's states by spool index, for the segments in `indices` and all later ones."""

    def __init__(self, path: Path, indices: range) -> None:
        self._path, self._states, self._is_saved = path, [_UNKNOWN_STATE], False
        with suppress(OSError, ValueError, TypeError):  # Without the file, no time is corrected.
            rows = json.loads(path.read_bytes()) if indices else ()
            self._states += [
                _ClockState(int(index), str(boot), float(time_s)) for index, boot, time_s in rows
            ]
        del self._states[: self._find_position(indices.start)]
        self._states = [
            state._replace(first_index=min(state.first_index, indices.stop)) for state in self._states
        ]
        self.record_state(indices.stop)

    def record_state(self, next_index: int) -> bool:
        """Note the clock's state for the segments from `next_index` on. Return whether it has changed."""
        state, last = _ClockState(next_index, get_kernel_boot_id(), get_boot_time_s()), self._states[-1]
        if (
            has_changed := state.boot_id != last.boot_id
            or abs(state.boot_time_s - last.boot_time_s) >= MIN_STEP_S
        ):
            self._states.append(state)
            self._is_saved = False
        return has_changed

    def save_states(self) -> None:
        """Write the file if it is outdated. A failure is tolerated, since the disk may be full."""
        with suppress(OSError):
            if not self._is_saved:
                with write_atomically(self._path) as temporary_path:
                    temporary_path.write_text(json.dumps(self._states))
                self._is_saved = True

    def get_boot_id(self, index: int) -> str:
        """Return the kernel boot id of a segment, or "" if it is unknown."""
        return self._states[self._find_position(index)].boot_id

    def get_correction_s(self, index: int) -> float:
        """Return the sum of the clock's steps after a segment was spooled, within the same boot."""
        state = self._states[self._find_position(index)]
        latest = next(later for later in reversed(self._states) if later.boot_id == state.boot_id)
        return latest.boot_time_s - state.boot_time_s

    def _find_position(self, index: int) -> int:
        return max(0, bisect_right(self._states, index, key=lambda state: state.first_index) - 1)
