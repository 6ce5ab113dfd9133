"""`trainer retrain`: retrain the live model on the labeled captures, and promote it if it is better."""

from pathlib import Path
from typing import Annotated

import typer

from sensord.commands.flags import ConfigOption, ModelOption, StateDirOption
from sensord.settings import load_settings
from sensord.util.cpu import configure_worker_process
from trainer.data.taxonomies import read_taxonomy
from trainer.retrain.pipeline import run_retraining
from trainer.retrain.promotion import CONFIDENCE, PromotionDecision


def run_retrain(
    state_dir: StateDirOption = None,
    config: ConfigOption = None,
    model: ModelOption = None,
    data: Annotated[
        list[Path] | None,
        typer.Option(help="Additional dataset, or another daemon's capture directory. Repeatable."),
    ] = None,
    taxonomy: Annotated[
        Path | None, typer.Option(help="Taxonomy file with the model's tags and new ones.")
    ] = None,
    promote: Annotated[bool, typer.Option(help="With --no-promote, only evaluate the candidate.")] = True,
    again: Annotated[bool, typer.Option("--again", help="Retrain even without new labels.")] = False,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Fine-tune, and override a recipe key."),
    ] = None,
) -> None:
    """Retrain the live model on the labeled clips, and promote the result if it is significantly better."""
    configure_worker_process()
    result = run_retraining(
        load_settings(config, state_dir=state_dir, model=model),
        data or [],
        taxonomy=read_taxonomy(taxonomy) if taxonomy else None,
        assignments=assignments or [],
        promote=promote,
        force=again,
    )
    if result.decision and result.decision.tags:
        _print_scores(result.decision)
    if result.decision:
        _print_errors(result.decision)
    typer.echo(result.message)


def _print_scores(decision: PromotionDecision) -> None:
    width = max(len(tag.key) for tag in decision.tags) + 4
    typer.echo("Average precision on held-out clips (maximum 1):")
    typer.echo(f"{'':{width}}positives   live  candidate")
    for tag in decision.tags:
        suffix = "  new" * (tag.key in decision.added_tags)
        typer.echo(f"{tag.key:{width}}{tag.positive_count:9}{tag.before:7.3f}{tag.after:11.3f}{suffix}")
    typer.echo(f"{'mean':{width + 9}}{decision.before:7.3f}{decision.after:11.3f}")
    typer.echo(
        f"With {CONFIDENCE:.0%} confidence, the mean changes by at least {decision.gain_lower_bound:+.3f}."
    )


def _print_errors(decision: PromotionDecision) -> None:
    rows = [tag for tag in decision.errors if tag.positive_count or any(tag.false_positive_counts)]
    width = max((len(tag.key) for tag in rows), default=0) + 4
    typer.echo("Errors on held-out clips at the stored thresholds (live -> candidate):")
    typer.echo(f"{'':{width}}{'misses':>20}{'false positives':>20}")
    for tag in rows:
        columns = (tag.miss_counts, tag.positive_count), (tag.false_positive_counts, tag.negative_count)
        cells = (f"{old} -> {new} of {total}".rjust(20) for (old, new), total in columns)
        typer.echo(f"{tag.key:{width}}{''.join(cells)}")
    typer.echo(f"The other {len(decision.errors) - len(rows)} labeled tags have no positives and no errors.")
    if decision.warning:
        typer.echo(decision.warning)
