"""A finished atlas's files, as they can be read without torch or the extra's libraries."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tokenizers import Tokenizer

from chiscope.configs.errors import UserError, suggestion
from chiscope.store.folder import Folder
from chiscope.store.sums import read_sums

MANIFEST, LIBRARY, PAGE, TABLES = "atlas.json", "library.parquet", "atlas.html", "atlas-tables"
ANNOTATORS = "annotators"
CONTENT = "content"
"""The head whose outputs are the library's concepts."""

_NAMED = {"concept": pa.int32(), "name": pa.string(), "description": pa.string()} | {
    "taxonomy": pa.list_(pa.string())
}
OUTPUTS = pa.schema(_NAMED | {"head": pa.string()})
LIBRARY_COLUMNS = pa.schema(
    _NAMED
    | {"uses": pa.int64(), "top_tags": pa.list_(pa.string()), "clusters": pa.list_(pa.int32())}
    | {"labelled_by": pa.string()}
)
VALIDATION = pa.schema(
    {"stage": pa.string(), "chunk": pa.int32(), "domain": pa.string(), "label": pa.string()}
    | {"control": pa.bool_(), "score": pa.float64(), "labelled_by": pa.string()}
)

STAGES = ("tags", "concepts", "annotator")
SUCCESS = 2
"""The least rating at which a label counts as right."""


class StoredAtlas:
    """What the last finished run in a folder published."""

    def __init__(self, url: str) -> None:
        self.folder = Folder(url)
        if not self.folder.exists(MANIFEST):
            raise UserError(
                f"{self.folder.url()} holds no finished atlas. Give the `output` of "
                "`chiscope atlas`, and if that was stopped, run it again."
            )
        self.manifest = self.folder.read_json(MANIFEST)

    def table(self, name: str) -> pa.Table:
        tables = self.manifest["tables"]
        if name not in tables:
            raise UserError(f"The atlas has no table {name!r}. {suggestion(name, tables)}")
        return self.folder.read_parquet(tables[name])


def judged(validation: pa.Table) -> list[dict[str, Any]]:
    """Per stage: how its labels were rated, and how the controls were."""
    summary = []
    for stage in STAGES:
        own = validation.filter(pc.field("stage") == stage)
        row: dict[str, Any] = {"stage": stage, "failed": own["score"].null_count}
        for prefix, control in (("", False), ("control_", True)):
            scores = own.filter(pc.field("control") == control)["score"].drop_null()
            row[f"{prefix}pairs"], row[f"{prefix}mean"] = len(scores), pc.mean(scores).as_py()
            row[f"{prefix}success"] = pc.mean(pc.greater_equal(scores, SUCCESS)).as_py()
        summary += [row] if len(own) else []
    return summary


@dataclass(frozen=True)
class AnnotatorRef:
    name: str
    """As the user gave it."""
    folder: str
    """The atlas's folder: an absolute path or a URL."""
    identity: str
    """Changes whenever its outputs could."""
    width: int
    """The number of outputs: the library's concepts, then the other heads' labels."""
    chunk_tokens: int

    def file(self, name: str) -> str:
        return annotator_file(self.identity, name)

    def outputs(self) -> pa.Table:
        """`concept`, `name`, `description`, `taxonomy` and `head` of every output, by id."""
        return Folder(self.folder).read_parquet(self.file("outputs.parquet"))

    def tokenizer(self) -> Tokenizer:
        """The one that measures chunks. It neither cuts nor pads."""
        tokenizer = Tokenizer.from_buffer(Folder(self.folder).read(self.file("tokenizer.json")))
        tokenizer.encode_special_tokens = True  # which its file does not hold
        return tokenizer

    def directions(self) -> NDArray[np.float16]:
        """The label embeddings at unit length: [width, d]."""
        return read_sums(Folder(self.folder), self.file("directions.parquet"))[0]


def annotator_file(identity: str, name: str) -> str:
    return f"{ANNOTATORS}/{identity}/{name}"


def find_annotator(name: str) -> AnnotatorRef:
    """Resolves an atlas's `output`, without loading any weights."""
    atlas = StoredAtlas(name)
    url = atlas.folder.url()
    if not (identity := atlas.manifest["annotator"]):
        raise UserError(f"{url} has no annotator: it was built with `annotator: null`.")
    facts = annotator_facts(atlas.folder, identity)
    return AnnotatorRef(name, url, identity, sum(facts["heads"].values()), facts["chunk_tokens"])


def annotator_facts(folder: Folder, identity: str) -> dict[str, Any]:
    return folder.read_json(annotator_file(identity, "annotator.json"))


def label_text(name: str, description: str) -> str:
    """What is embedded, and what a judge reads, for a concept."""
    return f"{name}: {description}" if description else name
