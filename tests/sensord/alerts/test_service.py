import json
import threading
from contextlib import ExitStack
from datetime import datetime
from zoneinfo import ZoneInfo

from sensord.alerts import evaluator as evaluator_module
from sensord.alerts import inactivity
from sensord.alerts.state_store import AlertStateStore
from tests.support.alerts import JACKHAMMER_RULE, AlertHarness, run_alert_service, run_webhook_server
from tests.support.entries import get_now_ms
from tests.support.servers import wait_until


def test_episode_opens_and_closes_once_across_restarts(harness):
    evaluator = harness.create_evaluator(JACKHAMMER_RULE)
    harness.write_segments(".J")
    assert harness.evaluate_rules(evaluator) == []
    harness.write_segments("J")
    assert harness.evaluate_rules(harness.create_evaluator(JACKHAMMER_RULE)) == ["open"]
    assert [(a.rule, a.sensor_id, a.tag) for a in harness.reader.open_alerts()] == [
        ("works", "41", "fine.jackhammer")
    ]
    harness.write_segments("J" * 120 + "...")
    assert harness.evaluate_rules(
        harness.create_evaluator(JACKHAMMER_RULE), harness.create_evaluator(JACKHAMMER_RULE)
    ) == ["open", "ended"]
    assert harness.reader.open_alerts() == []


def test_stalled_evaluator_with_expired_lease_cannot_duplicate_alert(harness, monkeypatch):
    monkeypatch.setattr(AlertStateStore, "acquire_lease", lambda *_: get_now_ms())
    stalled, other = (
        harness.create_evaluator(JACKHAMMER_RULE),
        harness.create_evaluator(JACKHAMMER_RULE, name="b"),
    )
    harness.evaluate_rules(stalled)
    harness.write_segments("JJ")
    commit = AlertStateStore.commit_state

    def commit_after_other_evaluator(*arguments):
        monkeypatch.setattr(AlertStateStore, "commit_state", commit)
        other.evaluate_batch()
        return commit(*arguments)

    monkeypatch.setattr(AlertStateStore, "commit_state", commit_after_other_evaluator)
    assert harness.evaluate_rules(stalled, stalled, other) == ["open"]
    harness.write_segments("...")
    assert harness.evaluate_rules(stalled, other) == ["open", "ended"]


def test_new_rule_ignores_entries_written_before_activation(harness):
    harness.write_segments("JJ...")
    written_at = get_now_ms()
    wait_until(lambda: get_now_ms() > written_at + 100)
    assert harness.evaluate_rules(harness.create_evaluator(JACKHAMMER_RULE)) == []


def test_backlog_is_replayed_after_debounce(harness, monkeypatch):
    evaluator, backlog = harness.create_evaluator(JACKHAMMER_RULE), harness.make_segments(".JJJ...")
    harness.write_segments("....")
    harness.evaluate_rules(evaluator)
    harness.writer.write_outcomes(backlog)
    monkeypatch.setattr(evaluator_module, "BACKLOG_DEBOUNCE_MS", 10**9)
    assert harness.evaluate_rules(evaluator) == []
    monkeypatch.setattr(evaluator_module, "BACKLOG_DEBOUNCE_MS", 0)
    assert harness.evaluate_rules(evaluator, evaluator) == ["open", "ended"]


def test_edited_rule_keeps_episode_and_removed_rule_closes_it(harness):
    evaluator = harness.create_evaluator(JACKHAMMER_RULE)
    harness.write_segments("JJ")
    harness.evaluate_rules(evaluator)
    harness.write_segments("JJ")
    assert harness.evaluate_rules(harness.create_evaluator(JACKHAMMER_RULE | {"threshold": 0.9})) == ["open"]
    assert harness.evaluate_rules(harness.create_evaluator()) == ["open", "removed"]


def test_episode_closes_after_max_gap(harness):
    evaluator = harness.create_evaluator(JACKHAMMER_RULE | {"max_gap_s": 0.05})
    harness.write_segments("JJ")
    wait_until(lambda: harness.evaluate_rules(evaluator) == ["open", "no_data"])


def test_rule_filters_sensors_and_warns_once_if_unmatchable(harness, caplog):
    unmatchable_rules = [{"name": "owls", "tag": "owl"}, {"name": "loud", "above_db": 10}]
    evaluator = harness.create_evaluator(JACKHAMMER_RULE | {"sensors": ["42"]}, *unmatchable_rules)
    harness.write_segments("JJJ")
    assert harness.evaluate_rules(evaluator) == []
    assert (caplog.text.count("has no tag 'owl'"), caplog.text.count("has no calibration_db")) == (1, 1)


def test_inactivity_alert_opens_once_and_only_while_ingesting(harness, monkeypatch):
    monkeypatch.setattr(inactivity, "GRACE_PERIOD_S", 0)
    rule = {"name": "offline", "quiet_s": 600}
    harness.write_segments(".", received_at=(last_seen_at := get_now_ms() - 700_000))
    harness.is_ingesting = False
    assert harness.evaluate_rules(harness.create_evaluator(rule)) == []
    harness.is_ingesting = True
    assert harness.evaluate_rules(harness.create_evaluator(rule), harness.create_evaluator(rule)) == ["open"]
    assert harness.reader.open_alerts()[0].started_at == last_seen_at
    harness.write_segments(".")
    assert harness.evaluate_rules(harness.create_evaluator(rule)) == ["open", "ended"]


def test_inactivity_alert_is_suppressed_during_grace_period(harness):
    harness.write_segments(".", received_at=get_now_ms() - 700_000)
    assert harness.evaluate_rules(harness.create_evaluator({"name": "offline", "quiet_s": 600})) == []


def test_inactivity_alert_opens_for_listed_sensor_without_data(harness):
    evaluator = harness.create_evaluator({"name": "offline", "quiet_s": 0.05, "sensors": ["new"]})
    wait_until(lambda: harness.evaluate_rules(evaluator) == ["open"])
    assert harness.evaluate_rules(evaluator, evaluator) == ["open"]


def test_schedule_of_sensor_without_data_uses_configured_timezone(harness):
    hour = datetime.now(ZoneInfo("Asia/Tokyo")).hour
    rule = {"name": "offline", "quiet_s": 0.05, "sensors": ["new"], "during": f"{hour}-{(hour + 2) % 24}"}
    settings = harness.make_settings(rule, settings={"timezone": "Asia/Tokyo"})
    with run_alert_service(settings, raise_connection_error):
        wait_until(harness.reader.open_alerts, 20)


def test_removed_sensor_closes_episode(harness, monkeypatch):
    monkeypatch.setattr(inactivity, "GRACE_PERIOD_S", 0)
    evaluator = harness.create_evaluator({"name": "offline", "quiet_s": 600})
    harness.write_segments(".", received_at=get_now_ms() - 700_000)
    harness.evaluate_rules(evaluator)
    with harness.reader.connection.use_client() as client:
        client.zrem("sensord:sensors", "41")
    assert harness.evaluate_rules(evaluator) == ["open", "removed"]


def test_evaluator_without_rules_writes_no_keys(harness):
    assert harness.evaluate_rules(harness.create_evaluator()) == []
    with harness.reader.connection.use_client() as client:
        assert client.keys() == []


def raise_connection_error(topic, payload):
    raise ConnectionError("broker unavailable")


def test_webhook_is_retried_in_order_while_mqtt_is_unavailable(harness, caplog):
    with (
        run_webhook_server([503, 307]) as (url, requests),
        run_alert_service(
            harness.make_settings(JACKHAMMER_RULE, webhook_url=url, mqtt_topic="alerts"),
            raise_connection_error,
        ),
    ):
        harness.write_segments("JJ...")
        wait_until(lambda: len(requests) == 4)
    assert [body["state"] for *_, body in requests] == ["open", "open", "open", "closed"]
    assert {request[:2] for request in requests} == {("/hook?key=s3cret", "Basic bWU6czNjcmV0")}
    assert len({body["id"] for *_, body in requests}) == 2
    assert "status 503" in caplog.text
    assert "s3cret" not in caplog.text


def test_non_retryable_status_does_not_block_next_alert(harness):
    with (
        run_webhook_server([400]) as (url, requests),
        run_alert_service(harness.make_settings(JACKHAMMER_RULE, webhook_url=url), raise_connection_error),
    ):
        harness.write_segments("JJ...")
        wait_until(lambda: len(requests) == 2)
    assert [body["state"] for *_, body in requests] == ["open", "closed"]


def test_instances_on_cluster_fail_over_and_deliver_each_alert_once(redis_cluster, tmp_path):
    published = []

    def run_instance(name, publish=lambda *message: published.append(message)):
        return run_alert_service(
            harness.make_settings(JACKHAMMER_RULE, name=name, mqtt_topic="noise/alerts"), publish
        )

    with ExitStack() as stack:
        harness = AlertHarness(redis_cluster.url, stack, tmp_path)
        publish_attempted = threading.Event()
        with run_instance("a", lambda *message: (publish_attempted.set(), raise_connection_error(*message))):
            for sensor_id in "xyz":
                harness.write_segments("JJ", sensor_id=sensor_id)
            wait_until(publish_attempted.is_set)
        with run_instance("b"), run_instance("c"):
            for sensor_id in "xyz":
                harness.write_segments("...", sensor_id=sensor_id)
            wait_until(lambda: len(published) >= 6)
        assert sorted(harness.evaluate_rules()) == ["ended"] * 3 + ["open"] * 3
    bodies = [json.loads(payload) for topic, payload in published if topic == "noise/alerts"]
    assert sorted((b["sensor_id"], b["state"]) for b in bodies) == [
        (s, t) for s in "xyz" for t in ("closed", "open")
    ]


def test_service_recovers_from_redis_outage_and_reloads_rules(harness, redis_server):
    redis_server.stop()
    with run_alert_service(harness.make_settings(JACKHAMMER_RULE), raise_connection_error) as alerts:
        redis_server.start()
        harness.write_segments("JJ")
        wait_until(lambda: harness.evaluate_rules() == ["open"])
        alerts.apply_settings(harness.make_settings())
        wait_until(lambda: harness.evaluate_rules() == ["open", "removed"])
