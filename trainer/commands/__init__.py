"""One module per command, and the parameters that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

ModelArgument = Annotated[Path, Argument(help="A model.zip, or the run directory that contains it.")]
RunOption = Annotated[Path, Option("--out", help="The run directory. Repeat a command to resume its run.")]
SetOption = Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")]
