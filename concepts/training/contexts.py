"""From stored texts to the pieces of documents that the model reads: to train on, and held out."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from chiscope.capture.settings import Mode
from chiscope.capture.tokens import DocumentTokenizer, Tokens
from chiscope.concepts.training.plan import TrainingPlan
from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder
from chiscope.store.hashing import digest, uniform
from chiscope.store.texts import TEXTS

_CHARACTERS_PER_TOKEN = 6
"""More than nearly any text has, so that enough is read."""

_HELD_OUT_DOCUMENTS = 32
"""At least, if that is a tenth of the corpus or less: one long document would stand for little."""


@dataclass(frozen=True)
class Contexts:
    """Runs of tokens within one array. None spans two documents, as none does in a study."""

    ids: Tokens
    starts: NDArray[np.int64]
    lengths: NDArray[np.int64]
    prefix: Tokens
    """What goes before each: a BOS, or nothing."""

    @classmethod
    def of(cls, documents: Sequence[Tokens], context: int, prefix: Sequence[int]) -> "Contexts":
        room, sizes = context - len(prefix), np.array([len(ids) for ids in documents])
        ends, pieces = np.cumsum(sizes), -(-sizes // room)
        places = np.arange(pieces.sum()) - np.repeat(np.cumsum(pieces) - pieces, pieces)
        starts = np.repeat(ends - sizes, pieces) + room * places
        lengths = np.minimum(room, np.repeat(ends, pieces) - starts)
        return cls(np.concatenate(documents), starts, lengths, np.array(prefix, np.int32))

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def __iter__(self) -> Iterator[Tokens]:
        for start, length in zip(self.starts, self.lengths, strict=True):
            yield np.concatenate([self.prefix, self.ids[start : start + length]])

    def shuffled(self, seed: int) -> "Contexts":
        return self._take(np.random.default_rng(seed).permutation(len(self.starts)))

    def first(self, tokens: int) -> "Contexts":
        """The fewest whole contexts that have this many tokens, or all."""
        return self._take(slice(np.searchsorted(np.cumsum(self.lengths), tokens) + 1))

    def part(self, index: int, parts: int) -> "Contexts":
        """One of several consecutive parts, whose tokens are about equally many."""
        before = np.cumsum(self.lengths) - self.lengths
        return self._take(before * parts // self.tokens == index)

    def _take(self, which: Any) -> "Contexts":
        return Contexts(self.ids, self.starts[which], self.lengths[which], self.prefix)


class Split(NamedTuple):
    training: Contexts
    validation: Contexts
    facts: dict[str, dict[str, int | str]]
    """The documents, tokens and SHA-256 of each."""


class _Document(NamedTuple):
    key: float
    sha256: bytes
    ids: Tokens


def split_corpus(folder: Folder, plan: TrainingPlan, mode: Mode) -> Split:
    """Holds out the documents with the lowest keys. Duplicates and clusters share their key."""
    documents, wanted = (
        sorted(_read(folder, plan), key=lambda d: d[:2]),
        plan.recipe.validation_tokens,
    )
    keys, totals = np.array([d.key for d in documents]), np.cumsum([len(d.ids) for d in documents])
    if not documents or totals[-1] < 2 * wanted:
        raise UserError(
            f"The corpus has {sum(totals[-1:]):,} tokens, too few to hold out {wanted:,} and "
            "train on as many. Lower validation_tokens, or give more text."
        )
    last = max(int(np.searchsorted(totals, wanted)), min(_HELD_OUT_DOCUMENTS, len(keys) // 10) - 1)
    held = int(np.searchsorted(keys, keys[last], side="right"))
    if totals[-1] - totals[held - 1] < wanted:
        raise UserError(
            "The held-out documents leave too little to train on, since documents and clusters "
            "are never split. Give more and smaller ones."
        )
    prefix = DocumentTokenizer(plan.model, mode.max_tokens, mode.prepend_bos).prefix
    sides = {"training": documents[held:], "validation": documents[:held]}
    training, validation = (
        Contexts.of([d.ids for d in side], mode.max_tokens, prefix) for side in sides.values()
    )
    validation = validation.shuffled(digest(plan.seed, "validation")).first(wanted)
    facts: dict[str, dict[str, int | str]] = {
        name: {
            "documents": len(side),
            "tokens": contexts.tokens,
            "sha256": hashlib.sha256(b"".join(sorted(d.sha256 for d in side))).hexdigest(),
        }
        for (name, side), contexts in zip(sides.items(), (training, validation), strict=True)
    }
    return Split(training, validation, facts)


def _read(folder: Folder, plan: TrainingPlan) -> Iterator[_Document]:
    """Of a corpus that is larger than training can use, a uniform sample."""
    surveyed = [
        (_keys(texts, plan.seed), [len(text) for text in texts["text"].to_pylist()])
        for texts in _shards(folder, plan)
    ]
    keys, characters = (np.concatenate(each) for each in zip(*surveyed, strict=True))
    order = np.argsort(keys)
    tokens = np.minimum(characters[order] / _CHARACTERS_PER_TOKEN, plan.max_tokens).cumsum()
    enough = np.searchsorted(tokens, plan.recipe.cap_tokens + 2 * plan.recipe.validation_tokens)
    highest = keys[order[min(max(int(enough), 10 * _HELD_OUT_DOCUMENTS), len(order) - 1)]]
    tokenizer = DocumentTokenizer(plan.model, plan.max_tokens, prepend_bos=False)
    for texts, (own, _) in zip(_shards(folder, plan), surveyed, strict=True):
        taken = texts["text"].filter(own <= highest).to_pylist()
        for key, text, ids in zip(own[own <= highest], taken, tokenizer(taken)[0], strict=True):
            if len(ids):
                yield _Document(key, hashlib.sha256(text.encode()).digest(), ids)


def _shards(folder: Folder, plan: TrainingPlan) -> Iterator[pa.Table]:
    for shard, count in plan.texts:
        yield folder.read_parquet(shard.file(TEXTS), ["text", "cluster"])[:count]


def _keys(texts: pa.Table, seed: int) -> NDArray[np.float64]:
    units = [digest(row["cluster"] or row["text"]) for row in texts.to_pylist()]
    return uniform(np.array(units, np.uint64), seed, "held out")
