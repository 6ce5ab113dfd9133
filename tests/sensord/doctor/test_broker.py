import threading
from contextlib import contextmanager

from sensord.daemon.state_directory import save_client_id
from sensord.doctor.broker import TrafficStats, check_live_messages
from sensord.mqtt.transient_client import TransientClient
from sensord.settings import Settings
from tests.support.daemon import SensorClient, make_wav


@contextmanager
def publish_in_background(broker, messages):
    """Publish `messages` repeatedly, and yield the list of the published messages' sensor ids."""
    stop_event, sent = threading.Event(), []

    def publish_until_stopped():
        while not stop_event.wait(0.05):
            for sensor, payload, metadata in messages:
                sender.publish_message(sensor, payload, **metadata)
                sent.append(sensor)

    with SensorClient(broker.url) as sender:
        (thread := threading.Thread(target=publish_until_stopped)).start()
        try:
            yield sent
        finally:
            stop_event.set()
            thread.join()


def test_check_live_messages_reports_parsing_without_consuming_group_messages(broker, tmp_path):
    settings, group_messages = Settings(mqtt_url=broker.url, group="site", state_dir=tmp_path), []
    save_client_id(settings)
    member = TransientClient(settings)
    member.client.on_message = lambda *_: group_messages.append(1)
    member.subscribe_filters(["$share/site/sensors/+/audio"])
    messages = [("41", make_wav(), {"recorded_at": 1}), ("42", b"not audio", {})]
    messages.append(("43", b"\1\2" * 1600, {"encoding": "pcm_s16le", "sample_rate": 16_000}))
    with publish_in_background(broker, messages) as sent:
        findings = check_live_messages(settings, TrafficStats(duration_s=2))
        report = "\n".join(f"{finding.message} {finding.remedy}" for finding in findings)
    assert report.count("sensor '41': 0.5 s at 32000 Hz") == 1
    assert "sensor '43': 0.1 s of PCM, to be joined" in report
    for expected in ("set the sensor's clock", "42/audio' is rejected (undecodable)", "queue covers"):
        assert expected in report
    assert member.wait_until(lambda: len(group_messages) == len(sent), 60)
    member.close()
