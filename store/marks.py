"""A concept's activation at each token of a window, for the documents that were encoded again."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from chiscope.store.folder import Folder

WINDOWS = "windows"

Window = tuple[int, int, int]
"""The concept, the hash of the document's text, and the first token."""


class MarkJob(NamedTuple):
    """Windows in the documents of one records file."""

    file: str
    records: str
    rows: NDArray[Any]
    windows: list[Window]
    width: int


class Marker(NamedTuple):
    """What encodes documents again, for the activation of single tokens."""

    folder: str
    """Where its results are. They are kept, so that a rerun's prompts are the same."""
    run: Callable[[Sequence[MarkJob]], None]


def write_marks(folder: Folder, job: MarkJob, activations: NDArray[np.float32]) -> None:
    concept, text_hash, start = zip(*job.windows, strict=True)
    columns = {"concept": concept, "text_hash": pa.array(text_hash, pa.uint64()), "start": start}
    values = pa.FixedSizeListArray.from_arrays(activations.ravel(), job.width)
    folder.write_parquet(job.file, pa.table(columns | {"activations": values}), once=True)


def read_marks(
    folder: Folder, files: Iterable[str], wanted: Collection[Window]
) -> dict[Window, NDArray[np.float32]]:
    found: dict[Window, NDArray[np.float32]] = {}
    for table in map(folder.read_parquet, sorted(files)):
        *keys, values = table.columns
        windows = zip(*(column.to_pylist() for column in keys), strict=True)
        rows = values.combine_chunks().flatten().to_numpy().reshape(len(table), -1)
        found |= {each: row for each, row in zip(windows, rows, strict=True) if each in wanted}
    return found
