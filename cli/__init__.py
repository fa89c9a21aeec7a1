"""The `chiscope` command: parse, call, print."""

from chiscope.cli.commands import main

__all__ = ["main"]
