import json

import pytest
from typer.testing import CliRunner

from sensord.capture.directory import CaptureDirectory
from sensord.cli import app
from tests.support.entries import get_now_ms
from tests.support.web import add_clip


@pytest.fixture
def directory(tmp_path):
    directory = CaptureDirectory(tmp_path / "captures")
    add_clip(directory, "old", captured_at=get_now_ms() - 3 * 86_400_000)
    add_clip(directory, "labeled", captured_at=get_now_ms() - 1000)
    add_clip(directory, "other", sensor_id="[red]7")
    directory.set_labels("labeled", [])
    return directory


def invoke_captures(directory, *arguments, stdin=None):
    return CliRunner().invoke(app, ["captures", *arguments, "--state-dir", directory.path.parent], stdin)


def list_clip_names(directory):
    return [
        json.loads(line)["name"] for line in invoke_captures(directory, "list", "--json").output.splitlines()
    ]


def test_list_counts_clips_by_sensor(directory):
    rows = [line.split()[:4] for line in invoke_captures(directory).output.splitlines()[2:]]
    assert rows == [["41", "2", "2", "1"], ["[red]7", "1", "1", "0"], ["(all)", "3", "3", "1"]]


def test_purge_deletes_only_filtered_unlabeled_clips(directory):
    invoke_captures(directory, "purge", "--older-than-days", "2")
    assert list_clip_names(directory) == ["labeled", "other"]
    assert "--labelled" in invoke_captures(directory, "purge", "--sensor", "41").output
    assert list_clip_names(directory) == ["labeled", "other"]


def test_purge_of_labeled_clips_requires_confirmation(directory):
    assert invoke_captures(directory, "purge", "--labelled", stdin="n\n").exit_code == 1
    assert len(list_clip_names(directory)) == 3
    invoke_captures(directory, "purge", "--labelled", stdin="y\n")
    assert not list(directory.path.rglob("*.flac"))


def test_list_and_purge_succeed_without_capture_directory(tmp_path):
    directory = CaptureDirectory(tmp_path / "captures")
    assert [invoke_captures(directory, action).exit_code for action in ("list", "purge")] == [0, 0]
    assert not directory.path.exists()
