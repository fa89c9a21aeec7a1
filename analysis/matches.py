"""Pairs the concepts of two dictionaries by the documents that they share."""

from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from scipy import sparse

from chiscope.analysis.arrays import Floats, Ints, ratio
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder
from chiscope.store.records import MEAN_COLUMNS, firings_of
from chiscope.store.sets import Part

MIN_SHARED = 5
SCHEMA = pa.schema(
    {"concept": pa.int64(), "other_dictionary": pa.string(), "other_concept": pa.int64()}
    | {"correlation": pa.float64(), "shared_documents": pa.int64(), "documents": pa.int64()}
)

_MOST_ENTRIES = 40_000_000
_CELLS_AT_ONCE = 1 << 24


class Matches(NamedTuple):
    """For each concept that has one, its best match."""

    concept: Ints
    other_concept: Ints
    correlation: Floats
    shared_documents: Ints


def best_matches(own: sparse.csr_array, other: sparse.csr_array) -> Matches:
    """Of two [document, concept] matrices of s: the highest positive Pearson correlation of √s,
    among pairs that fire together in 5 documents. The root keeps one document from deciding it.
    """
    a, b = own.sqrt().T.tocsr(), other.sqrt()
    count, fires = own.shape[0], b.sign()
    mean_a, mean_b = a.sum(axis=1, dtype=float) / count, b.sum(axis=0, dtype=float) / count
    var_a = own.sum(axis=0, dtype=float) / count - mean_a**2
    var_b = other.sum(axis=0, dtype=float) / count - mean_b**2
    found, step = [], max(1, _CELLS_AT_ONCE // b.shape[1])
    for start in range(0, a.shape[0], step):
        block = a[start : start + step]
        products, shared = (
            (x @ y).sorted_indices() for x, y in ((block, b), (block.sign(), fires))
        )
        enough = shared.data >= MIN_SHARED
        row, column = (each[enough] for each in shared.tocoo().coords)
        covariance = products.data[enough] / count - mean_a[row + start] * mean_b[column]
        r = ratio(covariance, np.sqrt(np.maximum(var_a[row + start] * var_b[column], 0)))
        order = np.lexsort((-r, row))
        order = order[np.isfinite(r[order]) & (r[order] > 0)]
        best = order[np.unique(row[order], return_index=True)[1]]
        found.append((row[best] + start, column[best], r[best], shared.data[enough][best]))
    return Matches(*map(np.concatenate, zip(*found, strict=True)))


def match_tables(
    folder: Folder, sae: StoredDictionary, library: StoredDictionary
) -> tuple[pa.Table, pa.Table]:
    """Each latent's library concept, and each library concept's latent."""
    own, other = _shared_firings(folder, sae, library)

    def table(a: sparse.csr_array, b: sparse.csr_array, name: str) -> pa.Table:
        matches = best_matches(a, b)
        same = {"other_dictionary": name, "documents": a.shape[0]}
        columns = {key: pa.repeat(value, len(matches.concept)) for key, value in same.items()}
        return pa.table(matches._asdict() | columns).select(SCHEMA.names).cast(SCHEMA)

    return table(own, other, library.name), table(other, own, sae.name)


def _shared_firings(
    folder: Folder, first: StoredDictionary, second: StoredDictionary
) -> tuple[sparse.csr_array, sparse.csr_array]:
    """s of the same documents, with distinct texts: shards of each set in turn, up to a limit."""
    names = (name for name, each in first.sets.items() if not each.is_held_out_share)
    by_set = (zip(first.sets[n].parts, second.sets[n].parts, strict=True) for n in names)
    least = next(iter(first.sets.values())).min_tokens
    a, b, texts = [], [], []
    for pair in (pair for turn in zip_longest(*by_set) for pair in turn if pair):
        (index, text, own), (other_index, _, other) = (
            _read(folder, part, each.width, least)
            for part, each in zip(pair, (first, second), strict=True)
        )
        _, rows, other_rows = np.intersect1d(index, other_index, return_indices=True)
        a.append(own[rows])
        b.append(other[other_rows])
        texts.append(text[rows])
        if sum(each.nnz for each in a) > _MOST_ENTRIES:
            break
    distinct = np.unique(np.concatenate(texts), return_index=True)[1]
    return sparse.vstack(a, format="csr")[distinct], sparse.vstack(b, format="csr")[distinct]


def _read(
    folder: Folder, part: Part, width: int, least: int
) -> tuple[Ints, Ints, sparse.csr_array]:
    records = folder.read_parquet(part.records, ["index", "text_hash", *MEAN_COLUMNS])
    firings, index = firings_of(records), records["index"].to_numpy()
    rows = np.flatnonzero((index < part.stop) & (firings.counted() >= least))
    return index[rows], records["text_hash"].to_numpy()[rows], firings.by_document(width)[rows]
