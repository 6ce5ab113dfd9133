"""`trainer rollback`: undo the last promotion."""

import typer

from sensord.commands.flags import ConfigOption, ModelOption, StateDirOption
from sensord.settings import load_settings
from trainer.retrain.history import open_history


def run_rollback(
    state_dir: StateDirOption = None, config: ConfigOption = None, model: ModelOption = None
) -> None:
    """Restore the model that the last promotion replaced. Repeat to undo earlier promotions."""
    settings = load_settings(config, state_dir=state_dir, model=model)
    with open_history(settings) as history:
        typer.echo(f"Restored {history.roll_back()} to {settings.model_path}.")
