"""The result of a check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Finding:
    """Severity "fail" prevents the daemon from working, and "warn" risks data loss or wrong results."""

    severity: Literal["ok", "warn", "fail"]
    message: str
    remedy: str = ""
