"""One dictionary's share of a run's tables, as rows or as arrays."""

from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from chiscope.configs.analysis import Analysis
from chiscope.store.run import Run

Row = dict[str, Any]
Array = NDArray[Any]


class Columns:
    """A table's columns as arrays, converted when asked for. A null number is NaN."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, name: str) -> Array:
        return np.asarray(self.table[name])

    def codes(self, name: str, values: tuple[str, ...]) -> Array:
        """Each row's place in `values`, or −1."""
        places = pc.index_in(self.table[name], pa.array(values)).fill_null(-1)
        return np.asarray(places).astype(np.int8)


class Results:
    """Rows are chosen by equality: `rows("lists", set="web", list="moved_over")`."""

    def __init__(self, run: Run, dictionary: str) -> None:
        self.run, self.dictionary = run, run.manifest.dictionaries[dictionary]
        self.name, self.width = dictionary, self.dictionary.width
        self.reference, self.held_out = run.manifest.reference, run.manifest.held_out
        self.study = run.manifest.study
        self.settings = Analysis.model_validate(self.study["analysis"])
        self._chosen: dict[tuple[Any, ...], pa.Table] = {}

    def columns(self, table: str, **equal: Any) -> Columns:
        return Columns(self._choose(table, *equal.items()))

    def rows(self, table: str, **equal: Any) -> list[Row]:
        return list(self._choose(table, *equal.items()).to_pylist())

    def row(self, table: str, **equal: Any) -> Row:
        """The one such row, or an empty one."""
        return next(iter(self.rows(table, **equal)), {})

    def chi(self, name: str) -> Array:
        """χ over all of a set's documents."""
        return self.columns("chi", set=name, window="all")["chi"]

    def summaries(self, column: str, view: str = "all") -> list[Row]:
        """The sets, held-out first, for which a figure of `summary` exists."""
        rows = (self.row("summary", view=view, set=name) for name in self.against_reference)
        return [row for row in rows if row.get(column) is not None]

    @cached_property
    def sets(self) -> list[str]:
        """Those that have documents: the reference, held-out, then the rest by group and step."""
        names = [row["set"] for row in self.rows("sets") if row["documents"]]
        groups = [self.place_of(name)[0] for name in names]

        def order(name: str) -> tuple[int, ...]:
            group, step = self.place_of(name)
            return name != self.reference, name != self.held_out, groups.index(group), step or 0

        return sorted(names, key=order)

    def place_of(self, name: str) -> tuple[str | None, int | None]:
        """A set's group and step."""
        settings = self.study["sets"].get(name, {})
        return settings.get("group"), settings.get("step")

    @property
    def against_reference(self) -> list[str]:
        return self.sets[1:]

    @property
    def compared(self) -> list[str]:
        """The sets that a reader chooses among. Held-out is one only if there is no other."""
        return [n for n in self.against_reference if n != self.held_out] or self.against_reference

    def _choose(self, table: str, *equal: tuple[str, Any]) -> pa.Table:
        """Each filter narrows the cached result of those before it."""
        key = (table, *equal)
        if key not in self._chosen:
            self._chosen[key] = (
                _where(self._choose(table, *equal[:-1]), *equal[-1]) if equal else self._read(table)
            )
        return self._chosen[key]

    def _read(self, table: str) -> pa.Table:
        if table not in self.run.tables:
            return pa.table({})
        return _where(self.run.table(table), "dictionary", self.name)


def _where(table: pa.Table, column: str, value: Any) -> pa.Table:
    if not len(table):
        return table
    rows = np.flatnonzero(np.asarray(pc.equal(table[column], value).fill_null(False)))
    if len(rows) and rows[-1] - rows[0] + 1 == len(rows):  # the usual case, which copies nothing
        return table.slice(rows[0], len(rows))
    return table.take(rows)
