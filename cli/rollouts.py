"""The commands for rollouts as a data set, and the activations derived from them."""

from collections.abc import Mapping

import typer

from chiscope.cli.arguments import Config, Overrides, resumable
from chiscope.cli.console import console
from chiscope.configs.loading import load
from chiscope.configs.pairs import PairsConfig
from chiscope.configs.rollouts import RolloutsConfig

commands = typer.Typer()


@commands.command()
def rollouts(config: Config, overrides: Overrides = None) -> None:
    """Sample a model's rollouts into shards, behind gates, or resume that."""
    settings = load(RolloutsConfig, "rollouts", config, overrides or [])
    from chiscope.cli.bars import Bars
    from chiscope.cluster.rollouts import run_rollouts
    from chiscope.store.folder import Folder
    from chiscope.store.rollouts import MANIFEST

    with resumable():
        manifest = run_rollouts(settings, Bars())
    counts, folder = manifest["counts"], Folder(settings.output)
    console.print(
        f"\n{counts['conversations']:,} conversations with {counts['output_tokens']:,} output "
        f"tokens: {_listed(manifest['splits'])}.\n"
        f"Dropped: {_listed(counts, 'empty', 'looping')}. "
        f"Seeds skipped: {_listed(manifest['skipped_seeds'])}.\n"
        f"Gate reports: {folder.url(manifest['gates'])}\nManifest: {folder.url(MANIFEST)}"
    )


@commands.command()
def pairs(config: Config, overrides: Overrides = None) -> None:
    """Derive span pairs, whiteners and a crop pool from rollout shards, or resume that."""
    settings = load(PairsConfig, "pairs", config, overrides or [])
    from chiscope.cli.bars import Bars
    from chiscope.cluster.pairs import run_pairs
    from chiscope.store.pairs import MANIFEST

    with resumable():
        result = run_pairs(settings, Bars())
    manifest, counts = result.manifest, result.manifest["counts"]
    console.print(
        f"\n{counts['pairs']:,} pairs from {counts['conversations']:,} conversations, computed in "
        f"{manifest['precision']} at the layers {', '.join(map(str, result.layers))}.\n"
        f"Skipped: {_listed(counts, 'looping', 'thinking', 'too_short', 'too_long')}. "
        f"Whiteners: {len(manifest['whiteners'])}."
    )
    if crops := manifest["crops"]:
        dropped = _listed(
            crops["counts"], "span_prefix", "earlier", "repeated", "validation_prefix"
        )
        console.print(f"{crops['counts']['crops']:,} crops. Dropped: {dropped}.")
    console.print(f"Manifest: {result.folder.url(MANIFEST)}")


def _listed(counts: Mapping[str, int], *keys: str) -> str:
    return ", ".join(f"{counts[key]:,} {key}" for key in keys or counts if counts[key]) or "none"
