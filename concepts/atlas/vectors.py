"""Embeddings of a table's texts, stored in shards of 16-bit floats."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from chiscope.concepts.atlas.work import Work, step_file
from chiscope.store.checkpoints import ModelRef
from chiscope.store.folder import Folder
from chiscope.store.sums import read_sums, write_sums

SHARD_ROWS = 32_768
"""A table that is embedded has row groups of this size."""


@dataclass(frozen=True)
class Vectors:
    files: tuple[str, ...]
    count: int

    def rows(self, folder: Folder, chosen: NDArray[np.int64]) -> NDArray[np.float32]:
        """Some rows, by ascending number. Only one shard is in memory beside them."""
        edges = np.searchsorted(chosen, SHARD_ROWS * np.arange(len(self.files) + 1))
        found = np.empty((0, 0), np.float32)
        for index, file in enumerate(self.files):
            shard, own = read_vectors(folder, file), slice(*edges[index : index + 2])
            if not index:
                found = np.empty((len(chosen), shard.shape[1]), np.float32)
            found[own] = shard[chosen[own] - index * SHARD_ROWS]
        return found

    def read(self, folder: Folder) -> NDArray[np.float32]:
        return self.rows(folder, np.arange(self.count))


Embed = Callable[[Sequence[str]], Vectors]


def read_vectors(folder: Folder, file: str) -> NDArray[np.float32]:
    """Rounding changed their lengths a little, which is undone."""
    vectors = read_sums(folder, file)[0].astype(np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12)
    return vectors


def write_vectors(folder: Folder, file: str, vectors: NDArray[np.float32]) -> None:
    write_sums(folder, file, [vectors.astype(np.float16)])


def embed_column(work: Work, model: ModelRef, table: str, column: str, title: str) -> Vectors:
    with work.folder.open_parquet(table) as file:
        groups, count = file.num_row_groups, file.metadata.num_rows
    pieces = {step_file("vectors", model.identity, table, i): i for i in range(groups)}
    load = partial(_load, model, table, column)
    work.fill(title, "shards", pieces, partial(work.on_devices, load))
    return Vectors(tuple(pieces), count)


def embed_texts(work: Work, model: ModelRef, texts: Sequence[str]) -> Vectors:
    table = work.once(
        step_file("labels", texts), lambda: pa.table({"text": texts}), row_group_size=SHARD_ROWS
    )
    return embed_column(work, model, table, "text", "Embedding labels")


def _load(
    model: ModelRef, table: str, column: str, folder: Folder, device: str
) -> Callable[[tuple[str, int]], None]:
    from chiscope.concepts.atlas.embedders import embed, load_embedder

    embedder = load_embedder(model, device)

    def store(piece: tuple[str, int]) -> None:
        with folder.open_parquet(table) as file:
            texts = file.read_row_group(piece[1], [column])[column].to_pylist()
        write_vectors(folder, piece[0], embed(embedder, texts))

    return store
