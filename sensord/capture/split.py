"""The train and validation split of captured clips.

A clip's split depends only on its timestamp, so a long event, or one recorded by several sensors, cannot leak
across splits. The period does not divide 24 h, so each split covers every hour of the day.
"""

PERIOD_MS, HELD_OUT_MS, GAP_MS = (minutes * 60_000 for minutes in (150, 50, 10))


def get_split_at(recorded_at_ms: int) -> str:
    """Return "validate", "train", or "test" for the gaps between them, whose clips are unused."""
    phase_ms = recorded_at_ms % PERIOD_MS
    if phase_ms < HELD_OUT_MS:
        return "validate"
    return "train" if HELD_OUT_MS + GAP_MS <= phase_ms < PERIOD_MS - GAP_MS else "test"
