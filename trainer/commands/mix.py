"""`trainer mix`: write labeled scenes mixed from events and backgrounds."""

from pathlib import Path
from typing import Annotated

import typer

from sensord.util.errors import SensordError
from trainer.recipe import load_recipe
from trainer.scenes.write import add_scene_sources, write_scenes


def run_mix(
    out: Annotated[Path, typer.Option(help="New directory for audio/ and annotations.csv.")],
    recipe: Annotated[str | None, typer.Argument(help="Recipe with a scenes table, such as starter.")] = None,
    data: Annotated[Path, typer.Option(help="Root directory of the recipe's clips.")] = Path(),
    events: Annotated[list[Path] | None, typer.Option(help="Labeled event clips to mix in.")] = None,
    backgrounds: Annotated[
        list[Path] | None, typer.Option(help="Background recordings. Without a CSV file, they have no tags.")
    ] = None,
    count: Annotated[int, typer.Option(min=1, help="Number of scenes.")] = 1000,
    validate: Annotated[
        float, typer.Option(min=0, max=1, help="Fraction of scenes mixed from held-out recordings.")
    ] = 0.2,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a recipe key.")
    ] = None,
) -> None:
    """Mix events into backgrounds at random times, distances and levels, and write the labeled scenes."""
    if not recipe and not (events and backgrounds):
        raise SensordError("specify --events and --backgrounds, or a recipe and its --data")
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise SensordError(f"{out} exists and is not an empty directory; choose another --out")
    base_recipe = load_recipe(recipe or "edge", assignments or [])
    scene_recipe = add_scene_sources(base_recipe, events or [], backgrounds or [])
    validate_count = len(write_scenes(scene_recipe, data, out, count, validate).get_split_rows("validate"))
    typer.echo(f"Wrote {count} scenes to {out}, {validate_count} of them for validation.")
