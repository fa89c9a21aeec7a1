"""The one error type for a user's mistakes."""

import shlex
from collections.abc import Iterable
from difflib import get_close_matches
from importlib import metadata
from importlib.util import find_spec


class UserError(Exception):
    """Says what is wrong, where, and what to do. The CLI prints it without a traceback."""


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists the first few."""
    known = list(choices)
    by_lower_case = {choice.lower(): choice for choice in known}
    if near := get_close_matches(wrong.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[near[0]]!r}?"
    return f"There are: {', '.join(known[:24]) or 'none'}{', ...' if len(known) > 24 else ''}."


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def require(extra: str, *modules: str) -> None:
    """Refuses to go on without an extra's libraries, and gives the command that installs them."""
    if missing := [name for name in modules if not find_spec(name)]:
        raise UserError(f"{missing[0]} is not installed. Add it with: {_install_command(extra)}")


def _install_command(extra: str) -> str:
    """It names the extra's own packages, so it works wherever chiscope came from."""
    try:
        listed = metadata.requires("chiscope") or []
    except metadata.PackageNotFoundError:  # run from a checkout
        return f'pip install ".[{extra}]"'
    own = (each.partition(";")[0] for each in listed if each.endswith(f'extra == "{extra}"'))
    return f"pip install {shlex.join(own)}"
