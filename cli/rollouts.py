"""The commands for rollouts as a data set, and the activations derived from them."""

import typer

commands = typer.Typer()
