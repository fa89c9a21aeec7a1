"""Reads any text, chunk by chunk, in a library's concepts."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from threading import Lock
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import safetensors.torch
import torch
from numpy.typing import NDArray
from safetensors import SafetensorError
from scipy import sparse
from tokenizers import Tokenizer
from torch.nn.functional import normalize

from chiscope.concepts.atlas.chunks import chunk_spans
from chiscope.concepts.atlas.embedders import embed, load_embedder
from chiscope.concepts.atlas.network import Heads
from chiscope.concepts.atlas.stored import CONTENT, AnnotatorRef, annotator_facts, annotator_file
from chiscope.configs.errors import UserError, first_line
from chiscope.store.checkpoints import ModelRef
from chiscope.store.folder import FORMAT, FORMAT_KEY, Folder
from chiscope.store.sums import write_sums

MOST_FIRINGS = 64
"""Per chunk, which bounds the records of a text unlike any that the annotator was trained on."""

_CHUNKS_AT_ONCE = 2048


class Annotated(NamedTuple):
    """One text."""

    spans: NDArray[np.int64]
    """[chunks, 2]: the characters at which each chunk starts and stops."""
    probabilities: sparse.csr_array
    """[chunks, width], zero wherever an output does not fire."""


class Annotator:
    """An output fires where its probability reaches its head's threshold.

    That threshold makes as many fire on held-out chunks as the tagger gave them.
    """

    def __init__(self, ref: AnnotatorRef, device: str | torch.device = "cpu") -> None:
        self.ref, self.device, folder = ref, torch.device(device), Folder(ref.folder)
        self.tokenizer = ref.tokenizer()
        try:
            weights = safetensors.torch.load(folder.read(ref.file("heads.safetensors")))
        except SafetensorError as error:
            place = folder.url(ref.file(""))
            raise UserError(
                f"{place} is damaged: {first_line(error)}. Delete it, and run the atlas again."
            ) from None
        self.heads = Heads(weights["labels"], annotator_facts(folder, ref.identity)["heads"])
        self.heads.load_state_dict(weights)
        self.heads.to(self.device).eval()
        with _on_this_machine(folder, ref.file("encoder")) as path:
            self.encoder = load_embedder(ModelRef(path, None, ref.identity), self.device)
        self._alone = Lock()  # the encoder's tokenizer cannot be shared between threads

    def directions(self) -> NDArray[np.float16]:
        """The label embeddings at unit length: [width, d]."""
        return self.ref.directions()

    def annotate(self, texts: Sequence[str], chunk_tokens: int | None = None) -> list[Annotated]:
        """A text that is blank has no chunks."""
        spans = list(chunk_spans(texts, self.tokenizer, chunk_tokens or self.ref.chunk_tokens))
        chunks = [t[a:b] for t, own in zip(texts, spans, strict=True) for a, b in own.tolist()]
        fired, edges = self.firings(chunks), pairwise(np.cumsum([0, *map(len, spans)]))
        return [Annotated(own, fired[a:b]) for own, (a, b) in zip(spans, edges, strict=True)]

    @torch.no_grad()
    def firings(self, chunks: Sequence[str]) -> sparse.csr_array:
        """[chunks, width], of texts that are chunks already."""
        parts = [sparse.csr_array((0, self.ref.width), dtype=np.float32)]
        for start in range(0, len(chunks), _CHUNKS_AT_ONCE):
            with self._alone:
                vectors = embed(self.encoder, chunks[start : start + _CHUNKS_AT_ONCE])
            found = self.heads.probabilities(torch.from_numpy(vectors).to(self.device))
            found *= found >= self.heads.threshold
            values, ids = (t.cpu().numpy() for t in found.topk(min(MOST_FIRINGS, self.ref.width)))
            places = np.nonzero(values)
            entries = (values[places], (places[0], ids[places]))
            parts.append(sparse.csr_array(entries, shape=(len(vectors), self.ref.width)))
        return sparse.vstack(parts, format="csr")


def save_annotator(
    folder: Folder,
    identity: str,
    encoder: Any,
    heads: Heads,
    outputs: pa.Table,
    tokenizer: Tokenizer,
    chunk_tokens: int,
) -> None:
    """`annotator.json` comes last, and says that the rest is whole."""

    def file(name: str) -> str:
        return annotator_file(identity, name)

    with tempfile.TemporaryDirectory() as scratch:
        encoder.save(scratch, create_model_card=False)
        for path in filter(Path.is_file, Path(scratch).rglob("*")):
            folder.write(file(f"encoder/{path.relative_to(scratch).as_posix()}"), path.read_bytes())
    weights = {name: tensor.cpu() for name, tensor in heads.state_dict().items()}
    folder.write(
        file("heads.safetensors"), safetensors.torch.save(weights, {FORMAT_KEY: str(FORMAT)})
    )
    # The other heads' weights lie in the trunk's space, so their labels' own embeddings stand in.
    others = embed(encoder, outputs["name"][heads.spans[CONTENT].stop :].to_pylist())
    directions = np.concatenate([normalize(weights["labels"]).numpy(), others])
    write_sums(folder, file("directions.parquet"), [directions.astype(np.float16)])
    folder.write_parquet(file("outputs.parquet"), outputs)
    folder.write(file("tokenizer.json"), tokenizer.to_str().encode())
    sizes = {head: span.stop - span.start for head, span in heads.spans.items()}
    folder.write_json(file("annotator.json"), {"heads": sizes, "chunk_tokens": chunk_tokens})


@contextmanager
def _on_this_machine(folder: Folder, below: str) -> Iterator[str]:
    """Unlike a language model's, a sentence-transformers folder has subfolders."""
    if folder.is_local:
        yield folder.url(below)
        return
    with tempfile.TemporaryDirectory() as scratch:
        folder.fs.get(f"{folder.root}/{below}/", scratch, recursive=True)
        yield scratch
