"""The alert history: the latest state of each episode, indexed by start time. `alerts.lua` writes it."""

import json
from collections.abc import Iterator
from typing import NamedTuple

from sensord.domain.alert import Alert
from sensord.store.connection import RedisConnection
from sensord.store.keys import RedisKeys
from sensord.store.streams import iter_stream_rows

EPISODES_PER_PAGE = 200
MAX_TIME_MS = 10**14 - 1


class HistoryKeys(NamedTuple):
    episodes: str  # Hash: alert JSON by episode id.
    time_index: str  # Sorted set in lexicographic order, with the members of `format_index_members`.
    version: str  # String: exists once the history includes the records of format version 1.


def get_history_keys(keys: RedisKeys) -> HistoryKeys:
    """Return the history's keys, which are in the Cluster slot of the alert stream."""
    names = ("history", "history-index", "history-version")
    return HistoryKeys(*(keys.get_colocated_key(keys.alerts, name) for name in names))


def format_index_members(alert: Alert) -> tuple[str, str]:
    """Return the episode's members in the index of all sensors, and in the index of its own sensor."""
    position = _format_position(alert.started_at, alert.episode)
    return _format_prefix(None) + position, _format_prefix(alert.sensor_id) + position


def iter_episodes(
    connection: RedisConnection,
    sensor_id: str | None = None,
    start: int | None = None,
    end: int | None = None,
    *,
    after: tuple[int, str] | None = None,
    newest_first: bool = True,
) -> Iterator[Alert]:
    """Yield the latest state of each episode that started in [start, end). Buffers one page.

    `after` is the `started_at` and `episode` of the last alert of the previous page.
    """
    keys, prefix = get_history_keys(connection.keys), _format_prefix(sensor_id)
    # Both bounds are exclusive. A position with no episode id precedes every member with that time.
    low, high = _format_position(start or 0), _format_position(MAX_TIME_MS if end is None else end)
    if after:
        position = _format_position(*after)
        low, high = (low, min(high, position)) if newest_first else (max(low, position), high)
    with connection.use_client() as client:
        is_migrated = client.exists(keys.version)
    if not is_migrated:
        alerts = {format_index_members(alert)[0]: alert for alert in read_stream_episodes(connection)}
        for member, alert in sorted(alerts.items(), reverse=newest_first):
            if (
                sensor_id in (None, alert.sensor_id)
                and low < member.removeprefix(_format_prefix(None)) < high
            ):
                yield alert
        return
    first, last = (prefix + high, prefix + low) if newest_first else (prefix + low, prefix + high)
    while True:
        with connection.use_client() as client:
            read_range = client.zrevrangebylex if newest_first else client.zrangebylex
            members = read_range(keys.time_index, f"({first}", f"({last}", 0, EPISODES_PER_PAGE)
            episode_ids = [member.rpartition(" ")[2] for member in members]
            texts = client.hmget(keys.episodes, episode_ids) if members else []
        yield from (Alert.from_redis_json(text) for text in texts if text)
        if len(members) < EPISODES_PER_PAGE:
            return
        first = members[-1]


def read_stream_episodes(connection: RedisConnection) -> list[Alert]:
    """Return each episode's latest state from the stream and the open alerts, as version 1 stored them."""
    with connection.use_client() as client:
        open_alerts = map(Alert.from_redis_json, client.hvals(connection.keys.open_alerts))
    rows = iter_stream_rows(connection, connection.keys.alerts, "-", "+")
    alerts = [*open_alerts, *(Alert.from_redis_fields(fields) for _, fields in rows)]
    return list({alert.episode: alert for alert in alerts}.values())


def _format_prefix(sensor_id: str | None) -> str:
    # Quoting ensures that no sensor's prefix starts with another's.
    return "* " if sensor_id is None else f"{json.dumps(sensor_id)} "


def _format_position(time_ms: int, episode: str = "") -> str:
    return f"{min(max(time_ms, 0), MAX_TIME_MS):014d} {episode}"
