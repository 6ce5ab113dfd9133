"""The sweep of expired data that no write or TTL removes, such as quiet sensors' entries."""

from collections.abc import Callable, Sequence

from sensord.analytics.gaps import find_expired_sequence_fields
from sensord.domain.timezones import DAY_MS, HOUR_MS
from sensord.store.connection import RedisClient, RedisConnection, execute_ignoring_wrong_type
from sensord.store.keys import RedisKeys
from sensord.store.retention import Retention

SENSORS_PER_PAGE = 256


def sweep_expired_data(
    connection: RedisConnection, retention: Retention, record_heartbeat: Callable[[], None]
) -> None:
    """Delete every sensor's expired data. Safe to run concurrently with writes and with other sweeps."""
    keys, now_ms = connection.keys, connection.get_time_ms()
    with connection.use_client() as client:
        client.zremrangebyscore(keys.sensors, "-inf", now_ms - retention.sensor_ms)
        sensor_ids = client.zrange(keys.sensors, 0, -1)
    for offset in range(0, len(sensor_ids), SENSORS_PER_PAGE):
        record_heartbeat()
        page = sensor_ids[offset : offset + SENSORS_PER_PAGE]
        with connection.use_pipeline() as pipeline:
            _trim_entries(pipeline, keys, page, now_ms, retention.entry_ms)
            _remove_expired_days(pipeline, keys, page, now_ms - retention.summary_ms)


def _trim_entries(
    pipeline: RedisClient, keys: RedisKeys, sensor_ids: Sequence[str], now_ms: int, retention_ms: int
) -> None:
    cutoff_ms = max(0, now_ms - retention_ms)
    for sensor_id in sensor_ids:
        pipeline.hkeys(keys.get_index_key(sensor_id)).hgetall(keys.get_state_key(sensor_id))
    replies = execute_ignoring_wrong_type(pipeline, {})
    for sensor_id, index_fields, state in zip(sensor_ids, replies[::2], replies[1::2], strict=True):
        for key in (keys.get_entries_key(sensor_id), keys.get_details_key(sensor_id)):
            pipeline.xtrim(key, minid=cutoff_ms, approximate=False)
        hours = {field: int(hour) for field in index_fields if (hour := field.partition(":")[2]).isdecimal()}
        if expired := [field for field, written_hour in hours.items() if written_hour < cutoff_ms // HOUR_MS]:
            pipeline.hdel(keys.get_index_key(sensor_id), *expired)
        if expired := find_expired_sequence_fields(state, retention_ms / DAY_MS):
            pipeline.hdel(keys.get_state_key(sensor_id), *expired)
    execute_ignoring_wrong_type(pipeline, 0)


def _remove_expired_days(
    pipeline: RedisClient, keys: RedisKeys, sensor_ids: Sequence[str], cutoff_ms: int
) -> None:
    """Remove only days whose summaries have expired, so that a misconfigured run cannot hide the rest."""
    for sensor_id in sensor_ids:
        pipeline.zrangebyscore(keys.get_days_key(sensor_id), "-inf", cutoff_ms, start=0, num=10)
    replies = zip(sensor_ids, execute_ignoring_wrong_type(pipeline, []), strict=True)
    candidates = [(sensor_id, day) for sensor_id, days in replies for day in days]
    for sensor_id, day in candidates:
        pipeline.exists(keys.get_summaries_key(sensor_id, day))
    for (sensor_id, day), exists in zip(candidates, pipeline.execute(), strict=True):
        if not exists:
            pipeline.zrem(keys.get_days_key(sensor_id), day)
    pipeline.execute()
