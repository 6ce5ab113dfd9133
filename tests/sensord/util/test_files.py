from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from sensord.util.errors import SensordError
from sensord.util.files import acquire_lock, is_locked


@pytest.mark.parametrize("name", ["lock", "."], ids=["file", "directory"])
def test_acquire_lock_raises_busy_message_until_released(tmp_path, name):
    path = tmp_path / name
    with acquire_lock(path):
        assert is_locked(path)
        with pytest.raises(SensordError, match="in use"), acquire_lock(path, busy_message="in use"):
            pass
    assert not is_locked(path)


def test_acquire_lock_blocks_without_busy_message(tmp_path):
    def acquire_and_release():
        with acquire_lock(tmp_path):
            pass

    with ThreadPoolExecutor() as pool:
        with acquire_lock(tmp_path):
            future = pool.submit(acquire_and_release)
            assert wait([future], 0.1).not_done
        future.result(60)


def test_is_locked_does_not_create_lock_file(tmp_path):
    assert not is_locked(tmp_path / "lock")
    assert not any(tmp_path.iterdir())
