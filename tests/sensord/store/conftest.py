import pytest
from redis import Redis

from sensord.settings import Settings
from sensord.store.reader import Reader
from sensord.store.writer import Writer


@pytest.fixture
def settings(redis_server, tmp_path):
    return Settings(redis_url=redis_server.url, state_dir=tmp_path)


@pytest.fixture
def client(redis_server):
    with Redis.from_url(redis_server.url, decode_responses=True) as client:
        yield client


@pytest.fixture
def writer(settings):
    with Writer(settings) as writer:
        yield writer


@pytest.fixture
def reader(settings):
    with Reader(settings) as reader:
        yield reader
