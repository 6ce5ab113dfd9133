"""Version 1 of the publisher's spool.

Commit 6790f67 wrote the fixture. It read 1.5 s of a 440 Hz sine from standard input, with a broker that
had no subscriber: `sensord publish - --sensor "café 41" --sample-rate 8000 --seconds 0.5
--recorded-at 1700000000 --latitude 40.7 --longitude -74`.
"""

import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from sensord.mqtt.transient_client import TransientClient
from sensord.publisher.client import OutgoingMessage
from sensord.publisher.spool import open_spool
from sensord.settings import Settings

FIXTURE = Path(__file__).parent / "fixtures/v1/spool"
SENSOR_DIRECTORY = FIXTURE / "sensor-caf%C3%A9%2041"
EXPECTED_METADATA = [
    {"sensor_id": "café 41", "latitude": "40.7", "longitude": "-74.0", "recorded_at": recorded_at}
    for recorded_at in ("1700000000.000", "1700000000.500", "1700000001.000")
]
EXPECTED_AUDIO = [
    path.read_bytes().partition(b"\n")[2] for path in sorted(SENSOR_DIRECTORY.glob("*.segment"))
]


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir() if path.name != "clock.json"}


def test_publish_sends_every_segment_of_v1_spool(broker, tmp_path):
    # copyfile resets the modification times, from which the spool computes each segment's age.
    shutil.copytree(FIXTURE, tmp_path / "spool", copy_function=shutil.copyfile)
    command = [sys.executable, "-m", "sensord", "publish", "-", "--sensor", "café 41"]
    options = ["--sample-rate", "8000", "--mqtt-url", broker.url, "--state-dir", tmp_path]
    messages = []
    with closing(TransientClient(Settings(mqtt_url=broker.url))) as subscriber:
        subscriber.client.on_message = lambda _client, _userdata, message: messages.append(message)
        subscriber.subscribe_filters(["sensors/café 41/audio"])
        subprocess.run([*command, *options], input=b"", check=True, timeout=120)
        assert subscriber.wait_until(lambda: len(messages) == 3, 60)
    assert [dict(message.properties.UserProperty) for message in messages] == EXPECTED_METADATA
    assert [message.payload for message in messages] == EXPECTED_AUDIO
    assert not list(tmp_path.rglob("*.segment"))


def test_spool_writes_v1_bytes(tmp_path):
    with open_spool(tmp_path, 1e6, 86400) as spool:
        for audio, metadata in zip(EXPECTED_AUDIO, EXPECTED_METADATA, strict=True):
            spool.put_message(OutgoingMessage(audio, metadata))
    assert read_files(tmp_path) == read_files(SENSOR_DIRECTORY)
