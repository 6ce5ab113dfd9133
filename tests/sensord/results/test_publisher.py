import json
import os
import subprocess
from contextlib import closing
from pathlib import Path

import pytest
from redis import Redis

from sensord.mqtt.outgoing import OutgoingQueue
from sensord.mqtt.transient_client import TransientClient
from sensord.results.publisher import ResultPublisher
from sensord.settings import Settings, load_settings
from sensord.store.reader import Reader
from sensord.store.writer import Writer
from sensord.util.errors import SettingsError
from tests.support.daemon import SensorClient, make_wav, run_daemon
from tests.support.entries import get_now_ms, make_entry
from tests.support.servers import run_secure_broker

HOME_ASSISTANT_PYTHON = os.environ.get("SENSORD_TEST_HOME_ASSISTANT_PYTHON")
HOME_ASSISTANT_SCRIPT = Path(__file__).parents[2] / "support/home_assistant.py"


@pytest.fixture
def settings(redis_server):
    return Settings(redis_url=redis_server.url, results={"enabled": True})


def write_entries(settings, *entries):
    with Writer(settings) as writer:
        writer.write_outcomes(entries)


def create_poller(settings):
    """Return an outgoing queue, and a function that polls once and returns the new messages by topic."""
    outgoing = OutgoingQueue()
    outgoing.is_connected = True
    publisher = ResultPublisher(lambda: settings, outgoing)

    def poll_messages():
        with Reader(settings) as reader:
            publisher.publish_changes(reader)
        return {message.topic: message.payload for message in outgoing.iter_queued()}

    return outgoing, poll_messages


def test_publisher_sends_changes_only_and_everything_after_reconnect(settings):
    outgoing, poll_messages = create_poller(settings)
    write_entries(settings, make_entry(get_now_ms() - 20_000, calibration_db=110, jackhammer=0.9))
    messages = poll_messages()
    state = json.loads(messages["sensord/results/41/state"])
    assert (state["laeq"], state["names"], state["faults"]) == (60, ["machinery-impact", "jackhammer"], [])
    assert messages["sensord/results/41/availability"] == messages["sensord/results/status"] == b"online"
    assert poll_messages() == {}
    write_entries(settings, make_entry())
    assert "sensord/results/41/state" in poll_messages()
    outgoing.connection_count += 1
    assert poll_messages().keys() == messages.keys()


def test_publisher_marks_old_recording_offline_and_gives_silence_no_level(settings):
    old_entry = make_entry(get_now_ms() - 3_600_000, sensor_id="old")
    write_entries(settings, old_entry, make_entry(flags=("silent",)))
    messages = create_poller(settings)[1]()
    assert messages["sensord/results/old/availability"] == b"offline"
    state = json.loads(messages["sensord/results/41/state"])
    assert (state["laeq_dbfs"], state["faults"]) == (None, ["silent"])


def test_publisher_gives_each_unusual_id_its_own_valid_topics(settings):
    sensor_ids = ["a/b", "a+b", "a#b", "a b", "a%20b", "é", "status"]
    write_entries(settings, *(make_entry(sensor_id=sensor_id) for sensor_id in sensor_ids))
    topics = create_poller(settings)[1]().keys() - {"sensord/results/status"}
    assert len(topics) == 3 * len(sensor_ids)
    assert all(topic.count("/") == 3 and not set("+# ") & set(topic) for topic in topics)


def test_publisher_clears_deleted_sensor_and_reports_redis_outage(settings, redis_server):
    write_entries(settings, make_entry())
    _, poll_messages = create_poller(settings)
    topics = poll_messages().keys() - {"sensord/results/status"}
    with Redis.from_url(redis_server.url) as client:
        client.zrem("sensord:sensors", "41")
    assert poll_messages() == dict.fromkeys(topics, b"")
    redis_server.kill()
    assert poll_messages() == {"sensord/results/status": b"offline"}


def test_only_one_member_of_group_publishes(settings):
    write_entries(settings, make_entry())
    members = [create_poller(settings.model_copy(update={"group": "g"})) for _ in range(2)]
    assert [(outgoing.will, len(poll_messages())) for outgoing, poll_messages in members] == [
        (None, 4),
        (None, 0),
    ]


def test_settings_reject_input_that_receives_results():
    with pytest.raises(SettingsError, match="would receive the results"):
        load_settings(inputs=[{"topic": "#"}], results={"enabled": True})


def test_daemon_publishes_results_under_deployed_acl_and_goes_offline_when_killed(tmp_path, redis_server):
    messages = {}
    with (
        run_secure_broker(tmp_path, "41", "homeassistant") as (_, get_login),
        run_daemon(**get_login("sensord"), redis_url=redis_server.url, results={"enabled": True}) as daemon,
        SensorClient(**get_login("41")) as sensor,
        closing(TransientClient(Settings(**get_login("homeassistant")))) as consumer,
    ):
        consumer.client.on_message = lambda _client, _data, new: messages.update({new.topic: new.payload})
        consumer.subscribe_filters(["sensord/results/#", "homeassistant/#"])
        sensor.publish_message("41", make_wav(2))
        assert consumer.wait_until(lambda: len(messages) == 4, 60)
        assert json.loads(messages["sensord/results/41/state"])["duration"] == 2
        daemon.kill()
        assert consumer.wait_until(lambda: messages["sensord/results/status"] == b"offline", 60)


@pytest.mark.skipif(not HOME_ASSISTANT_PYTHON, reason="needs SENSORD_TEST_HOME_ASSISTANT_PYTHON")
def test_home_assistant_creates_entities_from_discovery(settings, broker, tmp_path):
    odd_tags = {"coarse.it's {{ 1 }} é": 0.9}
    write_entries(
        settings,
        make_entry(calibration_db=110, jackhammer=0.9),
        make_entry(sensor_id="Café/{2}", tags=odd_tags, thresholds={}, model="odd@1"),
        make_entry(sensor_id="dead", flags=("silent",)),
        make_entry(get_now_ms() - 3_600_000, sensor_id="old"),
    )
    with SensorClient(broker.url) as client:
        for topic, payload in create_poller(settings)[1]().items():
            client.publish_message(topic, payload, retain=True)
    (tmp_path / "configuration.yaml").touch()
    command = [HOME_ASSISTANT_PYTHON, "-P", HOME_ASSISTANT_SCRIPT, tmp_path, str(broker.port), "17"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=180).stdout)
    assert report["problems"] == []
    expected = {
        "Sensor 41 LAeq": ["60.0", "dBA"],
        "Sensor 41 LAFmax": ["65.0", "dBA"],
        "Sensor 41 Tags": ["machinery-impact, jackhammer", None],
        "Sensor 41 Machinery impact": ["on", None],
        "Sensor 41 Engine": ["off", None],
        "Sensor 41 Fault": ["off", None],
        "Sensor Café/{2} LAeq (dBFS)": ["-50.0", "dBFS"],
        "Sensor Café/{2} It's {{ 1 }} é": ["on", None],
        "Sensor dead LAeq (dBFS)": ["unknown", "dBFS"],
        "Sensor dead Fault": ["on", None],
        "Sensor old LAeq (dBFS)": ["unavailable", "dBFS"],
    }
    assert {name: report["entities"].get(name) for name in expected} == expected
