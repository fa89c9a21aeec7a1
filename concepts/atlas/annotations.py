"""Batch annotation: a row for each chunk of a corpus, with the outputs that fire on it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
from scipy import sparse

from chiscope.concepts.atlas.stored import AnnotatorRef
from chiscope.concepts.atlas.work import Work
from chiscope.configs.errors import UserError, suggestion
from chiscope.store.folder import Folder
from chiscope.store.hashing import fingerprint

ANNOTATIONS, INDEX = "annotations", "annotations.json"
COLUMNS = pa.schema(
    {"id": pa.string(), "source": pa.string(), "start": pa.int32(), "stop": pa.int32()}
    | {"text": pa.large_string()}
    | {"concepts": pa.list_(pa.int32()), "probabilities": pa.list_(pa.float32())}
)


def annotate_sets(
    work: Work,
    texts: Mapping[str, Sequence[tuple[str, int]]],
    ref: AnnotatorRef,
    chunk_tokens: int | None,
) -> dict[str, list[str]]:
    """`texts` are each set's shards, with the documents taken of each. Returns each set's files."""
    limit = chunk_tokens or ref.chunk_tokens
    below = f"{ANNOTATIONS}/{ref.identity}"
    files = {
        name: {f"{below}/{fingerprint(*shard, limit)}.parquet": shard for shard in shards}
        for name, shards in texts.items()
    }
    pieces = {file: shard for own in files.values() for file, shard in own.items()}
    work.fill("Annotating", "shards", pieces, partial(work.on_devices, partial(_load, ref, limit)))
    sets = {name: list(own) for name, own in files.items()}
    work.folder.write_parquet(outputs := f"{below}/outputs.parquet", ref.outputs())
    work.folder.write_json(INDEX, {"atlas": ref.folder, "outputs": outputs, "sets": sets})
    return sets


def read_annotations(output: str, name: str) -> pa.Table:
    """One set's chunks, from the last finished run of `chiscope annotate`."""
    folder = Folder(output)
    if not folder.exists(INDEX):
        raise UserError(f"{folder.url()} holds no finished annotations.")
    sets = folder.read_json(INDEX)["sets"]
    if name not in sets:
        raise UserError(f"There is no set {name!r}. {suggestion(name, sets)}")
    return pa.concat_tables(map(folder.read_parquet, sets[name]))


def _load(
    ref: AnnotatorRef, limit: int, folder: Folder, device: str
) -> Callable[[tuple[str, tuple[str, int]]], None]:
    from chiscope.concepts.atlas.annotator import Annotator

    annotator = Annotator(ref, device)

    def store(piece: tuple[str, tuple[str, int]]) -> None:
        name, (shard, count) = piece
        documents = folder.read_parquet(shard, ["id", "source", "text"])[:count]
        texts = documents["text"].to_pylist()
        found = annotator.annotate(texts, limit)
        owners = np.repeat(np.arange(len(found)), [len(each.spans) for each in found])
        spans = np.concatenate([each.spans for each in found])
        fired = sparse.vstack([each.probabilities for each in found], format="csr")
        columns = [
            *documents.take(owners).columns[:2],
            *spans.T,
            [texts[i][a:b] for i, (a, b) in zip(owners, spans.tolist(), strict=True)],
            *(pa.ListArray.from_arrays(fired.indptr, v) for v in (fired.indices, fired.data)),
        ]
        folder.write_parquet(name, pa.table(columns, schema=COLUMNS), once=True)

    return store
