"""Where the atlas's steps run, and where their results are kept."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from chiscope.concepts.language.questions import Ask
from chiscope.store.folder import Folder
from chiscope.store.hashing import fingerprint

Piece = TypeVar("Piece")
Result = TypeVar("Result")
Advance = Callable[[float], None]

STEPS = "steps"


class Model(NamedTuple):
    """A language model."""

    name: str
    identity: str
    """Changes with anything that changes its answers."""
    ask: Ask


class Work:
    """Runs everything in this process, and shows nothing. The cluster's subclass uses Ray."""

    def __init__(self, folder: Folder, device: str = "cpu") -> None:
        self.folder, self._device = folder, device

    def stage(self, title: str, total: float, unit: str) -> AbstractContextManager[Advance]:
        return nullcontext(lambda amount: None)

    def note(self, message: str) -> None:
        """One line that the user should read."""

    def on_cpus(
        self, function: Callable[[Folder, Piece], Result], pieces: Sequence[Piece]
    ) -> Iterator[Result]:
        """The results, in any order."""
        return (function(self.folder, piece) for piece in pieces)

    def on_devices(
        self, load: Callable[[Folder, str], Callable[[Piece], Result]], pieces: Sequence[Piece]
    ) -> Iterator[Result]:
        """`load` is called once per device, and gives the function that does one piece."""
        return map(load(self.folder, self._device), pieces)

    def fill(
        self,
        title: str,
        unit: str,
        pieces: Mapping[str, Piece],
        run: Callable[[list[tuple[str, Piece]]], Iterable[object]],
    ) -> None:
        """Has those of some files made that are not stored. `run` gets each with its piece."""
        stored = self.stored(pieces)
        if missing := [(name, piece) for name, piece in pieces.items() if name not in stored]:
            with self.stage(title, len(missing), unit) as advance:
                for _ in run(missing):
                    advance(1)

    def stored(self, names: Iterable[str]) -> set[str]:
        """All that lies beside these files. A listing costs less than asking for each."""
        folders = {name.rpartition("/")[0] for name in names}
        return {name for each in folders for name in self.folder.names(each)}

    def rows(self, name: str) -> int:
        with self.folder.open_parquet(name) as file:
            return int(file.metadata.num_rows)

    def once(self, name: str, make: Callable[[], pa.Table], **options: Any) -> str:
        """Stores a table unless it is there, and returns its name."""
        if not self.folder.exists(name):
            self.folder.write_parquet(name, make(), once=True, **options)
        return name


def step_file(step: str, *inputs: Any) -> str:
    """Where a step's result is. Inputs name the files of earlier steps, so changes carry on."""
    return f"{STEPS}/{step}/{fingerprint(*inputs)}.parquet"


def batched(items: Sequence[Piece], size: int) -> list[Sequence[Piece]]:
    return [items[start : start + size] for start in range(0, len(items), size)]
