"""The alert evaluation and delivery loops. Each runs in its own thread, so that none blocks tagging."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from threading import Event

from sensord.alerts.evaluator import EVALUATOR_LEASE_NAME, RuleEvaluator
from sensord.alerts.journal import JOURNAL_FILE
from sensord.alerts.sender import DROP_REASONS, AlertSender, post_json
from sensord.alerts.state_store import AlertStateStore, format_lease_holder
from sensord.settings import Settings
from sensord.store.connection import StoreUnavailable
from sensord.store.reader import Reader

log = logging.getLogger(__name__)

POLL_INTERVAL_S = 0.5
ERROR_RETRY_DELAY_S = 30


class AlertService:
    """`publish` blocks until the broker acknowledges. `is_ingesting` is true if segments can reach Redis."""

    def __init__(
        self, settings: Settings, publish: Callable[[str, bytes], None], is_ingesting: Callable[[], bool]
    ) -> None:
        self._publish, self._reader = publish, Reader(settings)
        self._store = store = AlertStateStore(self._reader.connection, format_lease_holder(settings))
        self._webhook, self._mqtt = AlertSender(store, "webhook"), AlertSender(store, "mqtt")
        self.apply_settings(settings)
        journal_path = settings.state_dir / JOURNAL_FILE
        self._evaluator = RuleEvaluator(self._reader, store, settings, is_ingesting, journal_path)

    @property
    def dropped_counts(self) -> dict[tuple[str, str], int]:
        """The number of alerts whose delivery this process abandoned, by destination and reason."""
        counts: dict[tuple[str, str], int] = {}
        for sender in (self._webhook, self._mqtt):
            counts |= {(sender.destination, reason): sender.dropped_counts[reason] for reason in DROP_REASONS}
            counts[sender.destination, "overflow"] = self._store.overflow_counts[sender.destination]
        return counts

    @property
    def delivery_lags_s(self) -> dict[str, float]:
        """The age of the oldest undelivered alert, by destination."""
        return {sender.destination: sender.lag_s for sender in (self._webhook, self._mqtt)}

    def get_thread_targets(self) -> dict[str, Callable[[Event, Callable[[], None]], None]]:
        """Return the blocking loops by thread name. Each takes `stop_event` and `record_heartbeat`."""
        steps = {EVALUATOR_LEASE_NAME: self._evaluate_rules}
        steps |= {sender.destination: sender.send_next_alert for sender in (self._webhook, self._mqtt)}
        return {f"alerts-{name}": partial(self._run_loop, name, step) for name, step in steps.items()}

    def close(self) -> None:
        """Close the Redis connection."""
        self._reader.close()

    def apply_settings(self, settings: Settings) -> None:
        """Replace the rules and destinations. An episode stays open if its rule's name is unchanged."""
        url, topic = settings.alerts.webhook_url, settings.alerts.mqtt_topic
        self._webhook.send_payload = partial(post_json, url.get_secret_value()) if url else None
        self._mqtt.send_payload = partial(self._publish, topic) if topic else None
        self._store.destinations = [s.destination for s in (self._webhook, self._mqtt) if s.send_payload]
        self._settings = settings

    def _evaluate_rules(self) -> bool:
        if self._evaluator.settings is not (settings := self._settings):
            self._evaluator.apply_settings(settings)
        return self._evaluator.evaluate_batch()

    def _run_loop(
        self, name: str, run_step: Callable[[], bool], stop_event: Event, record_heartbeat: Callable[[], None]
    ) -> None:
        delay_s, was_unavailable = 0.0, False
        while not stop_event.wait(delay_s):
            record_heartbeat()
            try:
                delay_s, was_unavailable = 0 if run_step() else POLL_INTERVAL_S, False
            except StoreUnavailable as error:
                if self._settings.alerts.rules and not was_unavailable:
                    log.warning("alert loop %r is paused until Redis is available: %s", name, error)
                delay_s, was_unavailable = POLL_INTERVAL_S, True
            except Exception:
                log.exception("alert loop %r failed, retrying in %g s", name, ERROR_RETRY_DELAY_S)
                delay_s = ERROR_RETRY_DELAY_S
        with suppress(StoreUnavailable):
            self._store.acquire_lease(name, ttl_s=0)
