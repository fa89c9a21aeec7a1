"""The windows of text in which concepts peak highest, from the records alone."""

from collections.abc import Iterator, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from tokenizers import Tokenizer

from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder
from chiscope.store.records import firings_of
from chiscope.store.sets import StoredSet, read_rows

WINDOW = 32
_COLUMNS = [
    *("text_hash", "tokens", "sinks", "window_tokens", "window_entries"),
    *("concept", "peak", "position"),
]


class Example(NamedTuple):
    """32 tokens, starting 16 before the peak and shifted to stay inside the document."""

    peak: float
    before: str
    token: str
    after: str


class Examples(NamedTuple):
    by_concept: dict[int, list[Example]]
    """The strongest first. A document, or a text that is repeated, gives a concept one."""
    documents: int
    """How many were searched."""


class _Windows(NamedTuple):
    concept: NDArray[Any]
    peak: NDArray[Any]
    text_hash: NDArray[Any]
    place: NDArray[Any]
    """Of the peak among `tokens`."""
    tokens: NDArray[Any]
    """[entry, 32], filled up with −1."""

    def strongest(self, count: int) -> "_Windows":
        by_text = np.lexsort((-self.peak, self.text_hash, self.concept))
        concept, text = self.concept[by_text], self.text_hash[by_text]
        is_first = np.ones(len(by_text), bool)
        is_first[1:] = (concept[1:] != concept[:-1]) | (text[1:] != text[:-1])
        kept = by_text[is_first]
        kept = kept[np.lexsort((-self.peak[kept], self.concept[kept]))]
        rank = np.arange(len(kept)) - np.searchsorted(self.concept[kept], self.concept[kept])
        return _Windows(*(column[kept[rank < count]] for column in self))


def strongest_examples(
    folder: Folder,
    dictionary: StoredDictionary,
    name: str,
    concepts: Sequence[int],
    count: int,
    enough: int | None = None,
) -> Examples:
    """Up to `count` per concept. After `enough` documents, it reads on only while some lack any."""
    to_beat = np.full(dictionary.width, np.inf, np.float32)
    to_beat[list(concepts)] = 0
    best, documents = None, 0
    for records in _row_groups(folder, dictionary.sets[name]):
        found = _windows_in(records, to_beat, dictionary.window)
        if best is not None:
            found = _Windows(*map(np.concatenate, zip(best, found, strict=True)))
        best, documents = found.strongest(count), documents + len(records)
        distinct, first, sizes = np.unique(best.concept, return_index=True, return_counts=True)
        to_beat[distinct[sizes == count]] = best.peak[first[sizes == count] + count - 1]
        if enough is not None and documents >= enough and to_beat.all():
            break
    return Examples(_decoded(best, dictionary.tokenizer(folder)) if best else {}, documents)


def _row_groups(folder: Folder, stored: StoredSet) -> Iterator[pa.Table]:
    for part in stored.parts:
        documents = stored.documents(folder, part)
        rows = documents.filter(pc.invert(documents["skipped"]))["row"].to_numpy()
        yield from read_rows(folder, part, rows, _COLUMNS)


def _windows_in(records: pa.Table, to_beat: NDArray[np.float32], window_width: int) -> _Windows:
    firings, tokens = firings_of(records), records["tokens"].combine_chunks()
    entries = np.flatnonzero(firings.peak > to_beat.take(firings.concept))
    window = np.searchsorted(np.cumsum(firings.window_entries), entries, side="right")
    document = np.searchsorted(np.cumsum(firings.windows), window, side="right")
    first_window = np.cumsum(firings.windows) - firings.windows
    position = (window - first_window[document]) * window_width + firings.position[entries]
    length = tokens.value_lengths().to_numpy()[document]
    start = np.clip(position - WINDOW // 2, 0, np.maximum(length - WINDOW, 0))
    places = start[:, None] + np.arange(WINDOW)
    ids = tokens.values.to_numpy().take(
        tokens.offsets.to_numpy()[document, None] + places, mode="clip"
    )
    return _Windows(
        firings.concept[entries],
        firings.peak[entries],
        records["text_hash"].to_numpy()[document],
        position - start,
        np.where(places < length[:, None], ids, -1),
    )


def _decoded(windows: _Windows, tokenizer: Tokenizer) -> dict[int, list[Example]]:
    """Tokens decode differently alone, so the peak is found by decoding up to it and through it."""
    ids = [row[row >= 0].tolist() for row in windows.tokens]
    up_to, through, whole = (
        tokenizer.decode_batch([row[:end] for row, end in zip(ids, ends, strict=True)], False)
        for ends in (windows.place, windows.place + 1, [WINDOW] * len(ids))
    )
    examples: dict[int, list[Example]] = {}
    for i, text in enumerate(whole):
        start, stop = (len(commonprefix([each[i], text])) for each in (up_to, through))  # noqa: RUF071
        stop += stop < len(through[i])  # the token ends inside a character
        example = Example(float(windows.peak[i]), text[:start], text[start:stop], text[stop:])
        examples.setdefault(int(windows.concept[i]), []).append(example)
    return examples
