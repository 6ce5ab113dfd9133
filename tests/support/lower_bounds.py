"""Prints pip constraints that pin each dependency to its declared lower bound, for `make test-lowest`."""

import re
import tomllib
from pathlib import Path

if __name__ == "__main__":
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    for requirement in (*project["dependencies"], *extras["train"], *extras["demo"]):
        if match := re.match(r"([\w-]+)(?:\[\w+\])?>=([\d.]+)[^;]*(.*)", requirement):
            print("{}=={}{}".format(*match.groups()))
