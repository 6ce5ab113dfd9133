"""Live result display: a table on a terminal, and plain lines otherwise."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from sensord.domain.entry import rank_tags_by_name, select_present_tags
from sensord.util.formatting import escape_unprintable


class ResultRow(NamedTuple):
    """One result as text. The field names are the column headers."""

    recorded: str
    sensor: str
    level: str
    playing: str
    tags: str


def format_result(result: Mapping[str, Any], thresholds: Mapping[str, float]) -> ResultRow:
    """Format a result from Redis, listing the tags that reach `thresholds`."""
    tags = {f"{level}.{name}": p for level in ("coarse", "fine") for name, p in result.get(level, {}).items()}
    ranked = rank_tags_by_name(tags, select_present_tags(tags, thresholds))
    summary = ", ".join(f"{name} {probability:.2f}" for name, probability in ranked.items())
    recorded = datetime.fromtimestamp(result["recorded_at"] / 1000, UTC).astimezone()
    level = f"{result['laeq_dbfs']:.0f} dBFS" if result["laeq"] is None else f"{result['laeq']:.0f} dB(A)"
    sensor, playing = escape_unprintable(result["sensor_id"]), escape_unprintable(result["segment_id"])
    return ResultRow(f"{recorded:%H:%M:%S}", sensor, level, playing, summary or "-")


@contextmanager
def open_display(console: Console) -> Iterator[Callable[[ResultRow], None]]:
    """Yield a function that displays one row."""
    if not console.is_terminal:
        yield lambda row: print(
            f"{row.recorded}  {row.sensor:14}{row.level:>9}  {row.playing:32}  {row.tags}", flush=True
        )
        return
    latest_rows: dict[str, ResultRow] = {}

    def update_table(row: ResultRow) -> None:
        latest_rows[row.sensor] = row
        table = Table(*row._fields, box=box.SIMPLE_HEAD, expand=True, show_edge=False, padding=(0, 1, 0, 0))
        table.columns[3].ratio, table.columns[4].ratio = 1, 2
        for latest in latest_rows.values():
            table.add_row(*map(Text, latest), style="bold" if latest is row else None)
        live.update(table, refresh=True)

    with Live(console=console, auto_refresh=False) as live:
        yield update_table
