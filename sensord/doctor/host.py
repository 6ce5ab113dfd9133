"""Local checks: the settings, the state directory, the model and its device."""

import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from sensord.daemon.state_directory import is_daemon_running
from sensord.doctor.finding import Finding
from sensord.model.tagger import Tagger
from sensord.settings import CLIENT_ID_FILE, Settings, is_loopback
from sensord.subscriber.session import read_session_record
from sensord.util.formatting import format_count, format_size

NVIDIA_DRIVER_PATH = Path("/proc/driver/nvidia")
STATE_REMEDY = "run this as the daemon's user, or set state_dir"


def check_settings(settings: Settings) -> Iterator[Finding]:
    """Warn about settings that are valid but probably unintended."""
    topics = ", ".join(input_settings.topic for input_settings in settings.inputs)
    yield Finding("ok", f"valid: {format_count(len(settings.sensors), 'sensor')} listed, audio from {topics}")
    settings.get_site_timezone()  # Raises if the daemon would not start for lack of one.
    has_timezones = settings.sensors and all(sensor.timezone for sensor in settings.sensors.values())
    if not (settings.timezone or has_timezones) and "UTC" in (zone := str(settings.get_site_timezone())):
        message = f"timezone is not set, so Lden and alert schedules use this host's {zone}"
        yield Finding("warn", message, 'set timezone to the sensors\' time zone, such as "America/New_York"')
    for service in ("mqtt", "redis"):
        url = urlsplit(getattr(settings, f"{service}_url"))
        if url.scheme == service and not is_loopback(url.hostname or ""):
            exposed = "the password and data are" if getattr(settings, f"{service}_password") else "data is"
            remedy = f"unless the network is private, use {service}s:// in {service}_url"
            yield Finding("warn", f"{exposed} sent to {url.hostname} unencrypted", remedy)
    has_saved_id = settings.name or (settings.state_dir / CLIENT_ID_FILE).exists()
    if (
        has_saved_id
        and settings.client_id == "sensord"
        and (settings.mqtt_username or settings.mqtt_cert_file)
    ):
        message = f"any sensor can take over the daemon's session by using its client id {settings.client_id}"
        remedy = "set name to an unguessable value; if the daemon has run, `sensord drain` it first"
        yield Finding("warn", message, remedy)
    if not is_loopback(settings.http_address[0]) and not settings.http_token:
        yield Finding("warn", f"{settings.http} will serve only health checks", "set http_token_file")


def check_state(settings: Settings) -> Iterator[Finding]:
    """Check that the daemon can write its outbox and bind its HTTP port."""
    directory = settings.state_dir.absolute()
    existing_path = next(path for path in (directory, *directory.parents) if path.exists())
    if not existing_path.is_dir() or not os.access(existing_path, os.W_OK | os.X_OK):
        yield Finding("fail", f"this user cannot write to {directory}", STATE_REMEDY)
        return
    free_bytes, is_running = shutil.disk_usage(existing_path).free, is_daemon_running(directory)
    usage = f"{'a' if is_running else 'no'} daemon is using it"
    yield Finding("ok", f"{directory} has {format_size(free_bytes)} free, and {usage}")
    if free_bytes < settings.outbox_mb * 1e6:
        yield Finding("warn", "free disk space is below outbox_mb", "free disk space, or lower outbox_mb")
    if (session := read_session_record(directory)) and session.filters and session.name != settings.client_id:
        message = f"the broker may have a backlog under the daemon's previous client id, {session.name}"
        yield Finding("warn", message, f"run `sensord drain --name {session.name}` with the old settings")
    if not is_running:
        host, port = settings.http_address
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            socket.create_server((host, port), family=family).close()
        except OSError as error:
            message = f"cannot listen on {settings.http}: {error.strerror}"
            if "http" in settings.model_fields_set:
                yield Finding("fail", message, "set http to another address")
            else:
                yield Finding("warn", f"{message}; each start will bind a different free port", "set http")


def check_model(settings: Settings) -> Iterator[Finding]:
    """Load the model on the configured device, and check the alert rules' tags against it."""
    path = settings.find_custom_model()
    tagger = Tagger.load(path, settings.device)
    yield Finding("ok", f"{tagger.model_id} from {path or 'the package'} has {len(tagger.keys)} tags")
    message = f"inference runs on {tagger.device} ({tagger.device_reason})"
    if settings.device == "auto" and tagger.device == "cpu" and NVIDIA_DRIVER_PATH.exists():
        yield Finding("warn", f"{message}, despite an NVIDIA driver", 'fix CUDA, or set device = "cpu"')
    else:
        yield Finding("ok", message)
    for rule in settings.alerts.rules:
        if rule.tag and not rule.find_tag_key(tagger.keys):
            message = f"rule {rule.name!r} can never match: the model has no tag {rule.tag!r}"
            yield Finding("warn", message, f"use one of {', '.join(tagger.keys)}")
