"""A sample of the chunks, each with the concepts that its tags went into."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from chiscope.concepts.atlas.library import Library
from chiscope.concepts.atlas.tags import SHARDS_PER_TASK, Tagged
from chiscope.concepts.atlas.work import Work, batched, step_file
from chiscope.configs.atlas import Training
from chiscope.store.folder import Folder
from chiscope.store.hashing import uniform

_ROW_GROUP = 16_384
_MOST_HELD_OUT = 20_000


def label_chunks(
    work: Work, shards: Sequence[Tagged], library: Library, settings: Training, seed: int
) -> str:
    """Chunks in a random order, but for those `held_out`, which come first.

    Documents are sampled and held out whole. Of a large sample, less than the share is held out.
    """
    total = sum(shard.rows for shard in shards)
    share = min(1, settings.chunks / total)
    held_out = min(settings.held_out, _MOST_HELD_OUT / (share * total))

    def sampled() -> pa.Table:
        tasks, parts = batched(shards, SHARDS_PER_TASK), []
        with work.stage("Labelling chunks", len(tasks), "tasks") as advance:
            for part in work.on_cpus(partial(_sample, library, share, held_out, seed), tasks):
                parts.append(part)
                advance(1)
        order = [("held_out", "descending"), *((c, "ascending") for c in ("rank", "domain", "id"))]
        return pa.concat_tables(parts).sort_by(order).drop_columns(["rank", "group", "failure"])

    name = step_file("labelled", library.concepts, share, held_out, seed)
    return work.once(name, sampled, row_group_size=_ROW_GROUP)


def first_rows(folder: Folder, name: str, count: int) -> pa.Table:
    with folder.open_parquet(name) as file:
        groups = range(min(file.num_row_groups, count // _ROW_GROUP + 1))
        return file.read_row_groups(groups)[:count]


def pairs_of(lists: pa.ChunkedArray) -> tuple[NDArray[np.int64], pa.Array]:
    """Each item of some lists, after the row that it is in."""
    whole = lists.combine_chunks()
    return np.asarray(pc.list_parent_indices(whole)), whole.flatten()


def _sample(
    library: Library,
    share: float,
    held_out: float,
    seed: int,
    folder: Folder,
    shards: Sequence[Tagged],
) -> pa.Table:
    parts = []
    for shard in shards:
        chunks, tags = folder.read_parquet(shard.chunks), folder.read_parquet(shard.tags)
        both = pa.table([*chunks.columns, *tags.columns], chunks.column_names + tags.column_names)
        drawn = uniform(np.asarray(both["group"]), seed, "annotator") < share
        parts.append(both.filter(drawn).filter(pc.field("failure").is_null()))
    table = pa.concat_tables(parts)
    groups, starts = np.asarray(table["group"]), np.asarray(table["start"]).astype(np.uint64)
    return (
        table.append_column("concepts", _concepts(folder, library, table["tags"]))
        .append_column("held_out", pa.array(uniform(groups, seed, "held out") < held_out))
        .append_column("rank", pa.array(uniform(groups + starts, seed, "rank")))
    )


def _concepts(folder: Folder, library: Library, tags: pa.ChunkedArray) -> pa.Array:
    """Each chunk's distinct concepts. A rare tag, or one in a dropped cluster, has none."""
    cluster = np.asarray(folder.read_parquet(library.clusters.of_tags)["cluster"])
    concept_of_cluster = np.full(cluster.max() + 1, -1)
    owners, clusters = pairs_of(folder.read_parquet(library.concepts, ["clusters"])["clusters"])
    concept_of_cluster[np.asarray(clusters)] = owners
    rows, flat = pairs_of(tags)
    known = folder.read_parquet(library.vocabulary, ["tag"])["tag"]
    places = np.asarray(pc.index_in(flat, known).fill_null(-1))
    concepts = np.where(places < 0, -1, concept_of_cluster[cluster[places]])
    rows, concepts = np.unique(np.stack([rows, concepts])[:, concepts >= 0], axis=1)
    offsets = np.searchsorted(rows, np.arange(len(tags) + 1))
    return pa.ListArray.from_arrays(offsets, concepts.astype(np.int32))
