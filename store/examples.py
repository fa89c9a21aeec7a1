"""The windows of text in which concepts peak highest, from the records alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder
from chiscope.store.windows import PEAK_COLUMNS, peaks_above, row_groups, split_text, windows_around

WINDOW = 32


class Example(NamedTuple):
    """32 tokens, starting 16 before the peak and shifted to stay inside the document.

    An annotator's starts with the best chunk, all of which stands for the token.
    """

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
    best, documents, stored = None, 0, dictionary.sets[name]
    columns = [*PEAK_COLUMNS, "tokens"]
    groups = (each for part in stored.parts for each in row_groups(folder, stored, part, columns))
    for _, records in groups:
        found = _windows_in(records, to_beat, dictionary)
        if best is not None:
            found = _Windows(*map(np.concatenate, zip(best, found, strict=True)))
        best, documents = found.strongest(count), documents + len(records)
        distinct, first, sizes = np.unique(best.concept, return_index=True, return_counts=True)
        to_beat[distinct[sizes == count]] = best.peak[first[sizes == count] + count - 1]
        if enough is not None and documents >= enough and to_beat.all():
            break
    return Examples(_decoded(best, folder, dictionary) if best else {}, documents)


def _windows_in(
    records: pa.Table, to_beat: NDArray[np.float32], dictionary: StoredDictionary
) -> _Windows:
    document, concept, peak, position = peaks_above(records, to_beat, dictionary.window)
    centre = position + WINDOW // 2 * dictionary.is_annotator
    start, tokens = windows_around(records, document, centre, WINDOW)
    text_hash = records["text_hash"].to_numpy()[document]
    return _Windows(concept, peak, text_hash, position - start, tokens)


def _decoded(
    windows: _Windows, folder: Folder, dictionary: StoredDictionary
) -> dict[int, list[Example]]:
    cuts = [(at, WINDOW if dictionary.is_annotator else at + 1) for at in windows.place]
    texts = split_text(dictionary.tokenizer(folder), windows.tokens, cuts)
    examples: dict[int, list[Example]] = {}
    for concept, peak, pieces in zip(windows.concept.tolist(), windows.peak, texts, strict=True):
        examples.setdefault(concept, []).append(Example(float(peak), *pieces))
    return examples
