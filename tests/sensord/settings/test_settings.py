import os
import socket
from pathlib import Path
from zoneinfo import ZoneInfo

import pytest
from typer.testing import CliRunner

from sensord.cli import app
from sensord.daemon.state_directory import save_client_id
from sensord.settings import Settings, load_settings
from sensord.settings.fleet import InputSettings
from sensord.util.errors import SettingsError


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("SENSORD_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def write_config(tmp_path):
    def write_file(text: str) -> Path:
        (path := tmp_path / "sensord.toml").write_text(text, "utf-8")
        return path

    return write_file


def test_precedence_is_flag_then_variable_then_file(write_config, monkeypatch):
    path = write_config('name = "file"\ngroup = "file"\nprefix = "file"')
    monkeypatch.setenv("SENSORD_NAME", "variable")
    monkeypatch.setenv("SENSORD_GROUP", "variable")
    settings = load_settings(path, name="flag", group=None)
    assert (settings.name, settings.group, settings.prefix) == ("flag", "variable", "file")


def test_nested_keys_merge_across_file_variables_and_assignments(write_config, monkeypatch):
    monkeypatch.setenv("SENSORD_CONFIG", str(write_config("[sensors.41]\ncalibration_db = 120")))
    monkeypatch.setenv("SENSORD_CAPTURE__ENABLED", "true")
    monkeypatch.setenv("SENSORD_INPUTS", '[{"topic": "mics/{sensor_id}"}]')
    settings = load_settings(None, ["sensors.41.timezone=Europe/Oslo"])
    assert (settings.get_sensor("41").calibration_db, settings.get_sensor_timezone("41").key) == (
        120,
        "Europe/Oslo",
    )
    assert settings.capture.enabled
    assert settings.inputs[0].topic_filter == "mics/+"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('mqt_url = "mqtt://a"', r"mqt_url: unknown key \(did you mean mqtt_url"),
        ("[sensors.a]\nlattitude = 1", r"sensors.a.lattitude: unknown key \(did you mean sensors.a.latitude"),
        ("[capture]\nenable = true", "did you mean capture.enabled"),
        ("[[alerts.rules]]\nname = 'a'\nabove_dB = 70", r"did you mean alerts.rules.0.above_db\?"),
        ("[sensors.a]\nentry_days = 7", r"sensors.a.entry_days: unknown key \(did you mean entry_days"),
        ("[sensors.a]\nlatitude = 1", "both latitude and longitude"),
        ('timezone = "Mars/Olympus"', "timezone"),
        ('mqtt_url = "localhost:1883"', "mqtt://HOST:PORT"),
        ('http = "8080"', "HOST:PORT"),
        ('prefix = "a{b}"', "prefix"),
        ("entry_days = 0", "entry_days"),
        ("name = ", "not valid TOML.*line 1|not valid TOML.*end of document"),
        ('mqtt_ca_file = "sensord.toml"', "must start with mqtts://"),
        ('redis_password_file = "absent"', "cannot read .*absent"),
        ('[[inputs]]\ntopic = "a/{id}"', "only placeholder"),
        ('[[inputs]]\nfields = {time = "ts"}', "recorded_at"),
        ('[[inputs]]\ntopic = "a/#"\n[[inputs]]\ntopic = "a/{sensor_id}/x"', "twice"),
    ],
)
def test_invalid_setting_raises_settings_error(write_config, text, message):
    with pytest.raises(SettingsError, match=message):
        load_settings(write_config(text))


def test_unknown_variable_raises_unless_injected_by_kubernetes(monkeypatch):
    monkeypatch.setenv("SENSORD_PORT", "tcp://10.0.0.1:8080")
    monkeypatch.setenv("SENSORD_PORT_8080_TCP_ADDR", "10.0.0.1")
    monkeypatch.setenv("SENSORD_REDIS_SERVICE_HOST", "10.0.0.2")
    assert load_settings() == Settings()
    monkeypatch.setenv("SENSORD_MQTT_PORT", "1883")
    with pytest.raises(SettingsError, match="SENSORD_MQTT_PORT is not a setting"):
        load_settings()


def test_load_settings_accepts_bom_and_crlf(write_config):
    assert load_settings(write_config('\ufeffname = "a"\r\n[sensors."é 1"]\r\nborough = 1\r\n')) == Settings(
        name="a", sensors={"é 1": {"borough": "1"}}
    )


def test_secrets_load_from_urls_files_and_variables_and_are_redacted(write_config, tmp_path, monkeypatch):
    (tmp_path / "token").write_text("hunter2-token\r\n")
    monkeypatch.setenv("SENSORD_REVIEW_TOKEN", "{hunter2")
    path = write_config('http_token_file = "token"\nreview_token_file = "absent"')
    settings = load_settings(
        path, mqtt_url="mqtt://me:hunter2%40@broker:1", redis_url="redis://db/1?password=hunter2&protocol=3"
    )
    assert (settings.mqtt_url, settings.redis_url) == ("mqtt://broker:1", "redis://db/1")
    assert settings.redis_address == "redis://db/1?protocol=3"
    secrets = (settings.mqtt_password, settings.redis_password, settings.http_token, settings.review_token)
    assert [s.get_secret_value() for s in secrets] == ["hunter2@", "hunter2", "hunter2-token", "{hunter2"]
    assert "hunter2" not in repr(settings) + settings.model_dump_json()


@pytest.mark.parametrize(
    "url",
    ["http://:hunter2@db", "redis://:hunter2@db:x", "redis://me:12/hunter2@db", "redis://:a#hunter2@db"],
)
def test_invalid_url_error_omits_password(url):
    with pytest.raises(SettingsError, match="redis_url") as error:
        load_settings(redis_url=url)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [("a/+", "a/b", True), ("a/#", "a", True), ("a/+", "a/+/c", False), ("a/+/c", "a/+/d", False)],
)
def test_has_overlap_with_detects_common_topic(first, second, expected):
    assert InputSettings(topic=first).has_overlap_with(InputSettings(topic=second)) is expected
    assert InputSettings(topic=second).has_overlap_with(InputSettings(topic=first)) is expected


def test_sensor_id_in_variable_is_case_sensitive(monkeypatch):
    monkeypatch.setenv("SENSORD_SENSORS__North__CAPTURE", "false")
    assert not load_settings().get_sensor("North").capture


def test_url_password_has_precedence_of_its_url(write_config, monkeypatch):
    path = write_config('mqtt_url = "mqtt://me:file@broker"\nredis_password_file = "absent"')
    monkeypatch.setenv("SENSORD_MQTT_PASSWORD", "variable")
    settings = load_settings(path, redis_url="redis://:flag@db")
    assert settings.mqtt_password.get_secret_value() == "variable"
    assert settings.redis_password.get_secret_value() == "flag"
    assert (
        load_settings(write_config('redis_url = "redis://:file@db"'), redis_url="redis://b").redis_password
        is None
    )


def test_default_client_id_persists_in_state_directory(tmp_path):
    members = [Settings(state_dir=tmp_path / name, group="g") for name in "ab"]
    for member in members:
        save_client_id(member)
    assert members[0].client_id != members[1].client_id
    assert members[0].client_id == Settings(state_dir=tmp_path / "a").client_id


def test_get_site_timezone_raises_for_unknown_host_timezone(monkeypatch):
    monkeypatch.setattr("sensord.settings.schema.get_localzone", lambda: ZoneInfo("CET-1CEST"))
    with pytest.raises(SettingsError, match="set `timezone`"):
        Settings().get_site_timezone()


@pytest.mark.parametrize(
    "arguments",
    [
        ["--redis-url", "rediss://127.0.0.1:PORT/0?ssl_password=hunter2"],
        ["--redis-url", "redis://127.0.0.1:PORT/0?pasword=hunter2"],
        ["--set", "redis_password:hunter2"],
        ["--set", "redis_password:hunter2=="],
        ["--set", "redis_password", "hunter2"],
        ["--set", "alerts.webhook_url:https://example.invalid/hunter2?a=b"],
    ],
)
def test_command_error_omits_secret(arguments):
    with socket.socket() as closed_socket:
        closed_socket.bind(("127.0.0.1", 0))
        port = str(closed_socket.getsockname()[1])
        result = CliRunner().invoke(app, ["status", *(text.replace("PORT", port) for text in arguments)])
    assert (result.exit_code, result.output[:6]) == (1, "Error:")
    assert "hunter2" not in result.output


def test_model_named_starter_is_packaged_model_even_if_state_dir_has_one(write_config, tmp_path):
    (tmp_path / "model.zip").touch()
    assert load_settings(write_config('model = "starter"'), state_dir=tmp_path).find_custom_model() is None
