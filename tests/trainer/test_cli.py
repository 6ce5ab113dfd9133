import subprocess
import sys

WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from trainer.cli import app; app()"


def test_train_command_reports_missing_extra(tmp_path):
    arguments = ["train", "edge", "--data", tmp_path, "--out", tmp_path / "run"]
    run = subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (1, "Error: torch is missing: install sensord's `train` extra\n")
