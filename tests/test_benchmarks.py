"""The benchmarks are too slow for the test suite, so only their imports are checked."""

from importlib import import_module
from pathlib import Path

import pytest

NAMES = sorted(path.stem for path in (Path(__file__).parents[1] / "benchmarks").glob("*.py"))
OPTIONAL_PACKAGES = {
    "convert_yamnet": "ai_edge_litert",
    "levels": "phonometry",
}  # In the `benchmark` extra.


@pytest.mark.parametrize("name", NAMES)
def test_benchmark_imports(name):
    if name in OPTIONAL_PACKAGES:
        pytest.importorskip(OPTIONAL_PACKAGES[name])
    import_module(f"benchmarks.{name}")
