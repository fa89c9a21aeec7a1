"""How the stages tell a user interface where they are."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

from chiscope.cluster.outlook import Outlook

Advance = Callable[[float], None]


class Progress:
    """Shows nothing. The command line's subclass draws bars."""

    @contextmanager
    def stage(self, title: str, total: float | None = None, unit: str = "") -> Iterator[Advance]:
        """Spans a stage, which reports each finished amount to the function that it is given."""
        yield lambda amount: None

    def note(self, message: str) -> None:
        """One line that the user should read."""

    def fault(self, message: str) -> None:
        """Something went wrong, and the run goes on."""
        self.note(message)

    def planned(self, sets: Mapping[str, Outlook]) -> None:
        """What is stored and what is left, before any work starts."""
