"""Crop pools: short texts for a second trainer, none of which begins a training span."""

import hashlib
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from chiscope.capture.spans import crop
from chiscope.configs.errors import UserError
from chiscope.configs.pairs import Crops
from chiscope.store.hashing import uniform
from chiscope.store.pairs import PairShard
from chiscope.store.rollouts import Conversation

Hashes = NDArray[np.uint64]

_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_SCHEMA = pa.schema(
    {
        "ids": pa.list_(pa.int32()),
        "text": pa.string(),
        "seed_hash": pa.int64(),
        "start": pa.int32(),
        "validation": pa.bool_(),
    }
)


def crop_pool(
    conversations: Iterable[Conversation],
    training: Iterable[PairShard],
    earlier: Collection[str],
    settings: Crops,
    tokenizer: Any,
) -> tuple[pa.Table, dict[str, Any]]:
    """The pool, and its report. `earlier` are the texts of other pools."""
    crops, seeds, starts = [], [], []
    for each in conversations:
        for start, length in zip(*crop(each, settings.window, settings.seed), strict=True):
            crops.append(each.ids[start : start + length].tolist())
            seeds.append(each.seed_hash)
            starts.append(start)
    texts = tokenizer.backend_tokenizer.decode_batch(crops, skip_special_tokens=False)
    keys = np.array(seeds, np.int64).view(np.uint64)
    aside = uniform(keys, settings.seed, "validation") < settings.validation
    table = pa.table([crops, texts, seeds, starts, aside], _SCHEMA)

    ids = table["ids"].combine_chunks()
    prefixes, lengths = _prefixes(ids.values.to_numpy(), ids.offsets.to_numpy(), settings.window)
    hashes = prefixes[np.arange(len(table)), lengths - 1]
    kept, counts = np.ones(len(table), bool), {"windows": len(table)}

    def drop(reason: str, marked: Any) -> None:
        dropped = kept & np.asarray(marked, bool)
        counts[reason], kept[dropped] = int(dropped.sum()), False

    spans = ((shard.read("span_ids"), shard.read("span_offsets")) for shard in training)
    drop("span_prefix", _among(hashes, (_prefixes(*each, settings.window)[0] for each in spans)))
    drop("earlier", [text in earlier for text in texts])
    first = {texts[row]: row for row in np.flatnonzero(kept)[::-1]}
    drop("repeated", [settings.deduplicate and first.get(t) != i for i, t in enumerate(texts)])
    drop("validation_prefix", aside & _among(hashes, [prefixes[kept & ~aside]]))

    pool = table.filter(kept)
    content = hashlib.sha256(hashes[kept].tobytes() + aside[kept].tobytes()).hexdigest()
    counts |= {"crops": len(pool), "validation": int((kept & aside).sum())}
    return pool.replace_schema_metadata({"fingerprint": content}), {
        "fingerprint": content,
        "counts": counts,
    }


def audit_diversity(texts: Iterable[str], uses_per_epoch: float, max_repeat: float = 2.5) -> float:
    """How often the commonest text is a target in one epoch. Over `max_repeat`, it refuses."""
    ((text, copies),) = Counter(texts).most_common(1) or [("", 0)]
    if (repeats := copies * uses_per_epoch) > max_repeat:
        raise UserError(
            f"The text {text[:60]!r} would be a target {repeats:g} times per epoch, since the pool "
            f"has it {copies:,} times, and `crops.max_repeat` is {max_repeat:g}. Set "
            "`crops.deduplicate`, or raise the limit and watch for memorization."
        )
    return repeats


def _prefixes(
    ids: NDArray[np.int32], offsets: NDArray[Any], width: int
) -> tuple[Hashes, NDArray[Any]]:
    """[run, width]: the hash of each prefix of each run of tokens, 0 past its end; the lengths."""
    lengths = np.diff(offsets)
    hashes, state = np.zeros((len(lengths), width), np.uint64), np.zeros(len(lengths), np.uint64)
    for column in range(min(width, lengths.max(initial=0))):
        rows = np.flatnonzero(lengths > column)
        mixed = (state[rows] + (ids[offsets[rows] + column] + 1).astype(np.uint64)) * _MULTIPLIER
        hashes[rows, column] = state[rows] = mixed ^ (mixed >> np.uint64(29))
    return hashes, lengths


def _among(hashes: Hashes, others: Iterable[Hashes]) -> NDArray[np.bool_]:
    """The others are streamed, since spans have many times more prefixes than there are crops."""
    known, index = np.unique(hashes, return_inverse=True)
    found = np.zeros(len(known), bool)
    for each in others if len(known) else ():
        wanted = each[each != 0]
        places = np.searchsorted(known, wanted).clip(max=len(known) - 1)
        found[places[known[places] == wanted]] = True
    return found[index]
