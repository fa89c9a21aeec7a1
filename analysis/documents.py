"""The per-document columns of a set, which are enough to decide who is compared with whom."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from chiscope.analysis.arrays import Floats, Hashes, Ints, Mask
from chiscope.analysis.loops import repeated_share
from chiscope.analysis.units import NO_CLUSTER, Units
from chiscope.configs.study import Study
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder
from chiscope.store.folds import CELL_COLUMNS, folds_file, length_bins
from chiscope.store.hashing import digest
from chiscope.store.sets import Part, StoredSet, read_rows

NO_SOURCE = "(none)"

SCANNED = pa.schema(
    {
        "part": pa.int32(),
        "row": pa.int32(),
        "skipped": pa.bool_(),
        "text_hash": pa.uint64(),
        "cluster": pa.uint64(),
        "id": pa.uint64(),
        "source": pa.dictionary(pa.int32(), pa.string()),
        "score": pa.float32(),
        "nll": pa.float32(),
        "counted_tokens": pa.int32(),
        "sinks": pa.int32(),
        "size": pa.int32(),
        "window_documents": pa.list_(pa.int32()),
        "length_bin": pa.int16(),
        "cut_off": pa.bool_(),
        "repeated": pa.float64(),
    }
)


@dataclass(frozen=True)
class Documents:
    """A set's usable documents, in the order of its records. A missing number is NaN.

    With `keep`, an entry with a negative `row` is a cell that stands for `size` folded documents.
    """

    stored: StoredSet
    empty: int
    too_short: int
    part: Ints
    row: Ints
    size: Ints
    units: Units
    counted: Ints
    sinks: Ints
    in_window: Ints
    """[window, document]: 1 if the document has a counted token there. A cell has their number."""
    length_bin: Ints
    cut_off: Mask
    loops: Mask
    nll: Floats
    score: Floats
    source: Ints
    source_names: list[str]

    def __len__(self) -> int:
        return len(self.row)

    @property
    def name(self) -> str:
        return self.stored.name

    @property
    def count(self) -> int:
        return int(self.size.sum())

    @property
    def everything(self) -> Mask:
        return np.ones(len(self), bool)


def scan_part(folder: Folder, stored: StoredSet, index: int, max_tokens: int) -> pa.Table:
    """What `documents_of` needs of one part, in a few dozen bytes per document."""
    part, scans = stored.parts[index], [SCANNED.empty_table()]
    if len(documents := stored.documents(folder, part)):
        scans.append(_scanned(_of_records(folder, part, documents, max_tokens), index))
    if part.is_folded and not stored.is_held_out_share:
        scans.append(_scanned(_of_cells(folder, part), index))
    return pa.concat_tables(scans)


def _scanned(columns: dict[str, Any], index: int) -> pa.Table:
    count = len(columns["row"])
    columns["part"] = np.full(count, index)
    columns["source"] = columns["source"].fill_null(NO_SOURCE).dictionary_encode()
    return pa.table({n: columns.get(n, pa.nulls(count)) for n in SCANNED.names}).cast(SCANNED)


def _of_cells(folder: Folder, part: Part) -> dict[str, Any]:
    cells = folder.read_parquet(folds_file(part.records), CELL_COLUMNS)
    rows = np.arange(len(cells))
    keys = np.array([digest(part.texts, row) for row in rows.tolist()], np.uint64)
    return {name: cells[name] for name in CELL_COLUMNS} | {
        "row": rows - len(cells),
        "size": cells["documents"],
        "counted_tokens": cells["tokens"],
        "skipped": cells["length_bin"].to_numpy() < 0,
        "cut_off": np.zeros(len(cells), bool),
        "cluster": np.full(len(cells), NO_CLUSTER),
        "text_hash": keys,
        "id": keys,
    }


def _of_records(folder: Folder, part: Part, table: pa.Table, max_tokens: int) -> dict[str, Any]:
    groups = read_rows(folder, part.records, table["row"].to_numpy(), ["tokens"])
    tokens = pa.concat_tables(groups)["tokens"].combine_chunks()
    lengths = tokens.value_lengths().to_numpy()
    own = np.minimum(table["counted_tokens"].to_numpy() + table["sinks"].to_numpy(), lengths)
    return {name: table[name] for name in table.column_names} | {
        "size": np.ones(len(table), np.int32),
        "window_documents": table["window_tokens"].cast(pa.list_(pa.bool_())),
        "cluster": _hashed(table["cluster"]),
        "id": _hashed(table["id"]),
        "cut_off": pc.or_(table["cut_off"], pa.array(lengths >= max_tokens)),
        "repeated": repeated_share(tokens.flatten().to_numpy(), np.cumsum(lengths), own),
    }


def documents_of(
    scan: pa.Table, stored: StoredSet, dictionary: StoredDictionary, study: Study
) -> Documents:
    """From the scans of a set's parts, joined in any order. Skipped documents are left out."""
    drawn = scan.unify_dictionaries()
    drawn = drawn.append_column("length", pc.add(drawn["counted_tokens"], drawn["sinks"]))
    sizes = drawn["size"].to_numpy()
    empty = int(sizes[drawn["length"].to_numpy() == 0].sum())
    table = drawn.filter(pc.invert(drawn["skipped"]))
    table = table.sort_by([("part", "ascending"), ("row", "ascending")])
    nested = ("source", "window_documents")
    column = {name: table[name].to_numpy() for name in table.column_names if name not in nested}
    sources = table["source"].combine_chunks()
    bins = length_bins(column["length"], column["cut_off"], study.analysis.length_bins)
    return Documents(
        stored=stored,
        empty=empty,
        too_short=int(sizes.sum() - column["size"].sum()) - empty,
        part=column["part"],
        row=column["row"],
        size=column["size"],
        units=Units(column["text_hash"], column["cluster"], column["id"], study.seed),
        counted=column["counted_tokens"],
        sinks=column["sinks"],
        in_window=_in_window(table["window_documents"].combine_chunks(), dictionary),
        length_bin=np.where(column["row"] < 0, column["length_bin"], bins).astype(np.int16),
        cut_off=column["cut_off"],
        loops=column["repeated"] >= study.analysis.loop_share,
        nll=column["nll"],
        score=column["score"],
        source=sources.indices.to_numpy(),
        source_names=sources.dictionary.to_pylist(),
    )


def window_names(dictionary: StoredDictionary) -> list[str]:
    """`0-256`, `256-512` and so on, up to `max_tokens`."""
    last, width = dictionary.max_tokens, dictionary.window
    return [f"{start}-{min(start + width, last)}" for start in range(0, last, width)]


def _in_window(counts: pa.ListArray, dictionary: StoredDictionary) -> Ints:
    windows = np.arange(len(window_names(dictionary)))
    reached = np.zeros((len(counts), len(windows)), np.int32)
    reached[windows < counts.value_lengths().to_numpy()[:, None]] = counts.flatten().to_numpy()
    return np.ascontiguousarray(reached.T)


def _hashed(strings: pa.ChunkedArray) -> Hashes:
    values = strings.cast(pa.binary()).to_pylist()
    hashes = [NO_CLUSTER if value is None else xxhash.xxh3_64_intdigest(value) for value in values]
    return np.array(hashes, np.uint64)
