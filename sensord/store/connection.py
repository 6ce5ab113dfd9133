"""The connection to Redis or a Redis Cluster or a Sentinel service, and Lua script execution."""

import hashlib
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import msgpack
from redis import Redis, RedisCluster, Sentinel, exceptions
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.retry import Retry
from redis.sentinel import MasterNotFoundError

from sensord.settings import Settings
from sensord.settings.urls import split_address
from sensord.store.keys import SCHEMA_VERSION, RedisKeys
from sensord.util.cancellation import raise_if_cancelled
from sensord.util.errors import SensordError

SOCKET_TIMEOUT_S = 5.0
MIN_REDIS_VERSION = (6, 2)

RedisClient = Any  # Redis, RedisCluster or a pipeline. redis-py has no precise types for their replies.


class StoreUnavailable(SensordError):
    """Redis is unreachable, out of memory, read-only or denies access. The call is safe to retry."""


class PermissionDeniedError(StoreUnavailable):
    """The user's ACL does not allow a command or a key."""


class UnsupportedServerError(StoreUnavailable):
    """The server can never be used with these settings, so the daemon does not start."""


class SchemaMismatchError(UnsupportedServerError):
    """The data in Redis was written by a version of sensord with another schema."""


class ScriptCall(NamedTuple):
    """A call of a script in lua/, which receives `arguments` as the table `args`."""

    script: str
    keys: Sequence[str]
    arguments: object

    @classmethod
    def from_command(cls, key: str, key_type: str, command: str, *arguments: str) -> "ScriptCall":
        """Return a call that runs `command` on `key`, after renaming the key if it has another type."""
        return cls("shared", [key], {"key_type": key_type, "command": command, "arguments": arguments})


class RedisConnection(AbstractContextManager["RedisConnection"]):
    """A thread-safe client that connects on first use, and detects whether Redis is a Cluster."""

    def __init__(self, settings: Settings) -> None:
        self.keys = RedisKeys(settings.prefix)
        self._settings = settings
        self._client: RedisClient = None
        self._lock = threading.Lock()

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the sockets."""
        client, self._client = self._client, None
        if client is not None:
            client.close()

    @contextmanager
    def use_client(self) -> Iterator[RedisClient]:
        """Yield the client, and convert its errors to StoreUnavailable."""
        raise_if_cancelled()
        try:
            yield self._client or self._connect_client()
        except (exceptions.RedisError, exceptions.RedisClusterException) as error:
            if _is_replica_error(error):
                # After a failover, open sockets still lead to the former primary. Other threads may be using
                # the client, so it is dropped and not closed.
                self._client = None
            is_denied = isinstance(error, exceptions.NoPermissionError)
            error_type = PermissionDeniedError if is_denied else StoreUnavailable
            raise error_type(f"Redis at {self._settings.redis_url} {_describe_error(error)}") from error

    @contextmanager
    def use_pipeline(self) -> Iterator[RedisClient]:
        """Like `use_client`, but yield a non-transactional pipeline."""
        with self.use_client() as client:
            yield client.pipeline(transaction=False)

    def run_scripts(self, calls: Sequence[ScriptCall]) -> list[Any]:
        """Run the scripts in one round trip, and return their replies."""
        with self.use_client() as client:
            replies = _evaluate_scripts(client, calls, by_hash=True)
            uncached = [i for i, reply in enumerate(replies) if isinstance(reply, exceptions.NoScriptError)]
            if uncached:
                retried = _evaluate_scripts(client, [calls[i] for i in uncached], by_hash=False)
                for i, reply in zip(uncached, retried, strict=True):
                    replies[i] = reply
            for reply in replies:
                if isinstance(reply, Exception):
                    raise reply
            return replies

    def get_time_ms(self) -> int:
        """Return the server's time in Unix milliseconds, which is the clock of its stream ids."""
        with self.use_client() as client:
            seconds, microseconds = client.time()
        return int(seconds * 1000 + microseconds // 1000)

    def get_node_info(self, section: str = "default") -> dict[str, dict[str, Any]]:
        """Return a section of INFO for each primary, by its address."""
        with self.use_client() as client:
            if hasattr(client, "get_primaries"):  # A Cluster.
                return {node.name: client.info(section, target_nodes=node) for node in client.get_primaries()}
            return {self._settings.redis_url: client.info(section)}

    def check_schema(self) -> None:
        """Raise SchemaMismatchError if the stored schema version is unknown or newer than SCHEMA_VERSION."""
        with self.use_client() as client:
            version = client.get(self.keys.schema)
        if version not in (None, *map(str, range(1, SCHEMA_VERSION + 1))):
            raise SchemaMismatchError(
                f"{self.keys.schema} in Redis is {version!r}, but this sensord supports up to schema "
                f"{SCHEMA_VERSION}: upgrade sensord, or set another prefix"
            )

    def _connect_client(self) -> RedisClient:
        # Connect outside the lock, so that an unresponsive server does not serialize the callers' timeouts.
        client = _create_client(self._settings)
        with self._lock:
            if self._client is None:
                self._client = client
            else:
                client.close()
            return self._client


def execute_ignoring_wrong_type(pipeline: RedisClient, default: object) -> list[Any]:
    """Return the replies, with `default` for WRONGTYPE errors, so that one key cannot fail a whole query."""
    replies = pipeline.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, Exception) and "WRONGTYPE" not in str(reply):
            raise reply
    return [default if isinstance(reply, Exception) else reply for reply in replies]


def _create_client(settings: Settings) -> RedisClient:
    options: dict[str, Any] = {
        "username": settings.redis_username,
        "password": settings.redis_password and settings.redis_password.get_secret_value(),
        "protocol": 2,
        "decode_responses": True,
        "encoding_errors": "backslashreplace",
        "socket_timeout": SOCKET_TIMEOUT_S,
        "socket_connect_timeout": SOCKET_TIMEOUT_S,
        # Retry once, for a stale socket. The outbox handles longer outages.
        "retry": Retry(NoBackoff(), 1, supported_errors=(exceptions.ConnectionError,)),
    }
    if settings.redis_url.startswith("rediss:"):
        options |= {
            "ssl_check_hostname": True,
            "ssl_ca_certs": settings.redis_ca_file,
            "ssl_certfile": settings.redis_cert_file,
            "ssl_keyfile": settings.redis_key_file,
        }
    url = settings.redis_address
    try:
        if settings.redis_sentinels:
            client = _create_sentinel_client(settings, options)
        else:
            client = Redis.from_url(url, **options)
        reply = client.execute_command("HELLO", 2)
    except (TypeError, ValueError) as error:
        raise StoreUnavailable(f"redis_url has an invalid option: {error}") from error
    server = dict(zip(reply[::2], reply[1::2], strict=True))
    if tuple(map(int, server["version"].split(".")[:2])) < MIN_REDIS_VERSION:
        raise exceptions.RedisError(f"version {server['version']} is too old: sensord requires 6.2 or newer")
    if server["mode"] == "sentinel":
        raise UnsupportedServerError(
            f"{settings.redis_url} is a Redis Sentinel: list it in redis_sentinels, and set redis_url to "
            "redis://SERVICE_NAME/0"
        )
    if server["mode"] == "cluster":
        client.close()
        # Keep the URL's host as the startup node, in case every node restarts at a new address.
        return RedisCluster.from_url(url, dynamic_startup_nodes=False, **options)
    return client


def _create_sentinel_client(settings: Settings, options: dict[str, Any]) -> RedisClient:
    """Return a client of the primary of the service that is named by the host of `redis_url`."""
    url_options: dict[str, Any] = parse_url(settings.redis_address)  # type: ignore[no-untyped-call]
    options = options | {"ssl": settings.redis_url.startswith("rediss:")}
    options |= {key: url_options[key] for key in url_options.keys() - {"host", "port", "connection_class"}}
    password = settings.redis_sentinel_password and settings.redis_sentinel_password.get_secret_value()
    sentinel_options = options | {"username": None, "password": password, "db": 0}
    addresses = [split_address(address) for address in settings.redis_sentinels]
    sentinel: Any = Sentinel(addresses, sentinel_kwargs=sentinel_options)
    return sentinel.master_for(urlsplit(settings.redis_url).netloc, **options)


def _evaluate_scripts(client: RedisClient, calls: Sequence[ScriptCall], *, by_hash: bool) -> list[Any]:
    pipeline = client.pipeline(transaction=False)
    for script, keys, arguments in calls:
        source, digest = _load_script(script)
        command = ("EVALSHA", digest) if by_hash else ("EVAL", source)
        packed = msgpack.packb(arguments, use_bin_type=False, unicode_errors="backslashreplace")
        pipeline.execute_command(*command, len(keys), *keys, packed)
    return list(pipeline.execute(raise_on_error=False))


@cache
def _load_script(name: str) -> tuple[bytes, str]:
    source = b"".join((files(__package__) / "lua" / f"{part}.lua").read_bytes() for part in ("prelude", name))
    return source, hashlib.sha1(source, usedforsecurity=False).hexdigest()


def _is_replica_error(error: Exception) -> bool:
    # Redis 6 wraps the errors of a script's commands in a generic one.
    return isinstance(error, exceptions.ReadOnlyError | exceptions.MasterDownError) or "-READONLY" in str(
        error
    )


def _describe_error(error: Exception) -> str:
    if isinstance(error, MasterNotFoundError):  # Its message can contain the connection's options.
        return "has no primary: check redis_sentinels, redis_sentinel_password and the service's name"
    if _is_replica_error(error):
        return "is a read-only replica"
    if isinstance(error, exceptions.AuthenticationError):
        return "rejected the credentials: check redis_username and redis_password"
    if isinstance(error, exceptions.OutOfMemoryError):
        return "is full: increase its maxmemory, or shorten the retention with `sensord retention`"
    if isinstance(error, exceptions.ConnectionError | exceptions.TimeoutError):
        return f"cannot be reached: {error}"
    return f"returned an error: {error}"
