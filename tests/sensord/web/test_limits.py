import resource
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from sensord.store.reader import Reader
from sensord.web import limits
from sensord.web.health import HealthProbes
from tests.support.servers import wait_until
from tests.support.web import run_web_server


def open_connection(client):
    return socket.create_connection((client.base_url.host, client.base_url.port), timeout=30)


def is_closed(connection):
    connection.setblocking(False)
    try:
        return connection.recv(1) == b""
    except BlockingIOError:
        return False
    except ConnectionResetError:
        return True


@pytest.fixture
def endless_query(monkeypatch):
    """Make a sensor lookup read Redis until it is cancelled. Returns its started and ended events."""
    started, ended = threading.Event(), threading.Event()

    def read_forever(reader, _sensor_id):
        started.set()
        try:
            for _ in range(3000):
                reader.connection.get_time_ms()
                time.sleep(0.01)
        except Exception:
            ended.set()
            raise

    monkeypatch.setattr(Reader, "sensor", read_forever)
    return started, ended


def test_idle_connections_are_bounded_and_do_not_block_health_check(caplog):
    connection_count = min(1030, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2 - 100)
    with run_web_server() as client, ExitStack() as stack:
        connections = [stack.enter_context(open_connection(client)) for _ in range(connection_count)]
        assert client.get("/healthz").text == "ok\n"
        assert sum(not is_closed(connection) for connection in connections) < limits.MAX_CONNECTION_COUNT
    assert not caplog.records


def test_connection_without_complete_request_is_closed(monkeypatch, caplog):
    monkeypatch.setattr(limits, "IDLE_TIMEOUT_S", 0.1)
    with run_web_server() as client, open_connection(client) as slow, open_connection(client) as invalid:
        slow.sendall(b"GET /healthz HTTP/1.1\r\n")
        invalid.sendall(b"not HTTP\r\n\r\n")
        assert slow.recv(1) == b""
    assert not caplog.records


def test_query_stops_when_client_disconnects(redis_server, endless_query):
    started, ended = endless_query
    with run_web_server(redis_url=redis_server.url) as client:
        with open_connection(client) as connection:
            connection.sendall(b"GET /api/v1/entries?sensor_id=41 HTTP/1.1\r\nHost: localhost\r\n\r\n")
            wait_until(started.is_set)
        wait_until(ended.is_set, 20)


def test_query_stops_at_timeout(redis_server, endless_query, monkeypatch):
    monkeypatch.setattr(limits, "QUERY_TIMEOUT_S", 0.1)
    with run_web_server(redis_url=redis_server.url) as client:
        response = client.get("/api/v1/entries?sensor_id=41")
    assert (response.status_code, "took over 0.1 s" in response.text) == (503, True)


def test_health_checks_give_no_url_or_path_and_no_reason_without_token():
    reason = "the broker at mqtts://broker.internal:8883 is down; /var/lib/sensord/outbox cannot be written"
    probes = HealthProbes(lambda: reason, lambda: reason, bytes)
    with run_web_server(probes, http_token="secret") as client:
        for path in ("/healthz", "/readyz"):
            assert (client.get(path).status_code, client.get(path).text) == (503, "unavailable\n")
            text = client.get(path, headers={"Authorization": "Bearer secret"}).text
            assert text == "the broker is down; [path] cannot be written\n"
