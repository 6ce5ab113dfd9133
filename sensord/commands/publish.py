"""`sensord publish`, which runs on the sensor."""

import logging
import re
import signal
import socket
import threading
from collections.abc import Callable
from datetime import tzinfo
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from sensord.audio.decode import MAX_SECONDS, SEGMENT_S
from sensord.audio.encode import Codec
from sensord.audio.reader import MAX_CHANNELS, MAX_RATE_HZ, MIN_RATE_HZ
from sensord.commands.flags import add_settings_options
from sensord.commands.recording_options import TimezoneOption, parse_start_time, parse_timezone_option
from sensord.daemon.supervisor import ThreadSupervisor
from sensord.domain.pcm import PcmFormat
from sensord.publisher.client import Publisher, format_sensor_topic
from sensord.publisher.file_sender import FileSender
from sensord.publisher.metadata import MetadataFactory
from sensord.publisher.payload import PayloadEncoder, create_audio_encoder, create_results_encoder
from sensord.publisher.spool import Spool, get_spool_directory, open_spool
from sensord.publisher.spool_sender import SpoolSender
from sensord.publisher.stream import MIN_SEGMENT_S, PipeSource, StreamSource
from sensord.settings import SettingsSource
from sensord.settings.fleet import InputSettings
from sensord.util.errors import SensordError
from sensord.util.files import find_audio_files

STDIN_DESCRIPTOR = 0
URL_PATTERN = re.compile(r"[A-Za-z]+://")


@add_settings_options("mqtt_url", "state_dir", "model")
def run_publish(
    source: SettingsSource,
    paths: Annotated[
        list[str], typer.Argument(help="Files and directories, an rtsp:// URL, or - for raw PCM on stdin.")
    ],
    sensor: Annotated[
        str | None, Option("--sensor", "--sensor-id", help="Sensor id. Default: mqtt_username, or hostname.")
    ] = None,
    topic: Annotated[str, Option(help="MQTT topic to publish on.")] = InputSettings().topic,
    codec: Annotated[
        Codec | None, Option(help="opus is 24 kbit/s. Default: short files unmodified, otherwise flac.")
    ] = None,
    results_only: Annotated[bool, Option("--results-only", help="Tag here, and send no audio.")] = False,
    seconds: Annotated[
        float | None,
        Option(
            min=MIN_SEGMENT_S,
            max=MAX_SECONDS,
            help="Segment duration. Default: 10, or a file of up to 120 s.",
        ),
    ] = None,
    recorded_at: Annotated[
        str | None, Option(help="Start time, in RFC 3339 or Unix time. Files are treated as consecutive.")
    ] = None,
    timezone: TimezoneOption = None,
    latitude: Annotated[float | None, Option(min=-90, max=90)] = None,
    longitude: Annotated[float | None, Option(min=-180, max=180)] = None,
    sample_rate: Annotated[int | None, Option(min=MIN_RATE_HZ, max=MAX_RATE_HZ, help="Of raw PCM.")] = None,
    channels: Annotated[int, Option(min=1, max=MAX_CHANNELS, help="Of raw PCM.")] = 1,
    encoding: Annotated[str, Option(help="Of raw PCM, as ffmpeg or ALSA names it.")] = "pcm_s16le",
    input_timeout: Annotated[
        float, Option(min=0, help="Fail after this many seconds with no input. 0: never.")
    ] = 60,
    camera_password_file: Annotated[
        Path | None, Option(metavar="FILE", help="The password of the URL's user.")
    ] = None,
    camera_ca_file: Annotated[
        Path | None, Option(metavar="FILE", exists=True, help="The certificate to trust for rtsps://.")
    ] = None,
    spool_mb: Annotated[float, Option(min=0, help="Spool size limit. Evicts the oldest segments.")] = 1000,
    spool_days: Annotated[float, Option(min=0.001, help="Maximum age of a spooled segment.")] = 7,
) -> None:
    """Publish audio files, a live stream or a camera's audio to the broker, as a sensor."""
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    is_stream = any(path == "-" or URL_PATTERN.match(path) for path in paths)
    if is_stream and len(paths) > 1:
        raise SensordError("pass either files, or one URL, or - for standard input")
    settings, zone = source.load_settings(), parse_timezone_option(timezone)
    if sensor is None:
        sensor = settings.mqtt_username or socket.gethostname()
    topic = format_sensor_topic(topic, sensor)

    def get_zone() -> tzinfo:
        return zone or settings.get_sensor_timezone(sensor)

    start_s = None if recorded_at is None else parse_start_time(recorded_at, get_zone)
    factory, publisher = MetadataFactory(sensor, start_s, latitude, longitude), Publisher(settings)
    encode = create_audio_encoder(codec) if codec else None
    if results_only:
        encode = create_results_encoder(settings, sensor)

    if not is_stream:
        files = find_audio_files(map(Path, paths), natural_sort=True)
        with publisher:
            _send_files(FileSender(publisher, topic, factory, encode, seconds), files, topic, get_zone)
        return
    if paths == ["-"]:
        pcm_format = _parse_pcm_options(encoding, sample_rate, channels)
        stream: StreamSource = PipeSource(STDIN_DESCRIPTOR, pcm_format, seconds or SEGMENT_S, input_timeout)
    elif start_s is None:
        stream = _create_camera_source(paths[0], seconds or SEGMENT_S, camera_password_file, camera_ca_file)
    else:
        raise SensordError("--recorded-at does not apply to a camera, whose audio is live")
    directory = get_spool_directory(settings.state_dir, sensor, results_only=results_only)
    with open_spool(directory, spool_mb * 1e6, spool_days * 86400) as spool:
        _send_stream(stream, publisher, topic, spool, encode or create_audio_encoder("flac"), factory)


def _parse_pcm_options(encoding: str, sample_rate: int | None, channels: int) -> PcmFormat:
    try:
        return PcmFormat(encoding, sample_rate, channels)
    except ValueError as error:
        raise SensordError(f"--encoding: {error}") from None


def _create_camera_source(
    url: str, segment_s: float, password_file: Path | None, ca_file: Path | None
) -> StreamSource:
    if not url.startswith(("rtsp://", "rtsps://")):
        raise SensordError("a URL must start with rtsp:// or rtsps://; pipe other streams through ffmpeg")
    from sensord.publisher.rtsp import RtspSource  # It loads FFmpeg.

    password = password_file.read_text("utf-8-sig", "replace").strip("\r\n") if password_file else None
    return RtspSource(url, segment_s, password, ca_file)


def _send_files(sender: FileSender, files: list[Path], topic: str, get_zone: Callable[[], tzinfo]) -> None:
    failure_count = 0
    for error_message in sender.send_files(files, get_zone):
        typer.echo(error_message, err=True)
        failure_count += 1
    typer.echo(f"Segments sent to {topic}: {sender.sent_count}")
    if failure_count:
        raise SensordError(f"{failure_count} of {len(files)} files could not be read")


def _send_stream(
    stream: StreamSource,
    publisher: Publisher,
    topic: str,
    spool: Spool,
    encode: PayloadEncoder,
    factory: MetadataFactory,
) -> None:
    interrupted, supervisor, sender = (
        threading.Event(),
        ThreadSupervisor(),
        SpoolSender(publisher, topic, spool),
    )
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda *_: interrupted.set())
    with supervisor.run_threads({"spool-sender": sender.run}, 1, sender.wake_event.set):
        sender.enqueue_stream(
            stream, encode, factory, lambda: interrupted.is_set() or supervisor.check_threads()
        )
    typer.echo(f"Segments sent to {topic}: {sender.sent_count}")
    if len(spool):
        typer.echo(f"{len(spool)} segments remain in {spool.directory} for the next run", err=True)
    if failure := supervisor.failure or stream.error:
        raise SensordError(failure)
    if (unsent_count := len(spool) + spool.dropped_count) and not interrupted.is_set():
        raise SensordError(sender.last_error or f"segments not sent: {unsent_count}")
