"""Find Mosquitto and Redis on this machine, or install them in the user's cache."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

from sensord.util.errors import SensordError

CONDA_PACKAGES = ("mosquitto >=2,<3", "valkey-server >=8,<10")
# Distributions install Mosquitto here, which is often not on a non-root user's PATH.
SYSTEM_DIRECTORIES = ("/usr/sbin", "/usr/local/sbin", "/opt/homebrew/sbin")


def find_program(*names: str) -> str:
    """Return the path of the first of `names` that exists, installing the servers if none does."""
    if found := _search_directories(names, [*os.get_exec_path(), *SYSTEM_DIRECTORIES]):
        return found
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sensord"
    prefix = cache / "servers"
    marker = prefix / ".complete"  # Distinguishes a finished installation from an interrupted one.
    if not marker.exists():
        _install_servers(prefix, cache / "packages", names[0])
        marker.touch()
    if found := _search_directories(names, [str(prefix / "bin"), str(prefix / "sbin")]):
        return found
    raise SensordError(f"{names[0]} is missing from {prefix}: delete that directory and retry")


def _search_directories(names: tuple[str, ...], directories: list[str]) -> str | None:
    path = os.pathsep.join(directories)
    return next(filter(None, (shutil.which(name, path=path) for name in names)), None)


def _install_servers(prefix: Path, packages: Path, program: str) -> None:
    try:
        import rattler
    except ImportError:
        raise SensordError(f"{program} is not on PATH: install it, or sensord's `demo` extra") from None

    async def install_packages() -> None:
        gateway, host = rattler.Gateway(cache_dir=packages / "index"), rattler.VirtualPackage.detect()
        records = await rattler.solve(["conda-forge"], CONDA_PACKAGES, gateway=gateway, virtual_packages=host)
        await rattler.install(records, prefix, cache_dir=packages, show_progress=False)

    print(f"Installing Mosquitto and Valkey from conda-forge into {prefix}", file=sys.stderr)
    try:
        asyncio.run(install_packages())
    except Exception as error:  # rattler's errors share no base class.
        raise SensordError(
            f"{program} is not on PATH and could not be fetched from conda-forge ({error}): "
            "install Mosquitto and Redis with your package manager"
        ) from error
