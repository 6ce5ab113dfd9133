"""File names in a run directory. Importing this module does not load torch."""

from pathlib import Path

MODEL_FILE, REPORT_FILE, RUN_RECORD_FILE = "model.zip", "report.html", "run.json"
VALIDATION_FILE, OUT_OF_FOLD_FILE = "validation.csv", "out_of_fold.csv"
WITHOUT_CONTEXT_FILE = "without_context.csv"
EPOCH_MEAN_FILES = {VALIDATION_FILE: "validation_epochs.csv", OUT_OF_FOLD_FILE: "out_of_fold_epochs.csv"}
AUXILIARY_FILES = (REPORT_FILE, WITHOUT_CONTEXT_FILE, *EPOCH_MEAN_FILES, *EPOCH_MEAN_FILES.values())


def resolve_model_path(path: Path) -> Path:
    """Return the model file for `path`, a run directory or a model file."""
    return path / MODEL_FILE if path.is_dir() else path


def resolve_run_directory(path: Path) -> Path:
    """Return the run directory for `path`, that directory or a file in it."""
    return path.parent if path.is_file() else path
