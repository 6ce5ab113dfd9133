from contextlib import ExitStack

import pytest

from sensord.alerts import service
from tests.support.alerts import AlertHarness


@pytest.fixture
def harness(redis_server, monkeypatch, tmp_path):
    monkeypatch.setattr(service, "POLL_INTERVAL_S", 0.02)
    with ExitStack() as stack:
        yield AlertHarness(redis_server.url, stack, tmp_path)
