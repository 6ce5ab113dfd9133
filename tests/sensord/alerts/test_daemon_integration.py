import json
import time

from sensord.capture.excerpts import ExcerptStore
from sensord.store.reader import Reader
from tests.support.daemon import SensorClient, run_daemon
from tests.support.servers import wait_until
from tests.support.sounds import encode_audio, make_noise


def test_alert_survives_daemon_kill_and_is_published_to_broker(broker, redis_server):
    rule = {"name": "loud", "above_db": 70, "count": 2, "of": 3, "keep_audio": True}
    alerts = {"mqtt_topic": "noise/alerts", "rules": [rule]}
    settings = {
        "mqtt_url": broker.url,
        "redis_url": redis_server.url,
        "sensors": {"41": {"calibration_db": 110}},
        "capture": {"allow_speech": True, "keep_free_mb": 0},
    }
    received_alerts, start_s = {}, time.time() - 60

    def on_message(_client, _userdata, message):
        alert = json.loads(message.payload)
        # Deduplicate: the daemon may be killed before it saves its cursor.
        received_alerts[alert["id"]] = alert

    def publish_noise(index, rms):
        sensor.publish_message("41", encode_audio(make_noise(1, rms=rms)), recorded_at=start_s + index)

    with run_daemon(**settings, alerts=alerts, workers=1) as daemon, SensorClient(broker.url) as sensor:
        sensor.client.on_message = on_message
        sensor.client.subscribe("noise/alerts", qos=1)
        for index, rms in enumerate([0.001, 0.001, 0.1, 0.1], start=-2):
            publish_noise(index, rms)
        wait_until(lambda: received_alerts)
        # The two matching segments and the one before them.
        excerpts = ExcerptStore(daemon.settings.captures_dir)
        wait_until(lambda: len(excerpts.list_excerpts("41")) == 3)
        assert sorted(round(item.recorded_at / 1000 - start_s) for item in excerpts.list_excerpts()) == [
            -1,
            0,
            1,
        ]
        daemon.kill()
        for index, rms in enumerate([0.1, 0.1, 0.001, 0.001, 0.001], start=2):
            publish_noise(index, rms)
        daemon.start()
        wait_until(lambda: len(received_alerts) == 2, 120)
    opened, closed = received_alerts.values()
    assert (opened["state"], closed["state"], opened["episode"]) == ("open", "closed", closed["episode"])
    assert closed["ended_at"] - closed["started_at"] == 4000
    with Reader(redis_server.url) as reader:
        assert len(reader.alerts()) == 2
