"""The commands for building a concept library."""

import typer

commands = typer.Typer()
