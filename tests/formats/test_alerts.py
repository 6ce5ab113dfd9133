"""Alert state in Redis, as commit 6790f67 wrote it.

That commit's writer, evaluator and webhook sender ran against Redis with the rules in rules.json.
keys.json is a dump of the keys, without TTLs, leases, deduplication markers or summaries. It holds:

- sensor 41: an open episode of the rule "works";
- sensor 42: two matching entries that were written after the last evaluation;
- sensor 43: a closed episode, and one out-of-order match that is pending replay;
- sensor 44: no entries, and an open episode of the inactivity rule "offline".

The webhook cursor is at the last alert. No assertion depends on the current date.
"""

import json
from pathlib import Path

import pytest
from redis import Redis

from sensord.alerts.evaluator import RuleEvaluator
from sensord.alerts.journal import OpenAlertJournal
from sensord.alerts.sender import AlertSender, DeferredEpisode
from sensord.alerts.state import format_activation_key, serialize_sensor_state
from sensord.alerts.state_store import AlertStateStore
from sensord.settings import Settings
from sensord.settings.alert_rules import Rule
from sensord.store.alert_history import iter_episodes
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from tests.support.entries import make_entry

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures/v1/alerts"
DUMP = json.loads((FIXTURE_DIRECTORY / "keys.json").read_text())
RULES = json.loads((FIXTURE_DIRECTORY / "rules.json").read_text())
STATE_KEY = "sensord:episodes:{sensord:alerts}"
STORED_ALERTS = list(DUMP["sensord:alerts"]["value"].values())
START_MS = 1_748_779_200_000


def restore_keys(client, dump):
    for key, item in dump.items():
        if item["type"] == "string":
            client.set(key, item["value"])
        elif item["type"] == "hash":
            client.hset(key, mapping=item["value"])
        elif item["type"] == "zset":
            client.zadd(key, item["value"])
        else:
            for stream_id, fields in item["value"].items():
                client.xadd(key, fields, stream_id)


@pytest.fixture
def client(redis_server):
    with Redis.from_url(redis_server.url, decode_responses=True) as client:
        restore_keys(client, DUMP)
        yield client


@pytest.fixture
def settings(redis_server, client):
    return Settings(redis_url=redis_server.url, name="a", timezone="UTC", alerts={"rules": RULES})


def evaluate_rules(settings):
    """Run a new evaluator, as after a restart, until it has no pending work."""
    with Reader(settings) as reader:
        evaluator = RuleEvaluator(reader, AlertStateStore(reader.connection, "a"), settings, lambda: True)
        while evaluator.evaluate_batch():
            pass


def write_segments(settings, sensor_id, first_index, probabilities):
    with Writer(settings) as writer:
        for index, probability in enumerate(probabilities, first_index):
            levels = {"level": -40.0, "calibration_db": 120}
            start_ms = START_MS + 10_000 * index
            writer.write_outcomes(
                [make_entry(start_ms, sensor_id=sensor_id, jackhammer=probability, **levels)]
            )


def read_alert_rows(client, sensor_id):
    return [fields for _, fields in client.xrange("sensord:alerts") if fields["sensor_id"] == sensor_id]


def test_stored_alerts_round_trip(settings):
    with Reader(settings) as reader:
        for alert, stored in zip(reversed(reader.alerts()), STORED_ALERTS, strict=True):
            assert alert.to_redis_fields().items() >= stored.items()
        assert {alert.sensor_id for alert in reader.open_alerts()} == {"41", "44"}


def test_episodes_are_listed_before_and_after_migration(settings):
    with Reader(settings) as reader:
        before = list(iter_episodes(reader.connection))
        AlertStateStore(reader.connection).initialize_history()
        assert list(iter_episodes(reader.connection)) == before
    assert sorted((a.sensor_id, a.state) for a in before) == [
        ("41", "open"),
        ("43", "closed"),
        ("44", "open"),
    ]


def test_evaluator_state_round_trips(settings, client):
    with Reader(settings) as reader:
        store = AlertStateStore(reader.connection, "a")
        revision, activation_times, sensors = store.load_state()
        new_revision = store.commit_state(revision, activation_times, sensors, [])
        assert store.load_state() == (new_revision, activation_times, sensors)
    assert sorted(sensors) == ["41", "43", "44"]


@pytest.mark.parametrize("field_name", Rule.model_fields)
def test_activation_key_depends_on_every_rule_field(field_name):
    rule = Rule(**RULES[0])
    assert format_activation_key(rule.model_copy(update={field_name: "new"})) != format_activation_key(rule)


def test_open_episode_stays_open_and_closes_once(settings, client):
    [opened] = read_alert_rows(client, "41")
    evaluate_rules(settings)
    write_segments(settings, "41", 3, [0.95, 0.9])
    evaluate_rules(settings)
    assert read_alert_rows(client, "41") == [opened]
    assert client.hexists("sensord:open:{sensord:alerts}", opened["episode"])

    write_segments(settings, "41", 5, [0.0] * 4)
    evaluate_rules(settings)
    evaluate_rules(settings)
    [_, closed] = read_alert_rows(client, "41")
    assert {key: closed[key] for key in opened} == opened | {
        "state": "closed",
        "ended_at": str(START_MS + 50_000),
        "probability": "0.95",
        "reason": "ended",
        "message": "works: jackhammer at sensor 41 from Sun 2025-06-01 12:00 UTC for 40 s, "
        "LAeq up to 80.0 dB (limit 70 dB); ended",
    }
    assert not client.hexists("sensord:open:{sensord:alerts}", opened["episode"])


def test_rule_activation_times_are_preserved(settings, client):
    evaluate_rules(settings)
    assert client.hget(STATE_KEY, "since") == DUMP[STATE_KEY]["value"]["since"]
    assert [row["state"] for row in read_alert_rows(client, "42")] == ["open"]


def test_late_matches_do_not_reopen_closed_episode(settings, client):
    write_segments(settings, "43", 12, [0.9, 0.9])
    evaluate_rules(settings)
    assert [row["state"] for row in read_alert_rows(client, "43")] == ["open", "closed"]


def test_inactivity_episode_closes_when_sensor_reports(settings, client):
    # The fixture's quiet_s of 0.05 would expire between the write and the evaluation.
    rules = [rule | {"quiet_s": 600} if "quiet_s" in rule else rule for rule in RULES]
    settings = Settings(redis_url=settings.redis_url, name="a", timezone="UTC", alerts={"rules": rules})
    evaluate_rules(settings)
    [opened] = read_alert_rows(client, "44")
    write_segments(settings, "44", 0, [0.0])
    evaluate_rules(settings)
    [_, closed] = read_alert_rows(client, "44")
    assert (closed["episode"], closed["reason"]) == (opened["episode"], "ended")


def test_sender_resumes_at_stored_cursor(settings):
    evaluate_rules(settings)
    payloads = []
    with Reader(settings) as reader:
        sender = AlertSender(AlertStateStore(reader.connection, "a"), "webhook")
        sender.send_payload = payloads.append
        while sender.send_next_alert():
            pass
    [body] = map(json.loads, payloads)
    assert list(body)[: len(STORED_ALERTS[0]) + 1] == ["id", *STORED_ALERTS[0]]
    assert (body["sensor_id"], body["ended_at"], body["laeq"], body["late"]) == ("42", None, 80.0, True)


def test_version_2_state_history_deferred_alerts_and_journal_open(redis_server):
    """The fixture has an open limit episode, whose opening record is deferred for the webhook."""
    directory = Path(__file__).parent / "fixtures/v2/alerts"
    dump = json.loads((directory / "keys.json").read_text())
    with Reader(redis_server.url) as reader, reader.connection.use_client() as client:
        restore_keys(client, dump)
        store = AlertStateStore(reader.connection, "a")
        [alert] = iter_episodes(reader.connection, "41")
        assert (alert.quantity_name, alert.level, alert.duration_s) == ("LAeq,15min", 71.25, 120)
        assert serialize_sensor_state(store.load_state()[2]["41"]) == dump[STATE_KEY]["value"]["sensor:41"]
        [text] = client.hvals("sensord:deferred:webhook:{sensord:alerts}")
        assert list(DeferredEpisode.model_validate_json(text).alerts.values()) == [alert]
        assert OpenAlertJournal(store, directory / "open-alerts.json").alerts == (alert,)
