import os
from pathlib import Path

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.browser", "tests.support.servers"]

# Floating-point reductions depend on the thread count, which would make training results depend on the host.
os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def worker_port_range():
    """A stopped server's port appears free, so each xdist worker uses a disjoint port range."""
    from sensord.demo import servers

    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    servers.PORT_RANGE = servers.PORT_RANGE[worker :: int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))]


@pytest.fixture(scope="session")
def shared():
    """The directory of real audio and reference scores, which is outside the repository."""
    if not (directory := os.environ.get("SENSORD_TEST_DATA")):
        pytest.skip("needs real data: set SENSORD_TEST_DATA")
    return Path(directory).resolve()
