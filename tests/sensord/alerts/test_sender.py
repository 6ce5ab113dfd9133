import json
import time
from functools import partial

import pytest

from sensord.alerts import sender as sender_module
from sensord.alerts import state_store
from sensord.alerts.sender import AlertSender, post_json
from sensord.alerts.state_store import AlertStateStore
from sensord.domain.alert import Alert
from sensord.util.backoff import ExponentialBackoff
from tests.support.alerts import run_webhook_server
from tests.support.servers import wait_until


@pytest.fixture
def store(harness):
    store = AlertStateStore(harness.reader.connection, "a")
    store.destinations = ["webhook"]
    return store


@pytest.fixture
def sender(store, monkeypatch):
    monkeypatch.setattr(ExponentialBackoff, "record_failure", lambda _: 0)
    return AlertSender(store, "webhook")


def append_alerts(store, *names):
    """Append one alert per name, such as "a open"."""
    pairs = map(str.split, names)
    store.append_alerts([Alert(episode=e, state=s, rule="r", sensor_id="41", started_at=0) for e, s in pairs])


def list_received(requests):
    return [f"{body['episode']} {body['state']}" for *_, body in requests]


def send_until(sender, condition):
    wait_until(lambda: [sender.send_next_alert() for _ in range(10)] and condition())


def test_outage_keeps_alerts_beyond_stream_length_and_counts_overflow(store, sender, monkeypatch):
    monkeypatch.setattr(state_store, "MAX_STREAM_LENGTH", 10)
    monkeypatch.setattr(state_store, "MAX_UNDELIVERED_STREAM_LENGTH", 30)
    append_alerts(store, *(f"{index} closed" for index in range(30)))
    assert store.overflow_counts["webhook"] == 0
    append_alerts(store, "30 closed", "31 closed")
    payloads = []
    sender.send_payload = payloads.append
    while sender.send_next_alert():
        pass
    assert [int(json.loads(payload)["episode"]) for payload in payloads] == list(range(2, 32))
    append_alerts(store, "32 closed")
    with store.connection.use_client() as client:
        assert (client.xlen("sensord:alerts"), store.overflow_counts["webhook"]) == (10, 2)


def test_unavailable_webhook_preserves_order(store, sender):
    with run_webhook_server([503] * 8) as (url, requests):
        sender.send_payload = partial(post_json, url)
        append_alerts(store, "a open", "b open")
        send_until(sender, lambda: len(requests) == 10)
    assert list_received(requests) == ["a open"] * 9 + ["b open"]


def test_failing_alert_is_deferred_with_its_episode_and_delivered_later(store, sender, monkeypatch):
    statuses = {"a": 500, "b": 204}
    monkeypatch.setattr(sender_module, "MIN_DEFERRAL_MS", 0)
    with run_webhook_server(get_default_status=lambda body: statuses[body["episode"]]) as (url, requests):
        sender.send_payload = partial(post_json, url)
        append_alerts(store, "a open", "b open", "a closed", "b closed")
        send_until(sender, lambda: "b closed" in list_received(requests))
        assert list_received(requests)[:5] == ["a open"] * 3 + ["b open", "b closed"]
        assert "a closed" not in list_received(requests)
        assert sender.lag_s > 0
        statuses["a"] = 204
        send_until(sender, lambda: sender.lag_s == 0)
    assert list_received(requests)[-2:] == ["a open", "a closed"]
    assert not sender.dropped_counts


def test_unanswered_alert_is_counted_after_three_requests(store, sender, monkeypatch):
    monkeypatch.setattr(sender_module, "MIN_DEFERRAL_MS", 0)
    monkeypatch.setattr(sender_module, "RESPONSE_TIMEOUT_S", 0.05)
    with run_webhook_server(get_default_status=lambda _: None) as (url, requests):
        sender.send_payload = partial(post_json, url)
        append_alerts(store, "a open", "b open")
        send_until(sender, lambda: sender.dropped_counts == {"timeout": 2} and len(requests) == 6)
    assert sorted(list_received(requests)) == ["a open"] * 3 + ["b open"] * 3


def test_webhook_slower_than_connect_timeout_is_delivered_once(store, sender, monkeypatch):
    monkeypatch.setattr(sender_module, "CONNECT_TIMEOUT_S", 0.2)
    with run_webhook_server(get_default_status=lambda _: time.sleep(0.3) or 204) as (url, requests):
        sender.send_payload = partial(post_json, url)
        append_alerts(store, "a open")
        send_until(sender, lambda: requests and sender.lag_s == 0)
    assert (len(requests), sender.dropped_counts) == (1, {})


def test_rejected_and_expired_alerts_are_counted(store, sender, monkeypatch):
    with run_webhook_server([422]) as (url, _):
        sender.send_payload = partial(post_json, url)
        append_alerts(store, "a open", "b open")
        sender.send_next_alert()
        monkeypatch.setattr(sender_module, "MAX_ALERT_AGE_DAYS", -1)
        sender.send_next_alert()
    assert sender.dropped_counts == {"rejected": 1, "expired": 1}
