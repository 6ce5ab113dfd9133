"""Deletes a sensor's alerts, for `sensord delete`."""

from sensord.alerts.state_store import AlertStateStore
from sensord.domain.alert import close_alert
from sensord.store.alert_history import iter_episodes
from sensord.store.connection import RedisConnection
from sensord.store.streams import iter_stream_rows


def delete_alerts(
    connection: RedisConnection, sensor_id: str, start: int | None = None, end: int | None = None
) -> int:
    """Delete the sensor's episodes that started in [start, end), and return their number.

    An open episode is closed first. Its closing record stays in the stream, so that destinations receive it.
    With a range, open episodes are kept, because the sensor is still reporting.
    """
    store, is_whole_sensor = AlertStateStore(connection), start is None and end is None
    episodes = list(iter_episodes(connection, sensor_id, start, end))
    episodes = [alert for alert in episodes if is_whole_sensor or alert.state == "closed"]
    if not episodes and not store.has_state():
        return 0
    store.initialize_history()
    episode_ids, stream_key = {alert.episode for alert in episodes}, connection.keys.alerts
    rows = iter_stream_rows(connection, stream_key, "-", "+")
    if stream_ids := [stream_id for stream_id, fields in rows if fields.get("episode") in episode_ids]:
        with connection.use_client() as client:
            client.xdel(stream_key, *stream_ids)
    while is_whole_sensor:
        revision, now_ms = store.get_revision(), connection.get_time_ms()
        open_alerts = [alert for alert in store.read_open_alerts() if alert.sensor_id == sensor_id]
        if store.delete_sensor_state(
            revision, sensor_id, [close_alert(a, "removed", now_ms) for a in open_alerts]
        ):
            store.delete_history(open_alerts)
            break
    store.delete_history(episodes)
    return len(episodes)
