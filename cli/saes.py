"""The commands for training an SAE, and steering with one."""

from typing import TYPE_CHECKING

import typer

from chiscope.cli.arguments import Config, Overrides, resumable
from chiscope.cli.console import console, plain_table
from chiscope.configs.loading import load
from chiscope.configs.steering import Steering
from chiscope.configs.training import Training

if TYPE_CHECKING:
    from chiscope.cluster.steering import Steered
    from chiscope.cluster.training import Trained

commands = typer.Typer()

_SHOWN_CONCEPTS = 24


@commands.command()
def train_sae(config: Config, overrides: Overrides = None) -> None:
    """Train SAEs on a model's activations, or resume their training."""
    settings = load(Training, "train-sae", config, overrides or [])
    from chiscope.cli.bars import Bars
    from chiscope.cluster.training import train_saes

    with resumable():
        trained = train_saes(settings, Bars())
    for name, each in trained.items():
        _print_trained(name, each)


@commands.command()
def steer(config: Config, overrides: Overrides = None) -> None:
    """Find the concepts behind a model's preference between texts, and ablate and steer them."""
    settings = load(Steering, "steer", config, overrides or [])
    from chiscope.cli.bars import Bars
    from chiscope.cluster.steering import run_steering

    with resumable():
        _print_steered(run_steering(settings, Bars()))


def _print_trained(name: str, trained: "Trained") -> None:
    meta, loss = trained.meta, trained.meta["loss"]
    recovered = "" if loss["recovered"] is None else f": {loss['recovered']:.1%} recovered"
    console.print(
        f"\n{name} stopped at the {meta['stop_reason']}, after {meta['tokens']:,} tokens "
        f"({meta['epochs']:.2g} epochs).\n"
        f"On held-out text: explained variance {meta['explained_variance']:.3f}, "
        f"L0 {meta['l0']:.1f}, {meta['dead_latents']:,} of {meta['latents']:,} latents dead.\n"
        f"The model's loss is {loss['clean']:.3f}, with the SAE spliced in {loss['spliced']:.3f}, "
        f"and with zeros {loss['zeroed']:.3f}{recovered}.\n"
        f"SAE: {trained.url}"
    )


def _print_steered(steered: "Steered") -> None:
    from chiscope.report.text import token_label

    preference = steered.tables["pairs"]["preference"].to_numpy()
    console.print(
        f"\nThe model prefers the first text in {(preference > 0).sum():,} of {len(preference):,} "
        f"pairs. Its mean preference is {preference.mean():+.3f} nats.\n"
    )
    table = plain_table("rank", "concept", "token", "pairs", "estimated", "ablated", "95% interval")
    concepts = steered.tables["concepts"]
    for row in concepts.filter(concepts["effect"].is_valid())[:_SHOWN_CONCEPTS].to_pylist():
        low, high = row["effect_low"], row["effect_high"]
        table.add_row(
            *(str(row[key]) for key in ("rank", "concept")),
            token_label(row["token"] or ""),
            f"{row['firing_pairs']:,}",
            *(f"{row[key]:+.3f}" for key in ("estimate", "effect")),
            "" if low is None else f"{low:+.3f} to {high:+.3f}",
        )
    if table.row_count:
        console.print(table, "")
    console.print(f"Tables and figures: {steered.url}")
