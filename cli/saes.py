"""The commands for training an SAE, and steering with one."""

import typer

commands = typer.Typer()
