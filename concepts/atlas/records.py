"""An annotator's firing records, in an SAE's format. Importing this does not import torch.

A token's activation is the probability of its chunk. So s(c, d) is the mean over a document's
chunks, weighted by their lengths, and a peak is the best chunk, placed at its first token.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import scipy
from numpy.typing import NDArray
from tokenizers import Tokenizer

from chiscope.capture.settings import CaptureJob
from chiscope.concepts.atlas.stored import AnnotatorRef
from chiscope.store.folder import Folder
from chiscope.store.folds import Keep, write_kept
from chiscope.store.hashing import fingerprint
from chiscope.store.records import Firings, records_table, write_records

Annotate = Callable[[Sequence[str]], Sequence[tuple[NDArray[Any], "scipy.sparse.csr_array"]]]


@dataclass(frozen=True)
class Annotation:
    """What decides the records, as a `Pass` does for SAEs."""

    annotator: AnnotatorRef
    max_tokens: int
    """In the annotator's own tokens, as is `window`."""
    window: int

    def records_folder(self, keep: Keep | None) -> str:
        return f"records/{fingerprint(self.annotator.identity, self.max_tokens, self.window, keep)}"

    @property
    def tokenizer_file(self) -> str:
        return f"dictionaries/tokenizer-{self.annotator.identity}.json"

    @property
    def decoder_file(self) -> str:
        return f"dictionaries/{self.annotator.identity}.safetensors"


def store_annotated(
    plan: Annotation, annotate: Annotate, tokenizer: Tokenizer, folder: Folder, job: CaptureJob
) -> None:
    (name,), texts = job.records, folder.read_parquet(job.texts)[: job.documents]
    assert name
    records = annotated_records(plan, annotate, tokenizer, texts)
    if job.keep:
        write_kept(folder, name, records, job.keep, plan.annotator.width)
    else:
        write_records(folder, name, records)


def annotated_records(
    plan: Annotation, annotate: Annotate, tokenizer: Tokenizer, texts: pa.Table
) -> pa.Table:
    whole = [text if text.strip() else "" for text in texts["text"].to_pylist()]
    encodings = tokenizer.encode_batch(whole, add_special_tokens=False)
    tokens = [np.array(each.ids[: plan.max_tokens], np.int32) for each in encodings]
    offsets = [np.array(each.offsets[: plan.max_tokens], int).reshape(-1, 2) for each in encodings]
    read = [text[: own[:, 1].max(initial=0)] for text, own in zip(whole, offsets, strict=True)]
    firings = [
        _firings(own[:, 0], *annotated, plan.window)
        for own, annotated in zip(offsets, annotate(read), strict=True)
    ]
    cut_off = texts["cut_off"].to_numpy() | [len(each) > plan.max_tokens for each in encodings]
    texts = texts.drop_columns("cut_off").append_column("cut_off", pa.array(cut_off))
    return records_table(texts, tokens, Firings(*map(np.concatenate, zip(*firings, strict=True))))


def _firings(
    starts: NDArray[Any], spans: NDArray[Any], probabilities: scipy.sparse.csr_array, width: int
) -> Firings:
    """Of one document, whose tokens begin at the characters `starts`."""
    chunk = np.searchsorted(spans[1:, 0], starts, side="right")
    window = np.arange(len(starts)) // width
    sizes = np.bincount(window)
    # A piece is the part of a chunk that lies in one window.
    _, first, lengths = np.unique(window + chunk, return_index=True, return_counts=True)
    first, lengths = (each if len(spans) else each[:0] for each in (first, lengths))
    entries = probabilities[chunk[first]].tocoo()
    cell = window[first[entries.row]] * probabilities.shape[1] + entries.col
    order = np.lexsort((entries.row, -entries.data, cell))
    cells, best, member = np.unique(cell[order], return_index=True, return_inverse=True)
    total = np.bincount(member, (entries.data * lengths[entries.row])[order], len(cells))
    own, concept = np.divmod(cells, probabilities.shape[1])
    return Firings(
        windows=np.array([len(sizes)], np.int32),
        sinks=np.zeros(1, np.int32),
        window_tokens=sizes.astype(np.int32),
        window_entries=np.bincount(own, minlength=len(sizes)).astype(np.int32),
        concept=concept.astype(np.int32),
        mean=(total / sizes[own]).astype(np.float32),
        peak=entries.data[order[best]].astype(np.float32),
        position=(first[entries.row[order[best]]] % width).astype(np.int16),
    )
