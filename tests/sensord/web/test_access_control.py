import socket
from dataclasses import replace

import httpx
import pytest

from sensord.daemon.supervisor import ThreadSupervisor
from sensord.settings import Settings
from sensord.util.errors import SensordError
from sensord.web.server import open_http_server
from tests.support.web import HEALTHY_PROBES, run_web_server

TOKEN = "a-long-viewing-token"
PROTECTED_PATHS = ["/", "/metrics", "/api/v1/openapi.json", "/static/app.js"]


@pytest.fixture(scope="module")
def loopback_client():
    with run_web_server() as client:
        yield client


@pytest.fixture(scope="module")
def public_client():
    with run_web_server(http="0.0.0.0:0", http_token=TOKEN) as client:
        yield client


def test_failed_health_check_returns_reason():
    with run_web_server(replace(HEALTHY_PROBES, get_readiness_error=lambda: "not subscribed")) as client:
        assert client.get("/healthz").status_code == 200
        ready = client.get("/readyz")
    assert (ready.status_code, ready.text) == (503, "not subscribed\n")


def test_loopback_requires_no_token(loopback_client):
    assert loopback_client.get("/metrics").text == "segments_total 3\n"
    assert loopback_client.get("/metrics", headers={"Host": "localhost:9000"}).status_code == 200
    assert loopback_client.get("/metrics", headers={"Host": "[::1]:9000"}).status_code == 200


@pytest.mark.parametrize("host", ["other.example", "127.0.0.1.other.example", "localhost.other.example", "["])
def test_non_loopback_host_header_is_rejected(loopback_client, host):
    assert loopback_client.get("/metrics", headers={"Host": host}).status_code == 403


@pytest.mark.parametrize(
    "headers",
    [
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
    ],
)
def test_cross_site_request_is_rejected_despite_credentials(loopback_client, public_client, headers):
    assert loopback_client.get("/metrics", headers=headers).status_code == 403
    assert public_client.get("/metrics", headers=headers, auth=("", TOKEN)).status_code == 403


@pytest.mark.parametrize("path", PROTECTED_PATHS)
def test_non_loopback_address_requires_token(public_client, path):
    assert public_client.get(path).status_code == 401
    assert public_client.get(path, auth=("admin", "wrong")).status_code == 401
    assert public_client.get(path, headers={"Authorization": b"Basic \xe9"}).status_code == 401


def test_token_is_accepted_as_bearer_or_basic_user_or_password(public_client):
    assert public_client.get("/metrics", headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert public_client.get("/metrics", auth=("anyone", TOKEN)).status_code == 200
    assert public_client.get("/metrics", auth=(TOKEN, "")).status_code == 200


@pytest.mark.parametrize("token", [None, ""])
def test_non_loopback_address_without_token_serves_only_health_checks(token):
    with run_web_server(http="0.0.0.0:0", http_token=token) as client:
        assert [client.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 200]
        assert {client.get(path, auth=("", "")).status_code for path in PROTECTED_PATHS} == {403}


def test_content_security_policy_allows_only_self_and_tile_origin(loopback_client):
    assert "img-src 'self';" in loopback_client.get("/").headers["Content-Security-Policy"]
    with run_web_server(map_tiles="https://tiles.example/{z}/{x}/{y}.png") as client:
        policy = client.get("/").headers["Content-Security-Policy"]
    assert "default-src 'none'; script-src 'self';" in policy
    assert "img-src 'self' https://tiles.example;" in policy


def test_default_port_in_use_falls_back_to_ephemeral_port(caplog):
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        address = f"127.0.0.1:{bound_socket.getsockname()[1]}"
        with (
            open_http_server(
                Settings.model_construct(_fields_set=set(), http=address), HEALTHY_PROBES
            ) as server,
            ThreadSupervisor().run_threads({"http": server.run}, join_timeout_s=5),
        ):
            assert httpx.get(f"{server.url}/healthz", trust_env=False).status_code == 200
    assert f"{address} is in use" in caplog.text


def test_configured_port_in_use_raises_error():
    with (
        socket.create_server(("127.0.0.1", 0)) as bound_socket,
        pytest.raises(SensordError, match="already in use"),
        run_web_server(http=f"127.0.0.1:{bound_socket.getsockname()[1]}"),
    ):
        pass
