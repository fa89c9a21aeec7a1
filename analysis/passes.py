"""Passes over the records, cut into tasks for whichever map function is given."""

import math
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from chiscope.analysis.arrays import Ints
from chiscope.analysis.chunks import PEAK_COLUMNS, Chunk, FoldedChunk, Layout
from chiscope.analysis.documents import SCANNED, Documents, scan_part
from chiscope.analysis.tallies import Sums, Tally
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder
from chiscope.store.folds import folds_file
from chiscope.store.records import MEAN_COLUMNS
from chiscope.store.sets import Part, StoredSet, read_rows
from chiscope.store.sums import SUMS, read_sums, sums_file, write_sums

_THREADS = min(os.cpu_count() or 1, 8)
_DOCUMENTS_PER_MERGE = 300
"""A task sums about this many documents in the time that the driver takes to merge its result."""


@dataclass(frozen=True)
class Workers:
    """Where tasks run. By default, one after another in this process."""

    map: Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]] = map
    """Gives the function's result for each piece of work, in any order."""
    count: int = 1
    sums_bytes: int = 600 << 20
    """The most that a task's sums may take. A set with larger ones is read in several passes."""


def whole(sums: Sums) -> tuple[Sums]:
    return (sums,)


class Question(NamedTuple):
    """A tally, and the arrays that are wanted of its sums. Only those are kept and stored."""

    tally: Tally
    reduce: Callable[[Sums], Iterable[Any]] = whole


class Reader:
    """Answers from stored sums where it can, and otherwise from one dictionary's records."""

    def __init__(self, folder: Folder, dictionary: StoredDictionary, workers: Workers) -> None:
        self.folder, self.dictionary, self.workers = folder, dictionary, workers
        self.layout = Layout(dictionary.window, dictionary.width)
        self._stored = folder.names(SUMS)

    def scan(self) -> dict[str, pa.Table]:
        """Every set's per-document columns."""
        sets, max_tokens = self.dictionary.sets, self.dictionary.max_tokens
        files = {name: sums_file(stored, max_tokens) for name, stored in sets.items()}
        scans = {n: [SCANNED.empty_table()] for n in sets if files[n] not in self._stored}
        parts = [(name, index) for name in scans for index in range(len(sets[name].parts))]
        tasks = min(self.workers.count, len(parts))
        read = partial(_scan_parts, self.folder, sets, max_tokens)
        for result in self.workers.map(read, [parts[task::tasks] for task in range(tasks)]):
            for name, table in result:
                scans[name].append(table)
        for name in list(scans):
            self.folder.write_parquet(files[name], pa.concat_tables(scans.pop(name)))
        return {name: self.folder.read_parquet(file) for name, file in files.items()}

    def answer(
        self, documents: Documents, questions: Mapping[Hashable, Question]
    ) -> dict[Hashable, list[Any]]:
        """Reads a set's records as few times as memory allows. Equal tallies are filled once."""
        answers = {}
        tallies: dict[str, Tally] = {}
        waiting = defaultdict(list)
        for key, (tally, reduce) in questions.items():
            name = sums_file(documents.stored, tally)
            if (file := sums_file(name, reduce)) in self._stored:
                answers[key] = read_sums(self.folder, file)
            else:
                waiting[tallies.setdefault(name, tally)].append((key, reduce, file))

        def settle(tally: Tally, sums: Sums) -> None:
            for key, reduce, file in waiting[tally]:
                answers[key] = [np.asarray(array) for array in reduce(sums)]
                write_sums(self.folder, file, answers[key])

        for batch in _batches(list(waiting), self.workers.sums_bytes):
            with ThreadPoolExecutor(_THREADS) as threads, threadpool_limits(1):
                list(threads.map(settle, batch, self._fill(documents, batch)))
        return {key: [array[()] for array in arrays] for key, arrays in answers.items()}

    def _fill(self, documents: Documents, tallies: list[Tally]) -> list[Sums]:
        """Each tally's sums, from one pass."""
        merged = [tally.start() for tally in tallies]
        read = partial(_sum_parts, self.folder, tallies, self.layout)
        for result in self.workers.map(read, _pieces(documents, self.workers.count)):
            for tally, sums, more in zip(tallies, merged, result, strict=True):
                tally.merge(sums, more)
        return merged


_Piece = list[tuple[Part, Ints, Ints]]
"""One task's parts, each with the rows to read and their places among the set's documents."""


def _pieces(documents: Documents, workers: int) -> list[_Piece]:
    """Equal runs of documents, as many as make summing and merging take about equally long."""
    count = min(workers, math.ceil(math.sqrt(len(documents) / _DOCUMENTS_PER_MERGE)))
    pieces: list[_Piece] = []
    for run in np.array_split(np.arange(len(documents), dtype=np.int32), count):
        by_part = np.split(run, np.flatnonzero(np.diff(documents.part[run])) + 1)
        parts = [documents.stored.parts[documents.part[places[0]]] for places in by_part]
        rows = [documents.row[places] for places in by_part]
        pieces.append(list(zip(parts, rows, by_part, strict=True)))
    return pieces


def _batches(tallies: Sequence[Tally], budget: int) -> list[list[Tally]]:
    batches: list[list[Tally]] = []
    for tally in tallies:
        if not batches or sum(other.nbytes for other in batches[-1]) + tally.nbytes > budget:
            batches.append([])
        batches[-1].append(tally)
    return batches


def _scan_parts(
    folder: Folder, sets: dict[str, StoredSet], max_tokens: int, parts: list[tuple[str, int]]
) -> list[tuple[str, pa.Table]]:
    return [(name, scan_part(folder, sets[name], index, max_tokens)) for name, index in parts]


def _sum_parts(folder: Folder, tallies: list[Tally], layout: Layout, piece: _Piece) -> list[Sums]:
    columns = MEAN_COLUMNS + (PEAK_COLUMNS if any(tally.needs_peaks for tally in tallies) else [])
    sums = [tally.start() for tally in tallies]
    for each in piece:
        for chunk in _chunks(folder, *each, columns, layout):
            for tally, into in zip(tallies, sums, strict=True):
                tally.add(into, chunk)
    return sums


def _chunks(
    folder: Folder, part: Part, rows: Ints, places: Ints, columns: list[str], layout: Layout
) -> Iterator[Chunk]:
    if cells := np.count_nonzero(rows < 0):
        stored = folder.read_parquet(folds_file(part.records))
        yield FoldedChunk(stored.take(rows[:cells] + len(stored)), places[:cells], layout)
    places = places[cells:]
    for records in read_rows(folder, part.records, rows[cells:].astype(np.int64), columns):
        yield Chunk(records, places[: len(records)], layout)
        places = places[len(records) :]
