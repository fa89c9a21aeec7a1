"""A row group of records, in the forms in which it is summed."""

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from chiscope.analysis.arrays import Floats, Ints
from chiscope.store.folds import matrix_of
from chiscope.store.records import firings_of

PEAK_COLUMNS = ["tokens", "peak", "position"]


class Layout(NamedTuple):
    """What a chunk must know of the dictionary."""

    window: int
    width: int


class Peaks(NamedTuple):
    """One document's firing concepts, and the token on which each is strongest."""

    concept: Ints
    token: Ints


class Chunk:
    """Each form is made when it is first asked for.

    A document fires about a sixth of a dictionary. At that density, a dense matrix makes the sums
    of many selections one BLAS product, which is far cheaper than a sparse scatter for each.
    """

    def __init__(self, records: pa.Table, documents: Ints, layout: Layout) -> None:
        self.documents = documents
        """Each row's place among the set's documents."""
        self._records, self._layout = records, layout
        self._firings = firings = firings_of(records)
        self._first_window = np.concatenate([[0], np.cumsum(firings.windows)])
        self._by_window = firings.by_window(layout.width)
        self._first_entry = self._by_window.indptr[self._first_window]

    @cached_property
    def coverage(self) -> Floats:
        """s(c, d): [document, concept]."""
        arrays = (self._contributions(), self._firings.concept, self._first_entry)
        shape = (len(self.documents), self._layout.width)
        return np.asarray(sparse.csr_array(arrays, shape=shape).toarray())  # windows add up

    @cached_property
    def firing(self) -> Floats:
        """1 where a concept fires: [document, concept]."""
        return np.sign(self.coverage)

    def second_moments(self, weights: Floats) -> tuple[Floats, Floats]:
        """Σ s·t and Σ s² under each row of weights, where t is a document's total."""
        coverage = self.coverage
        return (weights * coverage.sum(axis=1)) @ coverage, weights @ np.square(coverage)

    def window(self, index: int) -> tuple[Ints, sparse.csr_array]:
        """The documents that reach a position window, and their s within it."""
        reach = self._firings.windows > index
        return self.documents[reach], self._by_window[self._first_window[:-1][reach] + index]

    def window_firing(self, index: int) -> Ints:
        """Per concept: the documents in which it fires within a position window."""
        return np.bincount(self.window(index)[1].indices, minlength=self._layout.width)

    @cached_property
    def peaks(self) -> list[Peaks]:
        """Per document. Of equal peaks in several windows, the first counts."""
        firings, tokens = self._firings, self._records["tokens"].combine_chunks()
        strongest = np.empty(self._layout.width, np.int32)
        peaks = []
        for row, ids in enumerate(tokens):
            entries = slice(*self._first_entry[row : row + 2])
            sizes = firings.window_entries[slice(*self._first_window[row : row + 2])]
            window = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
            concept = firings.concept[entries].astype(np.intp)
            # Positive floats order as their bits do, and stored peaks leave the low bits free.
            strength = firings.peak[entries].view(np.int32) - window
            strongest.fill(np.iinfo(np.int32).min)
            np.maximum.at(strongest, concept, strength)
            best = np.flatnonzero(strength == strongest.take(concept))
            position = window * self._layout.window + firings.position[entries]
            peaks.append(Peaks(concept.take(best), ids.values.to_numpy().take(position.take(best))))
        return peaks

    def _contributions(self) -> Floats:
        """Each entry's part of its document's s."""
        firings = self._firings
        counted = np.add.reduceat(firings.window_tokens, self._first_window[:-1])
        shares = (firings.window_tokens / np.repeat(counted, firings.windows)).astype(np.float32)
        parts = np.repeat(shares, firings.window_entries)
        parts *= firings.mean
        return parts


class FoldedChunk(Chunk):
    """Cells of folded documents, whose sums were taken when they were captured."""

    def __init__(self, cells: pa.Table, documents: Ints, layout: Layout) -> None:
        self.documents, self.peaks = documents, []
        self._stored = partial(matrix_of, cells, layout.width)
        self.coverage, self.firing = (self._stored(name).toarray() for name in ("total", "firing"))

    def second_moments(self, weights: Floats) -> tuple[Floats, Floats]:
        return weights @ self._stored("cross"), weights @ self._stored("square")

    def window(self, index: int) -> tuple[Ints, sparse.csr_array]:
        return self.documents, self._stored("total", index)

    def window_firing(self, index: int) -> Ints:
        return np.asarray(self._stored("firing", index).sum(axis=0), np.int64)
