"""Consistency checks between the documentation and the code."""

import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

import sensord.cli
import trainer.cli
from tests.support.daemon import run_daemon

ROOT = Path(__file__).parents[1]
REFERENCE_DIRECTORY = ROOT / "docs/reference"
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
APPS = {"sensord": sensord.cli.app, "trainer": trainer.cli.app}
COMMANDS = [(program, command.name) for program, app in APPS.items() for command in app.registered_commands]
METRIC_SUFFIXES = {"counter": "_total"}


def read_prose(page: Path) -> str:
    """Return the page's Markdown without its fenced code blocks."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE)


def read_sections(page: Path) -> dict[str, str]:
    """Return the text under each heading, keyed by the heading."""
    parts = re.split(r"^#+ (.*)$", read_prose(page), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def list_anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub generates for the page's headings."""
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in read_sections(page)}


def list_relative_links(page: Path) -> list[tuple[Path, str]]:
    """Return each relative link's target path and anchor, which may be empty."""
    links = re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", read_prose(page))
    return [((page.parent / path if path else page).resolve(), anchor) for path, anchor in links]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_and_anchors_resolve(page):
    broken_links = [
        f"{target}#{anchor}"
        for target, anchor in list_relative_links(page)
        if not target.exists() or (anchor and anchor not in list_anchors(target))
    ]
    assert broken_links == []


def test_readme_links_to_every_page():
    linked_paths = {target for target, _ in list_relative_links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/*/*.md")} - linked_paths == set()


def test_cli_reference_has_one_section_per_command():
    headings = read_sections(REFERENCE_DIRECTORY / "cli.md")
    documented_commands = {heading for heading in headings if re.fullmatch(r"(sensord|trainer) \S+", heading)}
    assert documented_commands == {f"{program} {command}" for program, command in COMMANDS}


@pytest.mark.parametrize(("program", "command"), COMMANDS)
def test_cli_reference_names_every_option(program, command):
    result = CliRunner().invoke(APPS[program], [command, "--help"])
    assert result.exit_code == 0, result.output
    options = set(re.findall(r"^  (--[\w-]+)", result.output, flags=re.MULTILINE))
    assert "--help" in options

    sections = read_sections(REFERENCE_DIRECTORY / "cli.md")
    text = sections["Command line"] + sections["Settings options"] + sections[f"{program} {command}"]
    assert options - set(re.findall(r"--[\w-]+", text)) == set()


def test_metrics_reference_matches_exposed_metrics(broker, redis_server):
    with run_daemon(mqtt_url=broker.url, redis_url=redis_server.url) as daemon:
        _, exposition = daemon.fetch_path("/metrics")
    exposed_types = {
        family.name + METRIC_SUFFIXES.get(family.type, ""): family.type
        for family in text_string_to_metric_families(exposition)
        if family.name.startswith("sensord_") and not family.name.endswith("_created")
    }
    reference = read_prose(REFERENCE_DIRECTORY / "metrics.md")
    assert dict(re.findall(r"^\| `(sensord_\w+)` \| (\w+) \|", reference, re.MULTILINE)) == exposed_types
