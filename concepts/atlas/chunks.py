"""Splits a text into runs of whole sentences."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import blingfire
import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from numpy.typing import NDArray
from tokenizers import Tokenizer

from chiscope.configs.errors import UserError
from chiscope.store.checkpoints import ModelRef

LONGEST_SENTENCE = 50_000
"""In tokens. What is longer is no prose, and is dropped."""

_LINE_START = re.compile(r"[\r\n](?=[^\S\r\n]*\S)")
_BATCH = 64


def load_tokenizer(model: ModelRef) -> Tokenizer:
    """Without `transformers`, whose import would outweigh a task's work."""
    try:
        if model.revision:
            file = hf_hub_download(model.name, "tokenizer.json", revision=model.revision)
        else:
            file = f"{model.local_name()}/tokenizer.json"
        return whole_texts(Tokenizer.from_buffer(Path(file).read_bytes()))
    except (EntryNotFoundError, FileNotFoundError):
        raise UserError(f"tagging.tokenizer: {model.name} has no tokenizer.json.") from None


def whole_texts(tokenizer: Tokenizer) -> Tokenizer:
    """Embedders ship tokenizers that cut and pad. A special token's name in a text stays text."""
    tokenizer.no_truncation()
    tokenizer.no_padding()
    tokenizer.encode_special_tokens = True
    return tokenizer


def chunk_spans(
    texts: Sequence[str], tokenizer: Tokenizer, limit: int
) -> Iterator[NDArray[np.int64]]:
    """Per text: [chunks, 2], the characters at which each chunk starts and stops.

    Sentences are joined while they fit in `limit` tokens. A longer one is split at its line
    breaks, as code and tables have no full stops, and a longer line is a chunk of its own.
    """
    for first in range(0, len(texts), _BATCH):
        batch = list(texts[first : first + _BATCH])
        encoded = tokenizer.encode_batch(batch, add_special_tokens=False)
        for text, encoding in zip(batch, encoded, strict=True):
            ends = np.array([end for _, end in encoding.offsets], np.int64)
            spans = (_trimmed(text, *span) for span in _joined(_units(text, ends, limit), limit))
            yield np.array([s for s in spans if s[0] < s[1]], np.int64).reshape(-1, 2)


def _units(text: str, ends: NDArray[np.int64], limit: int) -> Iterator[tuple[int, int, int]]:
    """The start, stop and tokens of each sentence or line. Together they cover the text."""

    def counted(edges: list[int]) -> Iterator[tuple[int, int, int]]:
        tokens = np.diff(np.searchsorted(ends, edges, side="right")).tolist()
        return ((*span, count) for span, count in zip(pairwise(edges), tokens, strict=True))

    if len(ends) <= limit:
        yield 0, len(text), len(ends)
        return
    later = [start for start, _ in blingfire.text_to_sentences_and_offsets(text)[1][1:]]
    for start, stop, tokens in counted([0, *later, len(text)]):
        lines = _LINE_START.finditer(text, start, stop) if tokens > limit else ()
        yield from counted([start, *(line.end() for line in lines), stop])


def _joined(units: Iterator[tuple[int, int, int]], limit: int) -> Iterator[tuple[int, int]]:
    first = last = held = 0
    for start, stop, tokens in units:
        if held + tokens > limit:
            yield first, last
            first, held = start, 0
        last, held = stop, held + tokens
        if tokens > LONGEST_SENTENCE:
            first, held = stop, 0
    yield first, last


def _trimmed(text: str, start: int, stop: int) -> tuple[int, int]:
    chunk = text[start:stop]
    return stop - len(chunk.lstrip()), start + len(chunk.rstrip())
