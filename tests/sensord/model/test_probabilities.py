import numpy as np

from sensord.model.probabilities import pool_windows

OUTPUTS = np.array([[0.5, 0.5], [0.9, 0.1], [0.5, 0.5]], np.float32)


def test_pool_windows_takes_maximum():
    np.testing.assert_allclose(pool_windows(OUTPUTS, [1, 2], "max", False), [[0.5, 0.5], [0.9, 0.5]])


def test_pool_windows_renormalizes_geometric_mean():
    pooled = pool_windows(OUTPUTS, [1, 2], "geometric", True)
    np.testing.assert_allclose(pooled, [[0.5, 0.5], [0.75, 0.25]], rtol=1e-6)
