import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress
from select import select
from socketserver import BaseRequestHandler, ThreadingTCPServer

import pytest
from redis import Redis

from sensord.settings import Settings
from sensord.store.connection import StoreUnavailable, UnsupportedServerError
from sensord.store.writer import Writer
from tests.support.entries import make_entry, make_rejection
from tests.support.servers import run_redis, run_sentinel, wait_until


def write_with_settings(**settings):
    with Writer(Settings(**settings)) as writer:
        results = writer.write_outcomes([make_entry(), make_rejection()])
        writer.sweep_expired_data()
        return results


def test_authentication_error_names_settings_and_redacts_password():
    with run_redis({"requirepass": "right"}) as server:
        assert write_with_settings(redis_url=server.url, redis_password="right") == [True, True]
        for url in (server.url, server.url.replace("//", "//:hunter2@")):
            with pytest.raises(
                StoreUnavailable, match="check redis_username and redis_password"
            ) as error_info:
                write_with_settings(redis_url=url)
            assert "hunter2" not in str(error_info.value)


def test_writer_works_with_prefix_acl_and_no_channel_permission(redis_server, client):
    client.execute_command("ACL", "SETUSER", "me", "on", ">pw", "~city:*", "+@all", "-@dangerous")
    credentials = {"redis_username": "me", "redis_password": "pw"}
    assert write_with_settings(redis_url=redis_server.url, prefix="city", **credentials) == [True, True]


def test_writer_writes_nothing_if_acl_denies_a_script_command(redis_server, client):
    client.execute_command("ACL", "SETUSER", "me", "on", ">pw", "~*", "+@all", "-pexpire")
    with pytest.raises(StoreUnavailable, match="may not run PEXPIRE"):
        write_with_settings(redis_url=redis_server.url, redis_username="me", redis_password="pw")
    assert client.keys() == []


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make certificates")
@pytest.mark.parametrize(
    ("alt_name", "is_trusted", "cause"),
    [("IP:127.0.0.1", False, "self.signed"), ("DNS:other.test", True, "mismatch")],
)
def test_tls_rejects_untrusted_or_mismatched_certificate(tmp_path, alt_name, is_trusted, cause):
    cert, key = tmp_path / "cert", tmp_path / "key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=site"
    command += f" -addext subjectAltName={alt_name}"
    subprocess.run([*command.split(), "-keyout", key, "-out", cert], check=True, capture_output=True)
    config = {"tls-cert-file": cert, "tls-key-file": key, "tls-auth-clients": "no"}
    with run_redis(config, tls=True) as server, pytest.raises(StoreUnavailable, match=cause):
        write_with_settings(redis_url=server.url, redis_ca_file=cert if is_trusted else None)


@pytest.mark.parametrize("query", ["?no_such_option=1", "?socket_timeout=soon"])
def test_invalid_url_option_error_names_redis_url(redis_server, query):
    with pytest.raises(StoreUnavailable, match="redis_url"):
        write_with_settings(redis_url=redis_server.url + query)


@contextmanager
def run_tcp_proxy(get_port):
    """Yield the port of a proxy that, like a load balancer, routes each new connection to `get_port()`."""

    class Handler(BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", get_port())) as upstream, suppress(OSError):
                peers = {self.request: upstream, upstream: self.request}
                while data := (source := select(list(peers), [], [])[0][0]).recv(65536):
                    peers[source].sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=[0.02]).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()


def test_writer_reconnects_after_failover_behind_one_address(redis_server, client):
    ports = [redis_server.port]
    with (
        run_redis() as new_primary,
        run_tcp_proxy(lambda: ports[-1]) as port,
        Writer(Settings(redis_url=f"redis://127.0.0.1:{port}")) as writer,
    ):
        writer.write_outcomes([make_entry(0)])
        ports.append(new_primary.port)
        client.replicaof("127.0.0.1", new_primary.port)
        with pytest.raises(StoreUnavailable, match="read-only replica"):
            writer.write_outcomes([entry := make_entry()])
        assert writer.write_outcomes([entry]) == [True]


def test_writer_follows_sentinel_failover_and_sentinel_url_is_refused():
    config = {"requirepass": "secret", "masterauth": "secret", "repl-diskless-sync-delay": 0}
    with (
        run_redis(config) as primary,
        run_redis(config | {"replicaof": f"127.0.0.1 {primary.port}"}) as replica,
        Redis.from_url(replica.url, password="secret", db=0) as replica_client,
    ):
        wait_until(lambda: replica_client.info()["master_link_status"] == "up")
        with run_sentinel("Site", primary, "secret") as sentinel:
            with pytest.raises(UnsupportedServerError, match="Sentinel: list it in redis_sentinels"):
                write_with_settings(redis_url=sentinel.url)
            options = {"redis_sentinels": [f"127.0.0.1:{sentinel.port}"], "redis_password": "secret"}
            with pytest.raises(StoreUnavailable, match="has no primary"):
                write_with_settings(redis_url="redis://misspelled/0", **options)
            with Writer(Settings(redis_url="redis://Site/0", **options)) as writer:
                writer.write_outcomes([make_entry(0)])
                wait_until(lambda: replica_client.xlen("sensord:{41}:tags") == 1)
                primary.kill()
                entry = make_entry()

                def try_write():
                    with suppress(StoreUnavailable):
                        return writer.write_outcomes([entry])

                wait_until(try_write)
        assert replica_client.xlen("sensord:{41}:tags") == 2
