"""Records: for each document, window and firing concept, its mean, its peak and where that is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import scipy  # it imports `sparse` at its first use
import xxhash
from numpy.typing import NDArray

from chiscope.store.folder import Folder

DOCUMENT_COLUMNS = [
    *("index", "id", "source", "cluster", "score", "cut_off", "text_hash"),
    *("sinks", "window_tokens"),
]
"""The small columns, which are enough to select documents."""

MEAN_COLUMNS = ["sinks", "window_tokens", "window_entries", "concept", "mean"]
"""Enough for `firings_of` to give s(c, d)."""

_ROW_GROUP = 128
_MEAN_BITS, _PEAK_BITS = 10, 7
_ENCODINGS = {
    "tokens.list.element": "BYTE_STREAM_SPLIT",
    "concept.list.element": "DELTA_BINARY_PACKED",
    "mean.list.element": "BYTE_STREAM_SPLIT",
    "peak.list.element": "BYTE_STREAM_SPLIT",
    "position.list.element": "BYTE_STREAM_SPLIT",
}


class Firings(NamedTuple):
    """What fired in some documents. Entries are sorted by document, window and concept."""

    windows: NDArray[np.int32]
    """Per document: how many windows its tokens reach."""
    sinks: NDArray[np.int32]
    """Per document: how many tokens were attention sinks."""
    window_tokens: NDArray[np.int32]
    """Per window: its counted tokens."""
    window_entries: NDArray[np.int32]
    """Per window: how many concepts fired."""
    concept: NDArray[np.int32]
    mean: NDArray[np.float32]
    """Per entry: the mean activation over the window's counted tokens."""
    peak: NDArray[np.float32]
    position: NDArray[np.int16]
    """Per entry: where the peak is, from the start of the window."""

    def counted(self) -> NDArray[np.int32]:
        """Per document: its counted tokens."""
        return np.diff(_offsets(self.window_tokens)[_offsets(self.windows)])

    def by_window(self, width: int) -> scipy.sparse.csr_array:
        """The means as a matrix with a row per window, sharing this object's arrays."""
        arrays = (self.mean, self.concept, _offsets(self.window_entries))
        return scipy.sparse.csr_array(arrays, shape=(len(self.window_entries), width))

    def by_document(self, width: int) -> scipy.sparse.csr_array:
        """s(c, d): the mean activation over all of a document's counted tokens."""
        counted = np.repeat(np.maximum(self.counted(), 1), self.windows)
        shares = (self.window_tokens / counted).astype(np.float32)
        arrays = (shares, np.arange(len(shares), dtype=np.int32), _offsets(self.windows))
        weights = scipy.sparse.csr_array(arrays, shape=(len(self.windows), len(shares)))
        return weights @ self.by_window(width)


def text_hashes(tokens: Sequence[NDArray[np.int32]]) -> NDArray[np.uint64]:
    """Equal for documents that are equal as far as the model reads them."""
    return np.array([xxhash.xxh3_64_intdigest(ids.tobytes()) for ids in tokens], np.uint64)


def records_table(
    documents: pa.Table, tokens: Sequence[NDArray[np.int32]], firings: Firings
) -> pa.Table:
    """One row per document. `documents` has the columns of a text shard."""
    windows = _offsets(firings.windows)
    entries = _offsets(firings.window_entries)[windows]
    names = ("index", "id", "source", "cluster", "score", "cut_off")
    return pa.table(
        {name: documents[name] for name in names}
        | {
            "text_hash": text_hashes(tokens),
            "tokens": pa.array(tokens, pa.list_(pa.int32())),
            "sinks": firings.sinks,
            "window_tokens": pa.ListArray.from_arrays(windows, firings.window_tokens),
            "window_entries": pa.ListArray.from_arrays(windows, firings.window_entries),
            "concept": pa.ListArray.from_arrays(entries, firings.concept),
            "mean": pa.ListArray.from_arrays(entries, _rounded(firings.mean, _MEAN_BITS)),
            "peak": pa.ListArray.from_arrays(entries, _rounded(firings.peak, _PEAK_BITS)),
            "position": pa.ListArray.from_arrays(entries, firings.position),
        }
    )


def write_records(folder: Folder, name: str, records: pa.Table) -> None:
    folder.write_parquet(
        name,
        records,
        once=True,
        row_group_size=_ROW_GROUP,
        compression_level=1,
        use_dictionary=False,
        column_encoding=_ENCODINGS,
        write_statistics=False,
    )


def firings_of(records: pa.Table) -> Firings:
    """The inverse of `records_table`. An entry column that was not read comes back empty."""

    def flat(name: str) -> Any:
        if name not in records.column_names:
            return np.empty(0)
        return records[name].combine_chunks().flatten().to_numpy()

    windows = records["window_tokens"].combine_chunks().value_lengths().to_numpy()
    return Firings(windows, records["sinks"].to_numpy(), *map(flat, Firings._fields[2:]))


def _offsets(lengths: NDArray[np.int32]) -> NDArray[np.int32]:
    return np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)


def _rounded(values: NDArray[np.float32], mantissa_bits: int) -> NDArray[np.float32]:
    """Rounds to the nearest number with a short mantissa, whose zero bits then compress away."""
    dropped = 23 - mantissa_bits
    bits = values.view(np.uint32) + np.uint32(1 << (dropped - 1))
    bits &= np.uint32(0xFFFFFFFF >> dropped << dropped)
    return bits.view(np.float32)
