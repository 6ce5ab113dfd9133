"""Delivers alerts to a webhook or an MQTT topic, at least once.

While a destination is unavailable, its oldest alert is retried, which preserves the order. An alert that
fails for another reason is deferred with the rest of its episode, which prevents head-of-line blocking.
"""

import base64
import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import unquote, urlsplit

from pydantic import Field

from sensord.alerts.state_store import AlertStateStore
from sensord.domain.alert import Alert
from sensord.domain.timezones import DAY_MS, HOUR_MS
from sensord.store.streams import parse_stream_id
from sensord.util.backoff import ExponentialBackoff
from sensord.util.errors import SensordError
from sensord.util.serialization import StoredModel

log = logging.getLogger(__name__)

CONNECT_TIMEOUT_S = 10
RESPONSE_TIMEOUT_S = 30
LEASE_TTL_S = 60
MAX_ALERT_AGE_DAYS = 3
NON_RETRYABLE_STATUSES = (400, 413, 422)  # These reject one payload.
UNAVAILABLE_STATUSES = (429, 502, 503, 504)
ATTEMPTS_BEFORE_DEFERRAL = 3
MAX_TIMEOUT_COUNT = 3  # The webhook has received these requests, so more would probably be duplicates.
MAX_DEFERRED_EPISODE_COUNT = 100  # More failing episodes than this indicate an outage.
MIN_DEFERRAL_MS = 30_000
DROP_REASONS = ("rejected", "timeout", "expired", "overflow")


class PermanentDeliveryError(SensordError):
    """The destination rejected the alert, which must not be retried."""


class RequestFailedError(SensordError):
    """The destination received the alert and failed, possibly because of its content."""


class ResponseTimeoutError(RequestFailedError):
    """The destination received the alert and did not respond in time."""


class DeferredEpisode(StoredModel):
    """The undelivered alerts of one episode, by stream ID and in order."""

    alerts: dict[str, Alert] = Field(alias="alerts")
    retry_at: int = Field(alias="retry_at")
    timeout_count: int = Field(default=0, alias="timeout_count")  # Of the first alert.


def post_json(url: str, body: bytes) -> None:
    """POST `body` directly to `url`, ignoring proxies and redirects. Raises unless the status is 2xx."""
    parts = urlsplit(url)
    headers = {"Content-Type": "application/json", "User-Agent": "sensord"}
    if parts.username is not None:
        credentials = f"{unquote(parts.username)}:{unquote(parts.password or '')}"
        headers["Authorization"] = f"Basic {base64.b64encode(credentials.encode()).decode()}"
    connection_type = HTTPSConnection if parts.scheme == "https" else HTTPConnection
    with closing(connection_type(parts.netloc.rpartition("@")[2], timeout=CONNECT_TIMEOUT_S)) as connection:
        connection.request("POST", f"{parts.path or '/'}?{parts.query}".removesuffix("?"), body, headers)
        connection.sock.settimeout(RESPONSE_TIMEOUT_S)
        try:
            status = connection.getresponse().status
        except TimeoutError:
            raise ResponseTimeoutError(
                f"the webhook did not respond within {RESPONSE_TIMEOUT_S:g} s"
            ) from None
        except (HTTPException, OSError) as error:
            raise RequestFailedError(f"the webhook sent no valid response: {type(error).__name__}") from None
    if not 200 <= status < 300:
        error_type = SensordError if status in UNAVAILABLE_STATUSES else RequestFailedError
        error_type = PermanentDeliveryError if status in NON_RETRYABLE_STATUSES else error_type
        raise error_type(f"the webhook returned HTTP status {status}")


class AlertSender:
    """Delivers to one destination. Its cursor and deferred alerts are in Redis, so any daemon can resume."""

    def __init__(self, store: AlertStateStore, destination: str) -> None:
        self._store, self.destination = store, destination
        self._cursor_key = store.get_cursor_key(destination)
        self._deferred_key = store.get_key(f"deferred:{destination}")  # Hash: DeferredEpisode by episode ID.
        self.send_payload: Callable[[bytes], None] | None = None  # None disables the destination.
        self.dropped_counts: Counter[str] = Counter()  # By reason.
        self.lag_s = 0.0  # The age of the oldest undelivered alert, or 0 if another daemon delivers.
        self._enabled_at_s = time.monotonic()  # A new destination does not receive earlier alerts.
        self._backoff, self._retry_at_s = ExponentialBackoff(0.5, 30), 0.0
        self._request_failure_count = 0

    def send_next_alert(self) -> bool:
        """Make at most one delivery attempt, and return whether more may be pending."""
        if self.send_payload is None:
            self._enabled_at_s, self.lag_s = time.monotonic(), 0
            return False
        if time.monotonic() < self._retry_at_s:
            return False
        if not (now_ms := self._store.acquire_lease(self.destination, LEASE_TTL_S)):
            self.lag_s = 0
            return False
        enabled_at_ms = now_ms - round((time.monotonic() - self._enabled_at_s) * 1000) - 1
        with self._store.connection.use_client() as client:
            client.set(self._cursor_key, f"{enabled_at_ms}-0", nx=True)
            rows = client.xrange(
                self._store.connection.keys.alerts, f"({client.get(self._cursor_key)}", count=1
            )
            texts = client.hgetall(self._deferred_key)
        deferred = {episode: DeferredEpisode.model_validate_json(text) for episode, text in texts.items()}
        stream_ids = [row[0] for row in rows] + [next(iter(item.alerts)) for item in deferred.values()]
        self.lag_s = max((now_ms - parse_stream_id(i)[0] for i in stream_ids), default=0) / 1000
        due = min(deferred.values(), key=lambda item: item.retry_at, default=None)
        # New alerts come first, unless they are failing and cannot be deferred.
        if rows and not (due and due.retry_at <= now_ms and len(deferred) >= MAX_DEFERRED_EPISODE_COUNT):
            return self._send_stream_alert(rows[0][0], Alert.from_redis_fields(rows[0][1]), deferred, now_ms)
        if due and due.retry_at <= now_ms:
            self._retry_deferred(due, now_ms)
            return True
        return False

    def _send_stream_alert(
        self, stream_id: str, alert: Alert, deferred: dict[str, DeferredEpisode], now_ms: int
    ) -> bool:
        if item := deferred.get(alert.episode):
            self._save_deferred(
                alert.episode, item.model_copy(update={"alerts": item.alerts | {stream_id: alert}})
            )
        elif error := self._attempt_delivery(stream_id, alert, now_ms):
            is_timeout = isinstance(error, ResponseTimeoutError)
            self._request_failure_count += isinstance(error, RequestFailedError)
            is_deferrable = is_timeout or self._request_failure_count >= ATTEMPTS_BEFORE_DEFERRAL
            if not is_deferrable or len(deferred) >= MAX_DEFERRED_EPISODE_COUNT:
                if not self._backoff.failure_count:
                    log.warning(
                        "alert delivery by %s failed, retrying with backoff: %s", self.destination, error
                    )
                self._retry_at_s = time.monotonic() + self._backoff.record_failure()
                return False
            log.warning("deferring alert %s for %s: %s", stream_id, self.destination, error)
            retry_at = _compute_retry_time(stream_id, now_ms)
            item = DeferredEpisode(
                alerts={stream_id: alert}, retry_at=retry_at, timeout_count=int(is_timeout)
            )
            self._save_deferred(alert.episode, item)
        else:
            self._backoff.reset()
        self._request_failure_count = 0
        with self._store.connection.use_client() as client:
            client.set(self._cursor_key, stream_id)
        return True

    def _retry_deferred(self, item: DeferredEpisode, now_ms: int) -> None:
        (stream_id, alert), *remaining = item.alerts.items()
        error = self._attempt_delivery(stream_id, alert, now_ms)
        timeout_count = item.timeout_count + isinstance(error, ResponseTimeoutError)
        if error and timeout_count < MAX_TIMEOUT_COUNT:
            retry_at = _compute_retry_time(stream_id, now_ms)
            item = DeferredEpisode(alerts=item.alerts, retry_at=retry_at, timeout_count=timeout_count)
        else:
            if error:
                self._drop_alert(stream_id, "timeout", error)
            item = DeferredEpisode(alerts=dict(remaining), retry_at=now_ms)
        self._save_deferred(alert.episode, item)

    def _attempt_delivery(self, stream_id: str, alert: Alert, now_ms: int) -> Exception | None:
        """Return the error if the alert needs a retry, or None if it was delivered or dropped."""
        if now_ms - parse_stream_id(stream_id)[0] > MAX_ALERT_AGE_DAYS * DAY_MS:
            self._drop_alert(stream_id, "expired", f"the alert is older than {MAX_ALERT_AGE_DAYS} days")
            return None
        try:
            if (send_payload := self.send_payload) is None:
                raise SensordError("the destination was disabled")
            send_payload(json.dumps({"id": stream_id, **alert.to_json_object()}).encode())
        except PermanentDeliveryError as error:
            self._drop_alert(stream_id, "rejected", error)
        except Exception as error:  # Every other transport error is retried.
            return error
        return None

    def _drop_alert(self, stream_id: str, reason: str, cause: object) -> None:
        self.dropped_counts[reason] += 1
        log.error("dropping alert %s for %s: %s", stream_id, self.destination, cause)

    def _save_deferred(self, episode: str, item: DeferredEpisode) -> None:
        with self._store.connection.use_client() as client:
            if item.alerts:
                client.hset(self._deferred_key, episode, item.model_dump_json())
            else:
                client.hdel(self._deferred_key, episode)


def _compute_retry_time(stream_id: str, now_ms: int) -> int:
    """Back off exponentially, by waiting for half of the alert's age."""
    return now_ms + min(max((now_ms - parse_stream_id(stream_id)[0]) // 2, MIN_DEFERRAL_MS), HOUR_MS)
