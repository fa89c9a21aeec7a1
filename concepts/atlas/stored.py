"""A finished atlas's files, as they can be read without torch or the extra's libraries."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from tokenizers import Tokenizer

from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder
from chiscope.store.sums import read_sums

MANIFEST, LIBRARY, PAGE, TABLES = "atlas.json", "library.parquet", "atlas.html", "atlas-tables"
ANNOTATORS = "annotators"
CONTENT = "content"
"""The head whose outputs are the library's concepts."""

OUTPUTS = pa.schema(
    {
        "concept": pa.int32(),
        "name": pa.string(),
        "description": pa.string(),
        "taxonomy": pa.list_(pa.string()),
        "head": pa.string(),
    }
)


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
    folder = Folder(name)
    if not folder.exists(MANIFEST):
        raise UserError(
            f"{folder.url()} holds no finished atlas. Give the `output` of `chiscope atlas`, "
            "and if that was stopped, run it again."
        )
    if not (identity := folder.read_json(MANIFEST)["annotator"]):
        raise UserError(f"{folder.url()} has no annotator: it was built with `annotator: null`.")
    return stored_annotator(folder, identity, name)


def stored_annotator(folder: Folder, identity: str, name: str = "") -> AnnotatorRef:
    facts = annotator_facts(folder, identity)
    width = sum(facts["heads"].values())
    return AnnotatorRef(name, folder.url(), identity, width, facts["chunk_tokens"])


def annotator_facts(folder: Folder, identity: str) -> dict[str, Any]:
    return folder.read_json(annotator_file(identity, "annotator.json"))


def label_text(name: str, description: str) -> str:
    """What is embedded, and what a judge reads, for a concept."""
    return f"{name}: {description}" if description else name
