"""How the stages tell a user interface where they are."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]


class Progress:
    """Shows nothing. The command line's subclass draws bars."""

    @contextmanager
    def stage(self, title: str, total: float | None = None, unit: str = "") -> Iterator[Advance]:
        """Spans a stage, which reports each finished amount to the function that it is given."""
        yield lambda amount: None

    def note(self, message: str) -> None:
        """One line that the user should read."""
