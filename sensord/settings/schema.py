"""The settings schema."""

import os
from contextlib import suppress
from itertools import combinations, product
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit
from zoneinfo import ZoneInfo

from pydantic import (
    AfterValidator,
    Field,
    FilePath,
    PositiveFloat,
    SecretStr,
    field_validator,
    model_validator,
)
from tzlocal import get_localzone

from sensord.settings.alert_rules import AlertSettings
from sensord.settings.fleet import InputSettings, SensorSettings
from sensord.settings.tables import SettingsTable
from sensord.settings.urls import URL_SCHEMES, split_address, split_credentials
from sensord.util.errors import SettingsError

SECRET_KEYS = ("mqtt_password", "redis_password", "redis_sentinel_password", "http_token", "review_token")
DEFAULT_SENSOR_SETTINGS = SensorSettings()
CLIENT_ID_FILE = "name"
STARTER_MODEL_NAME = "starter"


def _validate_address(address: str) -> str:
    split_address(address)
    return address


Address = Annotated[str, AfterValidator(_validate_address)]
TopicPrefix = Annotated[str, Field(pattern=r"^[\w-]+(/[\w-]+)*$", max_length=200)]
Identifier = Annotated[str, Field(pattern=r"^[\w.:-]{1,100}$")]


def _get_default_state_dir() -> Path:
    if systemd_directories := os.environ.get("STATE_DIRECTORY"):
        return Path(systemd_directories.split(":")[0])
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "sensord"


class CaptureSettings(SettingsTable):
    """The `[capture]` table: sampling rate, quota and retention of clips stored for labeling."""

    enabled: bool = False
    clips_per_day: int = Field(200, gt=0)
    random_share: float = Field(0.5, ge=0, le=1)
    quota_mb: float = Field(2000, gt=0)
    keep_free_mb: float = Field(1024, ge=0)
    max_age_days: float = Field(14, gt=0)
    allow_speech: bool = False
    speech_threshold: float = Field(0.1, gt=0, le=1)
    speech_tags: tuple[str, ...] = Field(("coarse.human-voice",), min_length=1)


class PeriodSettings(SettingsTable):
    """The `[periods]` table: the local hours at which the periods of Lden start."""

    day: int = Field(7, ge=0, le=23)
    evening: int = 19
    night: int = 23

    @property
    def start_hours(self) -> tuple[int, int, int]:
        return self.day, self.evening, self.night

    @model_validator(mode="after")
    def _validate_order(self) -> Self:
        if not self.day < self.evening < self.night < self.day + 24:
            raise ValueError("expected day < evening < night < day + 24, where 24 is the next midnight")
        return self


class ResultSettings(SettingsTable):
    """The `[results]` table: publishing each sensor's levels, tags and availability on MQTT."""

    enabled: bool = False
    topic_prefix: TopicPrefix = "sensord/results"
    home_assistant: bool = True
    discovery_prefix: TopicPrefix = "homeassistant"


class Settings(SettingsTable):
    """The top-level settings. Credentials are extracted from the URLs, so the URLs are safe to log."""

    mqtt_url: str = "mqtt://127.0.0.1:1883"
    mqtt_username: str | None = None
    mqtt_password: SecretStr | None = None
    mqtt_password_file: Path | None = None
    mqtt_ca_file: FilePath | None = None
    mqtt_cert_file: FilePath | None = None
    mqtt_key_file: FilePath | None = None
    mqtt_keepalive_s: Annotated[int, Field(ge=1, le=65535)] = 30
    name: Identifier | None = None
    group: Identifier | None = None
    session_days: Annotated[float, Field(gt=0, le=3650)] = 7

    redis_url: str = "redis://127.0.0.1:6379/0"
    redis_username: str | None = None
    redis_password: SecretStr | None = None
    redis_password_file: Path | None = None
    redis_ca_file: FilePath | None = None
    redis_cert_file: FilePath | None = None
    redis_key_file: FilePath | None = None
    redis_options: SecretStr | None = None  # The query of redis_url, which can have a key's password.
    redis_sentinels: tuple[Address, ...] = ()
    redis_sentinel_password: SecretStr | None = None
    redis_sentinel_password_file: Path | None = None
    prefix: Identifier = "sensord"
    entry_days: PositiveFloat = 3
    summary_days: PositiveFloat = 400
    event_days: PositiveFloat = 90
    max_sensors: int = Field(10_000, ge=1)

    model: Path | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    workers: Annotated[int, Field(ge=1, le=256)] | None = None
    state_dir: Path = Field(default_factory=_get_default_state_dir)
    queue_mb: PositiveFloat = 64
    join_mb: PositiveFloat = 256
    outbox_mb: PositiveFloat = 1024
    stuck_s: Annotated[float, Field(ge=30)] = 300
    log_level: Literal["debug", "info", "warning", "error"] = "info"

    http: Address = "127.0.0.1:8080"
    http_token: SecretStr | None = None
    http_token_file: Path | None = None
    review_token: SecretStr | None = None
    review_token_file: Path | None = None
    map_tiles: str | None = None
    map_attribution: str = ""

    timezone: ZoneInfo | None = None
    require_timezone: bool = False
    inputs: Annotated[tuple[InputSettings, ...], Field(min_length=1)] = (InputSettings(),)
    sensors: dict[str, SensorSettings] = Field(default_factory=dict)
    quiet_s: PositiveFloat = 300
    periods: PeriodSettings = PeriodSettings()
    results: ResultSettings = ResultSettings()
    alerts: AlertSettings = AlertSettings()
    capture: CaptureSettings = CaptureSettings()

    @property
    def client_id(self) -> str:
        """The daemon's MQTT client id. It must be stable, because the broker queues the backlog under it."""
        if self.name:
            return self.name
        with suppress(OSError, UnicodeError):
            if saved_id := (self.state_dir / CLIENT_ID_FILE).read_text("utf-8").strip():
                return saved_id
        return "sensord"  # The id of version 0.1. The daemon saves a random one when it first starts.

    @property
    def session_expiry_s(self) -> int:
        """`session_days` as MQTT's session expiry interval."""
        return max(1, round(self.session_days * 86400))

    @property
    def captures_dir(self) -> Path:
        return self.state_dir / "captures"

    @property
    def model_path(self) -> Path:
        """The model file to serve and to poll for hot reload. The default path may not exist yet."""
        if self.model is None or self.model == Path(STARTER_MODEL_NAME):
            return self.state_dir / "model.zip"
        return self.model

    @property
    def http_address(self) -> tuple[str, int]:
        """The host and the port to listen on."""
        return split_address(self.http)

    @property
    def redis_address(self) -> str:
        """`redis_url` with its options, for connecting. It must not be displayed."""
        if not self.redis_options:
            return self.redis_url
        return (
            f"{self.redis_url}{'&' if '?' in self.redis_url else '?'}{self.redis_options.get_secret_value()}"
        )

    def find_custom_model(self) -> Path | None:
        """Return the model file to load, or None for the starter model."""
        if self.model == Path(STARTER_MODEL_NAME):
            return None
        return self.model_path if self.model or self.model_path.exists() else None

    def get_sensor(self, sensor_id: str) -> SensorSettings:
        """Return the sensor's table, or the defaults if it is not listed."""
        return self.sensors.get(sensor_id, DEFAULT_SENSOR_SETTINGS)

    def is_capture_enabled(self, sensor_id: str) -> bool:
        """Return whether the sensor's audio may be stored."""
        return self.capture.enabled and self.get_sensor(sensor_id).capture

    def get_sensor_timezone(self, sensor_id: str) -> ZoneInfo:
        """Return the sensor's time zone, falling back to the site's."""
        return self.get_sensor(sensor_id).timezone or self.get_site_timezone()

    def get_site_timezone(self) -> ZoneInfo:
        """Return the `timezone` setting, falling back to the host's time zone."""
        if self.require_timezone and not self.timezone:
            raise SettingsError(
                'this deployment requires `timezone`: set it to the sensors\' zone, such as "Europe/Oslo"'
            )
        try:
            return self.timezone or get_localzone()
        except (LookupError, ValueError, OSError):
            message = "the host's time zone has no IANA name: set `timezone`, such as Europe/Oslo or UTC"
            raise SettingsError(message) from None

    @model_validator(mode="before")
    @classmethod
    def _resolve_secrets(cls, raw_values: dict[str, Any]) -> dict[str, Any]:
        values = dict(raw_values)
        for secret in SECRET_KEYS:
            if path := values.get(f"{secret}_file"):
                try:
                    text = Path(str(path)).expanduser().read_text("utf-8-sig")
                except (OSError, UnicodeError) as error:
                    reason = getattr(error, "strerror", "it is not UTF-8 text")
                    raise ValueError(f"{secret}_file: cannot read {path}: {reason}") from None
                if not text.strip():
                    raise ValueError(f"{secret}_file: {path} is empty")
                values[secret] = text.strip("\r\n")
        for service in URL_SCHEMES:
            if values.get(f"{service}_url") is not None:
                values = split_credentials(service, str(values.pop(f"{service}_url"))) | values
        return values

    @model_validator(mode="after")
    def _validate_tls_files(self) -> Self:
        for service in URL_SCHEMES:
            ca, cert, key = (getattr(self, f"{service}_{kind}_file") for kind in ("ca", "cert", "key"))
            if (ca or cert) and urlsplit(getattr(self, f"{service}_url")).scheme != f"{service}s":
                raise ValueError(f"{service}_url must start with {service}s:// to use certificates")
            if key and not cert:
                raise ValueError(f"{service}_key_file requires {service}_cert_file")
        return self

    @model_validator(mode="after")
    def _validate_rule_timezones(self) -> Self:
        for rule in self.alerts.rules:
            has_timezones = rule.sensors and all(self.get_sensor(name).timezone for name in rule.sensors)
            if rule.has_schedule and not (self.timezone or has_timezones):
                raise ValueError(f'rule {rule.name!r} has a schedule: set timezone, such as "Europe/Oslo"')
        return self

    @model_validator(mode="after")
    def _reject_results_as_input(self) -> Self:
        prefix, discovery_prefix = self.results.topic_prefix, self.results.discovery_prefix
        topics = [f"{prefix}/status", f"{prefix}/+/state", f"{prefix}/+/availability"]
        topics += [f"{discovery_prefix}/device/+/config"] if self.results.home_assistant else []
        for topic, input_settings in product(topics if self.results.enabled else (), self.inputs):
            if input_settings.has_overlap_with(InputSettings(topic=topic)):
                raise ValueError(f"the input {input_settings.topic} would receive the results on {topic}")
        return self

    @field_validator("model", "state_dir")
    @classmethod
    def _expand_home(cls, path: Path | None) -> Path | None:
        return path and path.expanduser()

    @field_validator("inputs")
    @classmethod
    def _reject_overlapping_inputs(cls, inputs: tuple[InputSettings, ...]) -> tuple[InputSettings, ...]:
        for a, b in combinations(inputs, 2):
            if a.topic == b.topic or (a.topic_filter != b.topic_filter and a.has_overlap_with(b)):
                raise ValueError(f"{a.topic} and {b.topic} overlap, and would deliver a message twice")
        return inputs
