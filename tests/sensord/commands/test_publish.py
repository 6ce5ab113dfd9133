import subprocess
import sys
import time
from contextlib import contextmanager

import numpy as np
import pytest
import soundfile
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from typer.testing import CliRunner

from sensord.audio.decode import decode
from sensord.cli import app
from sensord.ingest.message import Message, parse_message
from sensord.ingest.metadata import Metadata
from sensord.ingest.results import decode_results
from sensord.mqtt.client import create_client, get_broker_address
from sensord.publisher.client import OutgoingMessage
from sensord.publisher.metadata import MetadataFactory
from sensord.publisher.spool import get_spool_directory, open_spool
from sensord.settings import Settings
from sensord.settings.fleet import InputSettings
from tests.support.daemon import run_daemon
from tests.support.rtsp import PASSWORD, TONE_HZ, run_rtsp_server
from tests.support.servers import run_broker, run_secure_broker, wait_until

SAMPLE_RATE = 8000
START_S, NOW_S = 1_700_000_000, time.time()


@contextmanager
def collect_segments(settings, topic="sensors/+/audio"):
    """Yield a list of received segments. The session persists across broker restarts."""
    client, segments, subscribed = create_client(settings, "listener"), [], []
    client.on_subscribe = lambda *_: subscribed.append(True)
    client.on_message = lambda _client, _data, message: segments.append(
        parse_message(
            Message(message.topic, message.payload, dict(message.properties.UserProperty)),
            [InputSettings(accept_results=True)],
        )
    )
    properties = Properties(PacketTypes.CONNECT)
    properties.SessionExpiryInterval = 600
    client.connect(*get_broker_address(settings), clean_start=False, properties=properties)
    client.subscribe(topic, 1)
    client.loop_start()
    try:
        wait_until(lambda: subscribed)
        yield segments
    finally:
        client.disconnect()
        client.loop_stop()


@pytest.fixture
def received(broker):
    with collect_segments(Settings(mqtt_url=broker.url)) as segments:
        yield segments


@pytest.fixture
def clip(tmp_path):
    soundfile.write(tmp_path / "clip.wav", generate_pcm(1), SAMPLE_RATE)
    return tmp_path / "clip.wav"


def generate_pcm(seconds):
    return np.random.default_rng(0).integers(-3000, 3000, round(seconds * SAMPLE_RATE), np.int16)


def run_publish_command(url, *arguments):
    return CliRunner().invoke(app, ["publish", "--mqtt-url", url, "--sensor", "41", *map(str, arguments)])


def start_stream_publisher(broker, state_dir, *arguments):
    command = [sys.executable, "-m", "sensord", "publish", "-", "--mqtt-url", broker.url, "--sensor", "41"]
    options = ["--sample-rate", SAMPLE_RATE, "--seconds", 1, "--state-dir", state_dir, *arguments]
    return subprocess.Popen([*command, *map(str, options)], stdin=subprocess.PIPE, stderr=subprocess.PIPE)


def wait_for_segments(segments, count):
    wait_until(lambda: len(segments) >= count)
    return segments[:count]


def concatenate_samples(segments):
    return np.concatenate([decode(segment.audio).samples for segment in segments]) * 2**15


def test_publish_sends_short_file_unmodified_and_splits_long_file(broker, received, clip):
    soundfile.write(clip.with_name("long.flac"), generate_pcm(125), SAMPLE_RATE)
    options = ["--recorded-at", "2023-11-14T22:13:20Z", "--latitude", 40.7, "--longitude", -74]
    assert run_publish_command(broker.url, clip.parent, *options).exit_code == 0
    short, *parts = wait_for_segments(received, 14)
    assert (short.sensor_id, short.segment_id, short.audio) == ("41", "clip.wav", clip.read_bytes())
    assert (short.metadata.recorded_at, short.metadata.longitude) == (START_S, -74)
    assert [part.metadata.recorded_at - START_S for part in parts] == list(range(1, 126, 10))
    assert parts[-1].segment_id == "long.flac@120s"
    assert np.array_equal(concatenate_samples(parts), generate_pcm(125))


def test_publish_orders_files_by_natural_sort(broker, received, tmp_path):
    for number in (9, 10, 100):
        soundfile.write(tmp_path / f"take-{number}.wav", generate_pcm(1), SAMPLE_RATE)
    run_publish_command(broker.url, tmp_path, "--recorded-at", START_S)
    starts_s = {
        segment.segment_id: segment.metadata.recorded_at - START_S
        for segment in wait_for_segments(received, 3)
    }
    assert starts_s == {"take-9.wav": 0, "take-10.wav": 1, "take-100.wav": 2}


def test_publish_seconds_splits_short_file_at_recorder_time(broker, received, tmp_path):
    soundfile.write(tmp_path / "20231114_231320.WAV", generate_pcm(6), SAMPLE_RATE)
    for _ in range(2):
        assert (
            run_publish_command(broker.url, tmp_path, "--seconds", 2, "--timezone", "Europe/Oslo").exit_code
            == 0
        )
    segments = wait_for_segments(received, 6)
    assert [segment.metadata.recorded_at - START_S for segment in segments[:3]] == [0, 2, 4]
    assert len({segment.identity for segment in segments}) == 3


def test_metadata_from_unset_clock_parses_as_1970():
    uptime_s = 20 * 86400  # In milliseconds, this would be parsed as Unix seconds in 2024.
    assert (
        Metadata.model_validate(
            MetadataFactory("41", None, None, None).create_metadata(uptime_s, is_live=True)
        ).recorded_at
        == uptime_s
    )


def test_publish_is_idempotent_only_with_recorded_at(broker, received, clip):
    for options in (["--recorded-at", START_S], ["--recorded-at", START_S], [], []):
        run_publish_command(broker.url, clip, *options)
    assert len({segment.identity for segment in wait_for_segments(received, 4)}) == 3


def test_publish_reports_invalid_file_and_sends_the_rest(broker, received, clip):
    clip.with_name("bad.wav").write_text("not audio")
    clip.rename(clip.with_name("odd\x01\udcff.wav"))
    result = run_publish_command(broker.url, clip.parent, "--codec", "opus")
    assert (result.exit_code, "bad.wav" in result.output) == (1, True)
    assert [(segment.segment_id, segment.audio[:4]) for segment in wait_for_segments(received, 1)] == [
        ("odd??.wav", b"OggS")
    ]


def test_publish_fails_without_subscriber_or_broker(broker, clip):
    assert "no subscriber" in run_publish_command(broker.url, clip).output
    broker.stop()
    assert "cannot be reached" in run_publish_command(broker.url, clip).output


def test_publish_accepts_shared_subscription(broker, clip):
    with collect_segments(Settings(mqtt_url=broker.url), "$share/group/sensors/+/audio") as received:
        assert run_publish_command(broker.url, clip).exit_code == 0
        assert wait_for_segments(received, 1)[0].segment_id == "clip.wav"


@pytest.mark.parametrize("limit", ["max_packet_size", "message_size_limit"])
def test_publish_names_broker_size_limit_in_error(clip, limit):
    with run_broker({limit: 1000}) as broker:
        result = run_publish_command(broker.url, clip)
    assert (result.exit_code, limit in result.output) == (1, True)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["-"], "--sample-rate"),
        (["-", "--sensor", "a/b"], "no / + or #"),
        (["-", "--encoding", "s17le"], "unknown encoding 's17le'"),
        (["-", "--timezone", "Oslo"], "--timezone"),
        (["-", "clip.wav"], "either files"),
        (["https://user:secret@127.0.0.1:1/"], "must start with rtsp://"),
        (["-", "--latitude", "1"], "both"),
        (["-", "--recorded-at", "01/02/2024"], "RFC 3339"),
        (["-", "--recorded-at", "2999-01-01T00:00Z"], "future"),
    ],
)
def test_publish_rejects_invalid_options(broker, arguments, expected_message):
    result = run_publish_command(broker.url, *arguments)
    assert (result.exit_code, expected_message in result.output) == (1, True)


def test_deployed_broker_restricts_sensor_to_own_topic(clip, tmp_path):
    with (
        run_secure_broker(tmp_path, "41", "42") as (broker, get_credentials),
        collect_segments(Settings(**get_credentials("sensord"))) as received,
    ):

        def publish_as(user, **changes):
            values = get_credentials(user) | changes
            return run_publish_command(
                values.pop("mqtt_url"), clip, *(f"--set={key}={value}" for key, value in values.items())
            )

        assert "check its ACL" in publish_as("42").output
        assert "refuses the connection" in publish_as("41", mqtt_password="wrong").output
        assert "refuses the connection" in publish_as("41", mqtt_password="", mqtt_username="").output
        untrusted = run_publish_command(f"mqtts://{broker.host}:{broker.port}", clip)
        assert "certificate verify failed" in untrusted.output
        assert publish_as("41").exit_code == 0
        assert [segment.sensor_id for segment in wait_for_segments(received, 1)] == ["41"]


def test_stream_survives_outage_and_crash_without_loss(broker, received, tmp_path):
    samples = generate_pcm(7.5)
    with start_stream_publisher(broker, tmp_path, "--recorded-at", START_S) as sensor:
        sensor.stdin.write(samples[: 2 * SAMPLE_RATE].tobytes())
        sensor.stdin.flush()
        wait_for_segments(received, 2)
        broker.stop()
        sensor.stdin.write(samples[2 * SAMPLE_RATE : 5 * SAMPLE_RATE].tobytes())
        sensor.stdin.flush()
        wait_until(lambda: list(tmp_path.glob("spool/*/000000000004.segment")))
        sensor.kill()
    with start_stream_publisher(broker, tmp_path, "--recorded-at", START_S + 5) as sensor:
        assert b"cannot be reached" in sensor.stderr.readline()
        broker.start()
        wait_until(lambda: len({segment.identity for segment in received}) == 5)
        sensor.communicate(samples[5 * SAMPLE_RATE :].tobytes())
    assert sensor.returncode == 0
    wait_until(lambda: len({segment.identity for segment in received}) == 8)
    segments = {segment.identity: segment for segment in received}.values()
    assert [segment.metadata.recorded_at - START_S for segment in segments] == list(range(8))
    assert np.array_equal(concatenate_samples(segments), samples)
    assert not list(tmp_path.rglob("*.segment"))


def test_live_stream_has_sequence_numbers_and_flushes_on_sigterm(broker, received, tmp_path):
    with start_stream_publisher(broker, tmp_path, "--channels", 2) as sensor:
        sensor.stdin.write(np.c_[0 * generate_pcm(1.75), generate_pcm(1.75)].tobytes())
        sensor.stdin.flush()
        wait_for_segments(received, 1)
        sensor.terminate()
        assert sensor.wait() == 0
    one, two = (segment.metadata for segment in wait_for_segments(received, 2))
    assert (one.seq, two.seq, one.boot_id) == (0, 1, two.boot_id)
    assert one.recorded_at == pytest.approx(time.time(), abs=60)
    assert np.array_equal(concatenate_samples(received), generate_pcm(1.75))


def test_stream_hung_source_sends_partial_segment_and_fails(broker, received, tmp_path):
    with start_stream_publisher(broker, tmp_path, "--input-timeout", 0.5, "--encoding", "S16_BE") as sensor:
        sensor.stdin.write(generate_pcm(0.75).astype(">i2").tobytes())
        sensor.stdin.flush()
        assert sensor.wait() == 1
        assert b"no audio arrived on standard input for 0.5 s" in sensor.stderr.read()
    assert np.array_equal(concatenate_samples(wait_for_segments(received, 1)), generate_pcm(0.75))


def test_stream_results_only_leaves_spooled_audio_unsent(broker, tmp_path):
    audio_spool = get_spool_directory(tmp_path, "41")
    with open_spool(audio_spool, 1e6, 86400) as spool:
        spool.put_message(OutgoingMessage(b"speech", {}))
    with collect_segments(Settings(mqtt_url=broker.url)) as received:
        with start_stream_publisher(broker, tmp_path, "--results-only") as sensor:
            sensor.communicate(generate_pcm(2).tobytes())
        assert [decode_results(segment.audio).duration_s for segment in wait_for_segments(received, 2)] == [
            1,
            1,
        ]
    assert len(list(audio_spool.glob("*.segment"))) == 1


def test_results_only_entry_equals_that_of_audio(broker, redis_server, clip):
    sensors = {"41": {"calibration_db": 120}, "42": {"calibration_db": 120}}
    urls = {"mqtt_url": broker.url, "redis_url": redis_server.url}
    with run_daemon(**urls, inputs=[{"accept_results": True}], sensors=sensors) as daemon:
        for options in (["--results-only"], ["--results-only"], ["--sensor", "42"]):
            assert (
                run_publish_command(broker.url, clip, "--recorded-at", round(NOW_S), *options).exit_code == 0
            )
        (expected,), (entry,) = daemon.read_entries("42", 1), daemon.read_entries("41", 1)
    assert entry == expected | {"sensor_id": "41", "received_at": entry["received_at"]}
    assert float(entry["laeq"]) == pytest.approx(float(entry["laeq_dbfs"]) + 120)


def test_camera_restart_yields_right_times_and_sequence_gap(broker, received, tmp_path):
    with run_rtsp_server() as camera, (tmp_path / "log").open("w") as log:
        options = ["--mqtt-url", broker.url, "--sensor", "41", "--seconds", "1", "--state-dir", tmp_path]
        (tmp_path / "password").write_text(f"{PASSWORD}\n")
        options += ["--camera-password-file", tmp_path / "password"]
        url = f"rtsp://admin@127.0.0.1:{camera.port}/camera"
        sensor = subprocess.Popen([sys.executable, "-m", "sensord", "publish", url, *options], stderr=log)
        try:
            wait_for_segments(received, 2)
            camera.stop()
            stopped_at_s = time.time()
            wait_until(lambda: "reconnecting" in (tmp_path / "log").read_text())
            restarted_at_s = time.time()
            camera.start()
            wait_until(lambda: received[-1].metadata.recorded_at > stopped_at_s)
            finished_at_s = time.time()
        finally:
            sensor.terminate()
            assert sensor.wait() == 0
    one, two = (segment.metadata for segment in received[:2])
    index = next(
        index for index, segment in enumerate(received) if segment.metadata.recorded_at > stopped_at_s
    )
    resumed = received[index].metadata
    assert two.recorded_at - one.recorded_at == pytest.approx(1, abs=0.01)
    assert restarted_at_s - 0.5 < resumed.recorded_at < finished_at_s
    assert (resumed.seq > index, resumed.boot_id) == (True, one.boot_id)
    audio = decode(received[1].audio)
    assert np.abs(np.fft.rfft(audio.samples)).argmax() / audio.duration_s == TONE_HZ
    assert "hunter2" not in (tmp_path / "log").read_text()


def test_stream_rejects_wav_header(broker, clip, tmp_path):
    with start_stream_publisher(broker, tmp_path) as sensor:
        assert b"must be raw PCM" in sensor.communicate(clip.read_bytes())[1]
    assert sensor.returncode == 1


def test_publish_imports_no_model_web_or_redis_modules():
    script = "import sys, sensord.commands.publish; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"onnxruntime", "fastapi", "starlette", "uvicorn", "redis", "scipy", "av"} & set(loaded)
