"""Open alerts when their levels, rules, sensors, daemons or Redis change, and the history of episodes."""

from dataclasses import replace

import pytest

from sensord.alerts import inactivity, state_store
from sensord.alerts.deletion import delete_alerts
from sensord.alerts.state_store import AlertStateStore
from sensord.domain.alert import Alert
from sensord.store import alert_history
from sensord.store.alert_history import iter_episodes
from sensord.store.daemons import DaemonStatus, write_daemon_status
from tests.support.alerts import JACKHAMMER_RULE
from tests.support.entries import get_now_ms, make_entry, parse_time_ms
from tests.support.servers import wait_until

QUIET_RULE = {"name": "offline", "quiet_s": 600}


@pytest.fixture(autouse=True)
def disable_grace_period(monkeypatch):
    monkeypatch.setattr(inactivity, "GRACE_PERIOD_S", 0)


def run_command(harness, *command):
    with harness.reader.connection.use_client() as client:
        return client.execute_command(*command)


def test_open_alert_is_updated_without_new_records(harness):
    evaluator = harness.create_evaluator(
        {"name": "Loud", "above_db": 70}, sensors={"41": {"label": "Mill Lane"}}
    )
    start_ms = parse_time_ms("2026-06-02T23:15", "Europe/Oslo")
    for index, level in enumerate([-40.0, -20.0]):
        entry = make_entry(start_ms + 10_000 * index, level=level, calibration_db=120, timezone="Europe/Oslo")
        harness.writer.write_outcomes([entry])
        assert harness.evaluate_rules(evaluator) == ["open"]
    [alert] = harness.reader.open_alerts()
    assert (alert.laeq, alert.lamax, alert.level, alert.duration_s) == (100, 105, 100, 20)
    assert alert.message == (
        "Loud: noise at Mill Lane (sensor 41) since Tue 2026-06-02 23:15 CEST for 20 s, "
        "LAeq up to 100.0 dB (limit 70 dB)"
    )
    assert list(iter_episodes(harness.reader.connection)) == [alert]


def test_retired_sensor_closes_episode_of_rule_that_lists_it(harness):
    evaluator = harness.create_evaluator(JACKHAMMER_RULE | {"sensors": ["41"]})
    harness.write_segments("JJ")
    harness.evaluate_rules(evaluator)
    run_command(harness, "ZREM", "sensord:sensors", "41")
    assert harness.evaluate_rules(evaluator, evaluator) == ["open", "removed"]
    assert harness.reader.open_alerts() == []


@pytest.mark.parametrize("is_deleted", [False, True], ids=["retired", "deleted"])
def test_quiet_rule_ignores_listed_sensor_from_removal_until_next_entry(harness, is_deleted):
    rule = QUIET_RULE | {"quiet_s": 0.001, "sensors": ["41"]}
    evaluator = harness.create_evaluator(rule)
    harness.write_segments(".", received_at=get_now_ms() - 700_000)
    wait_until(lambda: harness.evaluate_rules(evaluator))
    run_command(harness, "ZREM", "sensord:sensors", "41")
    if is_deleted:
        delete_alerts(harness.reader.connection, "41")
    restarted = harness.create_evaluator(rule)
    assert harness.evaluate_rules(evaluator, evaluator, restarted, restarted)[-1] == "removed"
    assert harness.reader.open_alerts() == []
    harness.write_segments(".", received_at=get_now_ms() - 600_000)
    assert harness.evaluate_rules(restarted)[-2:] == ["removed", "open"]


def test_imported_recordings_open_no_alert(harness):
    evaluator = harness.create_evaluator(JACKHAMMER_RULE, QUIET_RULE)
    harness.write_segments("JJJ", flags=("imported",), received_at=get_now_ms() - 700_000)
    assert harness.evaluate_rules(evaluator, evaluator) == []


@pytest.mark.parametrize("next_name", [None, "a", "b"], ids=["same process", "restart", "other daemon"])
def test_flush_closes_open_alert_once_and_ongoing_noise_reopens(harness, next_name):
    evaluator = harness.create_evaluator(JACKHAMMER_RULE)
    harness.write_segments("JJ")
    harness.evaluate_rules(evaluator)
    [opened] = harness.reader.open_alerts()
    run_command(harness, "FLUSHALL")
    evaluators = [harness.create_evaluator(JACKHAMMER_RULE, name=next_name)] if next_name else []
    evaluators += [] if next_name == "a" else [evaluator]
    assert harness.evaluate_rules(*evaluators, *evaluators) == ["reset"]
    assert harness.reader.alerts()[0].episode == opened.episode
    harness.write_segments("JJ")
    assert harness.evaluate_rules(*evaluators) == ["reset", "open"]


def test_open_alert_without_evaluator_state_is_closed(harness):
    evaluator = harness.create_evaluator(JACKHAMMER_RULE)
    harness.write_segments("JJ")
    harness.evaluate_rules(evaluator)
    run_command(harness, "DEL", "sensord:episodes:{sensord:alerts}")
    assert harness.evaluate_rules(harness.create_evaluator()) == ["open", "reset"]


def test_failed_group_member_is_reported_instead_of_sensors(harness):
    def report_member(**fields):
        status = DaemonStatus(name="node-2", client_id="secret", group="g", ingesting_since=1, **fields)
        write_daemon_status(harness.reader.connection, status)

    evaluator = harness.create_evaluator(QUIET_RULE | {"quiet_s": 0.05}, group="g")
    report_member(is_running=False)
    harness.write_segments(".", received_at=get_now_ms() - 700_000)
    wait_until(lambda: harness.evaluate_rules(evaluator))
    [alert] = harness.reader.open_alerts()
    assert (alert.kind, alert.daemon, alert.sensor_id) == ("daemon", "node-2", "")
    assert alert.message.startswith("offline: daemon node-2 down since")
    report_member()
    assert harness.evaluate_rules(evaluator) == ["open", "ended", "open"]
    assert [alert.sensor_id for alert in harness.reader.open_alerts()] == ["41"]


def test_sensor_is_not_reported_before_every_member_sends_heartbeat(harness):
    status = DaemonStatus(name="node-2", client_id="id", group="g", ingesting_since=1)
    evaluator = harness.create_evaluator(QUIET_RULE | {"quiet_s": 0.05}, group="g")
    write_daemon_status(harness.reader.connection, status)
    harness.write_segments(".", received_at=(seen_at := get_now_ms()))
    wait_until(lambda: get_now_ms() > seen_at + 100)
    assert harness.evaluate_rules(evaluator, evaluator) == []
    write_daemon_status(harness.reader.connection, status)
    assert harness.evaluate_rules(evaluator) == ["open"]


def test_delete_alerts_closes_open_episode_and_keeps_other_sensors(harness):
    evaluator = harness.create_evaluator(JACKHAMMER_RULE)
    for sensor_id in ("41", "42"):
        harness.write_segments("JJ...JJ", sensor_id=sensor_id)
    harness.evaluate_rules(evaluator)
    run_command(harness, "ZREM", "sensord:sensors", "41")
    assert delete_alerts(harness.reader.connection, "41") == 2
    harness.evaluate_rules(evaluator)
    assert [alert.reason for alert in harness.reader.alerts(sensor_id="41")] == ["removed"]
    assert [alert.sensor_id for alert in iter_episodes(harness.reader.connection)] == ["42", "42"]
    assert delete_alerts(harness.reader.connection, "42", 0, get_now_ms()) == 1
    assert [alert.state for alert in iter_episodes(harness.reader.connection)] == ["open"]


@pytest.fixture
def history(harness, monkeypatch):
    """A store with 12 episodes, two per start time, from sensors whose ids are prefixes of each other."""
    monkeypatch.setattr(alert_history, "EPISODES_PER_PAGE", 3)
    store, template = (
        AlertStateStore(harness.reader.connection),
        Alert(episode="", state="closed", rule="r", started_at=0),
    )
    sensor_ids = ["a", "a 0", "*"]
    store.append_alerts(
        [
            replace(template, episode=f"{i:02}", sensor_id=sensor_ids[i % 3], started_at=i // 2)
            for i in range(12)
        ]
    )
    return store


def list_episode_numbers(store, *arguments, **options):
    return [int(alert.episode) for alert in iter_episodes(store.connection, *arguments, **options)]


@pytest.mark.parametrize("is_migrated", [False, True])
def test_iter_episodes_filters_and_pages(history, is_migrated):
    if is_migrated:
        history.initialize_history()
    assert list_episode_numbers(history) == list(range(11, -1, -1))
    assert list_episode_numbers(history, "a") == [9, 6, 3, 0]
    assert list_episode_numbers(history, None, 1, 3, newest_first=False) == [2, 3, 4, 5]
    assert list_episode_numbers(history, None, 1, 3, after=(2, "05")) == [4, 3, 2]
    assert list_episode_numbers(history, "*", after=(2, "05"), newest_first=False) == [8, 11]


def test_trim_history_applies_age_and_length(history, monkeypatch):
    history.initialize_history()
    history.trim_history(cutoff_ms=2)
    assert min(list_episode_numbers(history)) == 4
    monkeypatch.setattr(state_store, "MAX_HISTORY_LENGTH", 3)
    history.trim_history(cutoff_ms=0)
    assert list_episode_numbers(history) == [11, 10, 9]
