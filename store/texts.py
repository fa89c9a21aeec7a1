"""Text shards: documents as they go into capture, whether read or sampled."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from chiscope.store.folder import Folder
from chiscope.store.shards import Shard

TEXTS = "texts"


class Document(NamedTuple):
    id: str
    text: str
    source: str | None = None
    cluster: str | None = None
    score: float | None = None
    cut_off: bool = False
    """Whether the text ends at a length cap instead of where its writer ended it."""
    generated: list[int] | None = None
    """A rollout's tokens as sampled, without the stop token."""
    retokenized: bool | None = None
    """Whether the generator's tokenizer splits a rollout's text otherwise than it was sampled."""


_SCHEMA = pa.schema(
    {
        "id": pa.string(),
        "text": pa.large_string(),
        "source": pa.string(),
        "cluster": pa.string(),
        "score": pa.float64(),
        "cut_off": pa.bool_(),
        "generated": pa.list_(pa.int32()),
        "retokenized": pa.bool_(),
    }
)


def texts_table(documents: Sequence[Document], start: int = 0) -> pa.Table:
    """The documents, with their `index` in the stream."""
    table = pa.Table.from_pylist([document._asdict() for document in documents], _SCHEMA)
    return table.add_column(0, "index", pa.array(range(start, start + len(table)), pa.int64()))


def write_texts(
    folder: Folder, shard: Shard, documents: Sequence[Document], made_by: Mapping[str, str] = {}
) -> None:
    """Stores a shard. A late second writer changes nothing: records may rest on the first."""
    assert len(documents) == len(shard)
    table = texts_table(documents, shard.start).replace_schema_metadata(dict(made_by))
    folder.write_parquet(shard.file(TEXTS), table, once=True)
