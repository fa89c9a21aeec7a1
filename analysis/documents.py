"""The per-document columns of a set, which are enough to decide who is compared with whom."""

from dataclasses import dataclass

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
from chiscope.store.sets import StoredSet, read_rows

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
        "window_tokens": pa.list_(pa.bool_()),
        "cut_off": pa.bool_(),
        "repeated": pa.float64(),
    }
)


@dataclass(frozen=True)
class Documents:
    """A set's usable documents, in the order of its records. A missing number is NaN."""

    stored: StoredSet
    empty: int
    too_short: int
    part: Ints
    row: Ints
    units: Units
    counted: Ints
    sinks: Ints
    in_window: Mask
    """[window, document]: whether the document has a counted token there."""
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
    def everything(self) -> Mask:
        return np.ones(len(self), bool)


def scan_part(folder: Folder, stored: StoredSet, index: int, max_tokens: int) -> pa.Table:
    """What `documents_of` needs of one part, in a few dozen bytes per document."""
    part = stored.parts[index]
    table = stored.documents(folder, part)
    if not len(table):
        return SCANNED.empty_table()
    groups = read_rows(folder, part, table["row"].to_numpy(), ["tokens"])
    tokens = pa.concat_tables(groups)["tokens"].combine_chunks()
    lengths = tokens.value_lengths().to_numpy()
    own = np.minimum(table["counted_tokens"].to_numpy() + table["sinks"].to_numpy(), lengths)
    columns = {name: table[name] for name in table.column_names} | {
        "part": np.full(len(table), index),
        "cluster": _hashed(table["cluster"]),
        "id": _hashed(table["id"]),
        "source": table["source"].fill_null(NO_SOURCE).dictionary_encode(),
        "cut_off": pc.or_(table["cut_off"], pa.array(lengths >= max_tokens)),
        "repeated": repeated_share(tokens.flatten().to_numpy(), np.cumsum(lengths), own),
    }
    return pa.table({name: columns[name] for name in SCANNED.names}).cast(SCANNED)


def documents_of(
    scan: pa.Table, stored: StoredSet, dictionary: StoredDictionary, study: Study
) -> Documents:
    """From the scans of a set's parts, joined in any order. Skipped documents are left out."""
    drawn = scan.unify_dictionaries()
    drawn = drawn.append_column("length", pc.add(drawn["counted_tokens"], drawn["sinks"]))
    empty = int(np.count_nonzero(drawn["length"].to_numpy() == 0))
    table = drawn.filter(pc.invert(drawn["skipped"]))
    table = table.sort_by([("part", "ascending"), ("row", "ascending")])
    nested = ("source", "window_tokens")
    column = {name: table[name].to_numpy() for name in table.column_names if name not in nested}
    sources = table["source"].combine_chunks()
    edges = study.analysis.length_bins
    by_length = np.searchsorted(edges, column["length"], side="right")
    return Documents(
        stored=stored,
        empty=empty,
        too_short=len(drawn) - len(table) - empty,
        part=column["part"],
        row=column["row"],
        units=Units(column["text_hash"], column["cluster"], column["id"], study.seed),
        counted=column["counted_tokens"],
        sinks=column["sinks"],
        in_window=_in_window(table["window_tokens"].combine_chunks(), dictionary),
        length_bin=np.where(column["cut_off"], len(edges) + 1, by_length).astype(np.int16),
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


def _in_window(has_tokens: pa.ListArray, dictionary: StoredDictionary) -> Mask:
    windows = np.arange(len(window_names(dictionary)))
    reached: Mask = windows < has_tokens.value_lengths().to_numpy()[:, None]
    reached[reached.copy()] = has_tokens.flatten().to_numpy(zero_copy_only=False)
    return np.ascontiguousarray(reached.T)


def _hashed(strings: pa.ChunkedArray) -> Hashes:
    values = strings.cast(pa.binary()).to_pylist()
    hashes = [NO_CLUSTER if value is None else xxhash.xxh3_64_intdigest(value) for value in values]
    return np.array(hashes, np.uint64)
