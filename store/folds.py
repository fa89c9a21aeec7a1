"""What a reference with `keep` stores of the documents outside its sample: sums and top peaks.

A shard's documents are folded into cells, one for each source and length bin.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import scipy
from numpy.typing import NDArray

from chiscope.store.folder import Folder
from chiscope.store.records import Firings, firings_of, write_records
from chiscope.store.sets import HeldOutShare

EMPTY, TOO_SHORT = -2, -1
"""The length bins of skipped documents, whose cells only count them."""

CELL_COLUMNS = ["source", "length_bin", "documents", "tokens", "sinks", "window_documents"]


@dataclass(frozen=True)
class Keep:
    """All that decides which documents keep their records, and how the others are folded."""

    sample: HeldOutShare
    """A held-out share of the same seed lies within it."""
    min_tokens: int
    length_bins: tuple[int, ...]
    max_tokens: int
    window: int


def folds_file(records: str) -> str:
    return records.replace("records/", "folds/", 1)


def peaks_file(records: str) -> str:
    return records.replace("records/", "peaks/", 1)


def length_bins(lengths: NDArray[Any], cut_off: NDArray[Any], edges: tuple[int, ...]) -> Any:
    """Each document's bin. The last one holds those that were cut off."""
    return np.where(cut_off, len(edges) + 1, np.searchsorted(edges, lengths, side="right"))


def write_kept(folder: Folder, name: str, records: pa.Table, keep: Keep, width: int) -> None:
    """Stores the sample's records last, so that they mark the whole shard as done."""
    kept = keep.sample.holds(records["text_hash"].to_numpy(), records["cluster"])
    options = {"once": True, "use_dictionary": False, "write_statistics": False}
    folder.write_parquet(folds_file(name), _cells(records.filter(~kept), keep, width), **options)
    folder.write_parquet(peaks_file(name), _top_peaks(records, keep.window, width), **options)
    write_records(folder, name, records.filter(kept))


def matrix_of(
    cells: pa.Table, width: int, column: str, window: int | None = None
) -> scipy.sparse.csr_array:
    """A stored sum as [cell, concept]: `total` or `firing`, or else `square` or `cross`."""
    prefix = "" if window is None else f"window_{window}_"
    concept, values = (cells[prefix + name].combine_chunks() for name in ("concept", column))
    offsets = np.append(0, concept.value_lengths().to_numpy().cumsum())
    arrays = (values.flatten().to_numpy(), concept.flatten().to_numpy(), offsets)
    return scipy.sparse.csr_array(arrays, shape=(len(cells), width))


def _cells(records: pa.Table, keep: Keep, width: int) -> pa.Table:
    firings = firings_of(records)
    document, window = _places(firings)
    counted = np.bincount(document, firings.window_tokens, len(records)).astype(np.int64)
    is_full = records["tokens"].combine_chunks().value_lengths().to_numpy() >= keep.max_tokens
    lengths = counted + firings.sinks
    bins = length_bins(lengths, records["cut_off"].to_numpy() | is_full, keep.length_bins)
    bins = np.select([lengths == 0, counted < keep.min_tokens], [EMPTY, TOO_SHORT], bins)
    keys = list(zip(records["source"].to_pylist(), bins.tolist(), strict=True))
    cells = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    member = np.arange(len(cells))[:, None] == np.array([cells[key] for key in keys], int)
    summed = member & (bins >= 0)

    s, by_window = firings.by_document(width), firings.by_window(width)
    sums = _summed(summed, s, square=s.power(2), cross=s.multiply(s.sum(axis=1)[:, None]))
    reached = []
    for index in range(-(-keep.max_tokens // keep.window)):
        inside = summed[:, document] & (window == index) & (firings.window_tokens > 0)
        reached.append(inside.sum(axis=1, dtype=np.int32))
        sums |= {f"window_{index}_{k}": v for k, v in _summed(inside, by_window).items()}
    described = (
        pa.array([source for source, _ in cells], pa.string()),
        pa.array([length_bin for _, length_bin in cells], pa.int16()),
        *(member @ each.astype(np.int64) for each in (np.ones(len(keys)), counted, firings.sinks)),
        pa.array(np.transpose(reached).tolist(), pa.list_(pa.int32())),
    )
    return pa.table(dict(zip(CELL_COLUMNS, described, strict=True)) | sums)


def _summed(member: NDArray[np.bool_], s: Any, **others: Any) -> dict[str, pa.Array]:
    """Sums of rows by cell, each listed for the concepts that fire in the cell."""
    weights = scipy.sparse.csr_array(member, dtype=np.float32)
    matrices = {"total": s, "firing": s.sign()} | others
    dense = {name: (weights @ matrix).toarray() for name, matrix in matrices.items()}
    cell, concept = np.nonzero(dense["firing"])
    offsets = np.searchsorted(cell, np.arange(len(member) + 1)).astype(np.int32)
    values = {name: matrix[cell, concept] for name, matrix in dense.items()}
    values["concept"] = concept.astype(np.int32)
    return {name: pa.ListArray.from_arrays(offsets, flat) for name, flat in values.items()}


def _top_peaks(records: pa.Table, window: int, width: int) -> pa.Table:
    """Each concept's highest activation in the shard, and the document and token that have it."""
    firings = firings_of(records)
    highest = np.zeros(width, np.float32)
    np.maximum.at(highest, firings.concept, firings.peak)
    entries = np.flatnonzero(firings.peak == highest[firings.concept])
    concept, first = np.unique(firings.concept[entries], return_index=True)
    entries = entries[first]
    segment = np.searchsorted(firings.window_entries.cumsum(), entries, side="right")
    document, index = (places[segment] for places in _places(firings))
    return pa.table(
        {
            "concept": concept,
            "peak": firings.peak[entries],
            "id": records["id"].take(document),
            "position": (index * window + firings.position[entries]).astype(np.int32),
        }
    )


def _places(firings: Firings) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Per stored window: its document, and which of that document's windows it is."""
    document = np.repeat(np.arange(len(firings.windows)), firings.windows)
    return document, np.arange(len(document)) - np.searchsorted(document, document)
