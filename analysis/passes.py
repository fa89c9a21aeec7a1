"""Passes over the records, cut into tasks for whichever map function is given."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from chiscope.analysis.arrays import Ints
from chiscope.analysis.chunks import COLUMNS, PEAK_COLUMNS, Chunk, Layout
from chiscope.analysis.documents import Documents, documents_of, scan_part
from chiscope.analysis.tallies import Sums, Tally
from chiscope.configs.study import Study
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder
from chiscope.store.sets import Part, StoredSet, read_rows

_DOCUMENTS_PER_MERGE = 300
"""A task sums about this many documents in the time that the driver takes to merge its result."""


@dataclass(frozen=True)
class Workers:
    """Where tasks run. By default, one after another in this process."""

    map: Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]] = map
    """Gives the function's result for each piece of work, in any order."""
    count: int = 1
    sums_bytes: int = 640 << 20
    """The most that a task's sums may take. A set whose sums are larger is read in several passes."""


def scan(
    folder: Folder, study: Study, dictionary: StoredDictionary, workers: Workers
) -> dict[str, Documents]:
    """Every set's per-document columns."""
    parts = [(name, i) for name, s in dictionary.sets.items() for i in range(len(s.parts))]
    tasks = min(workers.count, len(parts))
    scans: dict[str, list[pa.Table]] = {name: [] for name in dictionary.sets}
    read = partial(_scan_parts, folder, dictionary.sets, dictionary.max_tokens)
    for result in workers.map(read, [parts[task::tasks] for task in range(tasks)]):
        for name, table in result:
            scans[name].append(table)
    return {
        name: documents_of(scans.pop(name), stored, dictionary, study)
        for name, stored in dictionary.sets.items()
    }


def fill(
    folder: Folder, documents: Documents, tallies: Sequence[Tally], layout: Layout, workers: Workers
) -> Iterator[tuple[Tally, Sums]]:
    """Each tally's sums over a set. Only one pass's sums are held here at a time."""
    pieces = _pieces(documents, workers.count)
    for batch in _batches(tallies, workers.sums_bytes):
        merged = [tally.start() for tally in batch]
        for result in workers.map(partial(_sum_parts, folder, batch, layout), pieces):
            for index, tally in enumerate(batch):
                tally.merge(merged[index], result[index])
            del result  # or it would be kept while the next arrives
        for tally in batch:
            yield tally, merged.pop(0)


_Piece = list[tuple[Part, Ints, Ints]]
"""One task's parts, each with the rows to read and their places among the set's documents."""


def _pieces(documents: Documents, workers: int) -> list[_Piece]:
    """Equal runs of documents, as many as make summing and merging take about equally long."""
    count = min(workers, math.ceil(math.sqrt(len(documents) / _DOCUMENTS_PER_MERGE)))
    pieces = []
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
    columns = COLUMNS + PEAK_COLUMNS if any(tally.needs_peaks for tally in tallies) else COLUMNS
    sums = [tally.start() for tally in tallies]
    for part, rows, places in piece:
        for records in read_rows(folder, part, rows.astype(np.int64), columns):
            chunk = Chunk(records, places[: len(records)], layout)
            places = places[len(records) :]
            for tally, into in zip(tallies, sums, strict=True):
                tally.add(into, chunk)
    return sums
