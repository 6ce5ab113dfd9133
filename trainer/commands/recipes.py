"""`trainer recipes`: list the built-in recipes, or print one as TOML."""

from typing import Annotated

import tomli_w
from typer import Argument, echo

from trainer.recipe import list_builtin_recipes, load_recipe


def run_recipes(name: Annotated[str | None, Argument(help="Print this recipe as TOML.")] = None) -> None:
    """List the built-in recipes, or show one in full."""
    if name is None:
        names = list_builtin_recipes()
        for builtin_name in names:
            echo(f"{builtin_name:{max(map(len, names))}}  {load_recipe(builtin_name).description}")
        return
    recipe = load_recipe(name)
    if recipe.members:  # Omit the defaults, which would override the members' own values.
        table = recipe.to_table({"name"}, exclude_none=True, exclude_unset=True)
        table["members"] = [member.name for member in recipe.members]
    else:
        table = recipe.to_table({"name", "members", "combine", "weights"}, exclude_none=True)
    echo(tomli_w.dumps(table), nl=False)
