"""What the commands' arguments and endings have in common."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from chiscope.cli.console import errors
from chiscope.configs.errors import UserError

Config = Annotated[
    str, typer.Argument(metavar="CONFIG", help="A YAML file, or the name of a bundled one.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the file's."),
]


def _folder(output: str) -> str:
    if os.path.isfile(output):
        raise UserError(f"{output} is a file. Give the folder that a config names as `output`.")
    return output


OutputUrl = Annotated[
    str, typer.Argument(metavar="OUTPUT", help="A run's `output`.", callback=_folder)
]


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        errors.print("Stopped. Finished work is stored: run the same command to resume.")
        raise typer.Exit(130) from None
