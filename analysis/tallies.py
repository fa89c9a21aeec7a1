"""Tallies: the dictionary-sized sums that a pass over a set's records fills."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from chiscope.analysis.arrays import Floats, Ints, Mask
from chiscope.analysis.chunks import Chunk, Layout
from chiscope.analysis.documents import Documents
from chiscope.analysis.selections import Selection
from chiscope.analysis.shifts import Moments

Sums = NDArray[Any]


class Tally(ABC):
    """Says how chunks are added up. It holds no sums, so it is small enough to send to tasks."""

    shape: tuple[int, ...]
    dtype: type[np.number[Any]] = np.float64
    needs_peaks = False

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * np.dtype(self.dtype).itemsize

    def start(self) -> Sums:
        return np.zeros(self.shape, self.dtype)

    @abstractmethod
    def add(self, sums: Sums, chunk: Chunk) -> None: ...

    def merge(self, sums: Sums, other: Sums) -> None:
        sums += other


class Totals(Tally):
    """Σ_d s(c, d): [selection, concept]. Selections of whole documents come first."""

    def __init__(self, selections: Sequence[Selection], layout: Layout) -> None:
        self._by_window: dict[int | None, list[Selection]] = {None: []}
        for selection in dict.fromkeys(selections):
            self._by_window.setdefault(selection.window, []).append(selection)
        self.selections = [s for alike in self._by_window.values() for s in alike]
        self.shape = (len(self.selections), layout.width)

    def add(self, sums: Sums, chunk: Chunk) -> None:
        start = 0
        for window, selections in self._by_window.items():
            if window is None:
                documents, coverage = chunk.documents, chunk.coverage
            else:
                documents, coverage = chunk.window(window)
            weights = _rows([selection.weights for selection in selections], documents)
            sums[start : start + len(selections)] += weights @ coverage
            start += len(selections)


class WindowFirings(Tally):
    """The documents in which a concept fires: [window, concept]."""

    dtype = np.int64

    def __init__(self, windows: int, layout: Layout) -> None:
        self.shape = (windows, layout.width)

    def add(self, sums: Sums, chunk: Chunk) -> None:
        for window, counts in enumerate(sums):
            counts += chunk.window_firing(window)


class MomentSums(Tally):
    """Σs, Σst, Σs², firing units and firing documents: [sum, selection, concept].

    A unit's copies of one text may lie in different shards. Each copy adds its own share of the
    unit's square, which is exact. Units of different texts need `GroupSums` instead.
    """

    def __init__(
        self, selections: Sequence[Selection], documents: Documents, layout: Layout
    ) -> None:
        self.selections = list(dict.fromkeys(selections))
        self.shape = (5, len(self.selections), layout.width)
        self._unit = documents.units.of_document
        self._folded = [(documents.size - 1)[s.weights > 0].sum() for s in self.selections]
        self._copies = [
            np.bincount(self._unit, s.weights).astype(np.int32) for s in self.selections
        ]

    def add(self, sums: Sums, chunk: Chunk) -> None:
        chosen = _rows([selection.weights for selection in self.selections], chunk.documents)
        copies = chosen * _rows(self._copies, self._unit[chunk.documents])
        sums[0] += chosen @ chunk.coverage
        sums[1:3] += chunk.second_moments(copies)
        sums[3:] += _product([chosen / np.maximum(copies, 1), chosen], chunk.firing)

    def moments(self, sums: Sums) -> dict[Selection, Moments]:
        moments = {}
        for index, selection in enumerate(self.selections):
            total, cross, square, units, firing = sums[:, index]
            count = np.count_nonzero(self._copies[index]) + self._folded[index]
            moments[selection] = Moments(total, cross, square, units.round(), firing, count)
        return moments


class GroupSums(Tally):
    """Σ_d s(c, d) within each resampling group: [group, concept]."""

    dtype = np.float32

    def __init__(self, selection: Selection, group: Ints, layout: Layout, groups: int = 0) -> None:
        self._chosen, self._group = selection.weights, group
        self.shape = (groups or int(group.max()) + 1, layout.width)

    def add(self, sums: Sums, chunk: Chunk) -> None:
        groups = self._group[chunk.documents]
        for row in np.flatnonzero(self._chosen[chunk.documents]):
            sums[groups[row]] += chunk.coverage[row]


class GroupFirings(Tally):
    """The documents of each resampling group in which a concept fires: [group, concept]."""

    def __init__(self, group: Ints, size: Ints, layout: Layout) -> None:
        self._group = group
        self.shape = (int(group.max()) + 1, layout.width)
        self.dtype = np.min_scalar_type(int(np.bincount(group, size).max())).type

    def add(self, sums: Sums, chunk: Chunk) -> None:
        for group, firing in zip(self._group[chunk.documents], chunk.firing, strict=True):
            sums[group] += firing.astype(self.dtype)


def _rows(arrays: Sequence[Floats | Ints | Mask], columns: Ints) -> Floats:
    rows = np.array([array[columns] for array in arrays], np.float32)
    return rows.reshape(len(arrays), len(columns))


def _product(weights: Sequence[Floats], matrix: Floats) -> Floats:
    """Each of `weights` times the matrix, which is read once for all of them."""
    return (np.concatenate(weights) @ matrix).reshape(len(weights), -1, matrix.shape[1])
