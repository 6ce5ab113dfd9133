"""Reads the stream of rejections."""

import threading
from collections import defaultdict, deque

from sensord.domain.entry import Rejection
from sensord.domain.timezones import DAY_MS
from sensord.store.connection import RedisConnection
from sensord.store.streams import StreamRow, iter_stream_rows

MAX_REJECTION_COUNT = 10_000


def parse_rejection(row: StreamRow) -> Rejection:
    """Return the rejection in a stream row, with the stream id as its identity."""
    stream_id, fields = row
    return Rejection(
        sensor_id=fields["sensor_id"],
        topic=fields["topic"],
        reason=fields["reason"],
        detail=fields["detail"],
        received_at=int(fields["received_at"]),
        identity=stream_id,
    )


class RecentRejections:
    """A thread-safe cache of the stream, so that polling reads only the new rows."""

    def __init__(self, connection: RedisConnection) -> None:
        self._connection = connection
        self._rejections: deque[Rejection] = deque(maxlen=MAX_REJECTION_COUNT)
        self._lock = threading.Lock()

    def group_by_sensor(self, now_ms: float) -> dict[str, list[Rejection]]:
        """Return each sensor's rejections of the last 24 hours, oldest first."""
        key, by_sensor = self._connection.keys.rejected, defaultdict(list)
        with self._lock:
            first = f"({self._rejections[-1].identity}" if self._rejections else "-"
            self._rejections.extend(map(parse_rejection, iter_stream_rows(self._connection, key, first, "+")))
            with self._connection.use_client() as client:
                stored_count = client.xlen(key)
            if stored_count < len(self._rejections):  # Rows were deleted.
                self._rejections.clear()
                self._rejections.extend(
                    map(parse_rejection, iter_stream_rows(self._connection, key, "-", "+"))
                )
            for rejection in self._rejections:
                if rejection.sensor_id and now_ms - rejection.received_at < DAY_MS:
                    by_sensor[rejection.sensor_id].append(rejection)
        return dict(by_sensor)
