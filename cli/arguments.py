"""What the commands' arguments and endings have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from chiscope.cli.console import errors

Config = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a bundled one.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's."),
]
OutputUrl = Annotated[str, typer.Argument(metavar="OUTPUT", help="A run's `output`.")]


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        errors.print("Stopped. Finished work is stored: run the same command to resume.")
        raise typer.Exit(130) from None
