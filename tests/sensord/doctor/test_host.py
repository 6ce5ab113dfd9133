import socket

from sensord.demo import servers
from sensord.doctor.host import check_settings, check_state
from sensord.settings import Settings


def test_check_state_fails_on_port_in_use_only_if_http_is_set(tmp_path):
    with socket.create_server((servers.HOST, 0)) as listener:
        explicit = Settings(
            state_dir=tmp_path, outbox_mb=1, http=f"{servers.HOST}:{listener.getsockname()[1]}"
        )
        default = Settings.model_construct(set(), **dict(explicit))  # As if `http` were not set.
        assert [list(check_state(settings))[-1].severity for settings in (explicit, default)] == [
            "fail",
            "warn",
        ]


def test_check_settings_warns_about_insecure_settings():
    settings = Settings(
        name="sensord", mqtt_url="mqtt://a:b@broker.invalid", http="0.0.0.0:8080", timezone="Europe/Paris"
    )
    remedies = " ".join(finding.remedy for finding in check_settings(settings))
    assert "set name" in remedies
    assert ("mqtts://" in remedies, "http_token" in remedies, "rediss://" in remedies) == (True, True, False)
