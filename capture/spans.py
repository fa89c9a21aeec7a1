"""Which conversations give spans, and where the spans lie. Importing this does not import torch."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chiscope.capture.settings import Dtype, Layout
from chiscope.store.checkpoints import ModelRef
from chiscope.store.hashing import uniform
from chiscope.store.rollouts import Conversation, RolloutShard

Ints = NDArray[np.int64]

_WITHOUT_TEMPLATE = ("unprompted", "continuation", "pt")


@dataclass(frozen=True)
class Pairing:
    """All that decides the bytes of a pair shard, beside its conversations and the hardware."""

    model: ModelRef
    layers: list[int]
    width: int
    layout: Layout
    precision: Dtype
    batch_tokens: int
    max_span: int
    seed: int


class Spans(NamedTuple):
    starts: Ints
    """Positions in the conversation, ascending."""
    lengths: Ints


def wave_rows(shard: RolloutShard, split: str, skip: float, fraction: float) -> Ints:
    """A conversation's place in [0, 1) follows from its seed alone, so waves cannot overlap."""
    rows = shard.rows([split])
    places = uniform(shard.seed_hash[rows].view(np.uint64), 0, "wave")
    return rows[(places >= skip) & (places < skip + fraction)]


def usable(
    shard: RolloutShard, rows: Sequence[int], tokenizer: Any, vocabulary: int, skipped: Counter[str]
) -> dict[int, Conversation]:
    """By row, the conversations that neither loop nor think again. Garbled text is kept."""
    is_chat = shard.meta.get("mode") not in _WITHOUT_TEMPLATE
    kept = {}
    for row, each in zip(rows, shard.conversations(rows, vocabulary), strict=True):
        if each.loops():
            skipped["looping"] += 1
        elif is_chat and "<think>" in tokenizer.decode(each.output.tolist()):
            skipped["thinking"] += 1
        else:
            kept[row] = each
    return kept


def carve(conversation: Conversation, longest: int, seed: int) -> Spans:
    """Disjoint spans in the output: lengths are drawn uniformly until one does not fit.

    They are then shuffled, and the tokens left over are spread between them at random.
    """
    first, room = _region(conversation)
    lengths = 1 + (longest * _draws(conversation, room, seed, "span")).astype(np.int64)
    lengths = lengths[np.cumsum(lengths) <= room]
    lengths = lengths[np.argsort(_draws(conversation, len(lengths), seed, "order"))]
    gaps = (room - lengths.sum() + 1) * _draws(conversation, len(lengths), seed, "gap")
    return Spans(first + np.cumsum(lengths) - lengths + np.sort(gaps.astype(np.int64)), lengths)


def crop(conversation: Conversation, window: int, seed: int) -> Spans:
    """Windows that tile the output from a random offset, each cut to one uniform length."""
    first, room = _region(conversation)
    draws = _draws(conversation, room // window + 1, seed, "crop")
    starts = first + int(draws[0] * (room % window + 1)) + window * np.arange(room // window)
    return Spans(starts, 1 + (window * draws[1:]).astype(np.int64))


def _region(conversation: Conversation) -> tuple[int, int]:
    """No span follows position 0, which in most models is a sink of a hundred times the norm."""
    first = max(conversation.prompt_len, 2)
    return first, max(0, len(conversation.ids) - first)


def _draws(conversation: Conversation, count: int, seed: int, purpose: str) -> NDArray[np.float64]:
    return uniform(np.arange(count, dtype=np.uint64), seed, f"{purpose} {conversation.seed_hash}")
