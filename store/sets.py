"""Which stored documents make up a set."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from chiscope.store.folder import Folder
from chiscope.store.hashing import digest, uniform
from chiscope.store.records import DOCUMENT_COLUMNS


@dataclass(frozen=True)
class Part:
    """The files of one shard of a set."""

    texts: str
    records: str
    nll: str | None
    stop: int
    """Documents from this index on were stored for a larger study, and are not in the set."""
    size: int = 0
    """The bytes of its files. Results and sums are named by it, so a changed file is noticed."""
    is_folded: bool = False
    """Whether the records are only a sample's, with the other documents' sums beside them."""


@dataclass(frozen=True)
class HeldOutShare:
    """Splits the reference by a hash of each text or cluster, so that duplicates stay together."""

    share: float
    seed: int

    def holds(self, text_hash: NDArray[np.uint64], cluster: pa.ChunkedArray) -> NDArray[np.bool_]:
        units = text_hash.copy()
        units[cluster.is_valid().to_numpy()] = [digest(c) for c in cluster.drop_null().to_pylist()]
        return uniform(units, self.seed, "held out") < self.share


@dataclass(frozen=True)
class StoredSet:
    """A set's records for one dictionary. A split reference gives two sets with the same parts."""

    name: str
    kind: Literal["corpus", "rollouts"]
    parts: tuple[Part, ...]
    min_tokens: int
    split: HeldOutShare | None = None
    is_held_out_share: bool = False

    def documents(self, folder: Folder, part: Part) -> pa.Table:
        """The set's documents in one part, skipped ones included, in the order of the records.

        Beside `DOCUMENT_COLUMNS` it has `row` (in the records file), `counted_tokens`, `skipped`
        (too few counted tokens) and `nll` (null where it was not measured).
        """
        table = folder.read_parquet(part.records, DOCUMENT_COLUMNS)
        window_tokens = table["window_tokens"].combine_chunks()
        rows = pc.list_parent_indices(window_tokens).to_numpy()
        counted = np.bincount(rows, window_tokens.flatten().to_numpy(), len(table)).astype(np.int32)
        nll = pa.nulls(len(table), pa.float32())
        if part.nll:
            measured = folder.read_parquet(part.nll)
            nll = measured["nll"].take(pc.index_in(table["index"], measured["index"]))
        added = {
            "row": pa.array(np.arange(len(table))),
            "counted_tokens": pa.array(counted),
            "skipped": pa.array(counted < self.min_tokens),
            "nll": nll,
        }
        for name, column in added.items():
            table = table.append_column(name, column)
        belongs = table["index"].to_numpy() < part.stop
        if self.split:
            held_out = self.split.holds(table["text_hash"].to_numpy(), table["cluster"])
            belongs &= held_out == self.is_held_out_share
        return table.filter(belongs)


def read_rows(
    folder: Folder, records: str, rows: NDArray[Any], columns: list[str]
) -> Iterator[pa.Table]:
    """Some rows of a records file, given in ascending order, a row group at a time.

    Capture stores a shard's held-out documents together, so reading them skips most groups.
    """
    with folder.open_parquet(records) as file:
        start = 0
        for group in range(file.num_row_groups):
            size = file.metadata.row_group(group).num_rows
            wanted = rows[(rows >= start) & (rows < start + size)] - start
            start += size
            if len(wanted):
                table = file.read_row_group(group, columns, use_threads=False)
                yield table if len(wanted) == size else table.take(wanted)
