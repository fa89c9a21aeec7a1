"""The text around the drawn peaks: plain for a quiz, and with firing tokens marked for a name."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from chiscope.analysis.arrays import Floats, Hashes, Ints, Mask
from chiscope.concepts.naming.samples import Sample
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder
from chiscope.store.hashing import fingerprint, uniform
from chiscope.store.marks import Marker, MarkJob, read_marks
from chiscope.store.sets import read_rows
from chiscope.store.windows import split_text, windows_around

Key = TypeVar("Key", bound=Hashable)

OPEN, CLOSE = "⟦", "⟧"
_OWN_MARKS = str.maketrans(OPEN + CLOSE, "[]")


class _Cut(NamedTuple):
    sample: Sample
    text_hash: Hashes
    start: Ints
    tokens: Ints


class Windows:
    def __init__(self, folder: Folder, dictionary: StoredDictionary, width: int, seed: int) -> None:
        self.folder, self.dictionary, self.width, self.seed = folder, dictionary, width, seed
        self.tokenizer = dictionary.tokenizer(folder)

    def plain(self, name: str, drawn: Mapping[Key, Sample]) -> dict[Key, list[str]]:
        tokens = self._cut(name, drawn).tokens
        texts = split_text(self.tokenizer, tokens, [()] * len(tokens), special=False)
        return _dealt([text.translate(_OWN_MARKS) for (text,) in texts], drawn)

    def marked(
        self, name: str, drawn: Mapping[Key, Sample], marker: Marker, share: float
    ) -> dict[Key, list[str]]:
        cut = self._cut(name, drawn)
        activations = self._activations(name, cut, marker)
        marks = activations > share * activations.max(axis=1, initial=0, keepdims=True)
        # A peak just above its threshold may fall below it in another batch.
        marks[np.arange(len(marks)), cut.sample.position - cut.start] = True
        texts = split_text(self.tokenizer, cut.tokens, list(map(_edges, marks)), special=False)
        return _dealt(list(map(_with_marks, texts)), drawn)

    def _cut(self, name: str, drawn: Mapping[Key, Sample]) -> _Cut:
        """Reads only token ids. Where a concept does not fire, any place will do."""
        sample = Sample.joined(drawn.values())
        count, parts = len(sample.order), self.dictionary.sets[name].parts
        cut = _Cut(
            sample,
            np.zeros(count, np.uint64),
            np.zeros(count, int),
            np.zeros((count, self.width), np.int32),
        )
        for part, own in _by_part(sample, np.arange(count)).items():
            rows, document = np.unique(sample.row[own], return_inverse=True)
            columns = ["text_hash", "tokens"]
            records = pa.concat_tables(read_rows(self.folder, parts[part].records, rows, columns))
            lengths = records["tokens"].combine_chunks().value_lengths().to_numpy()[document]
            anywhere = uniform(sample.order[own], self.seed, "window start") * lengths
            position = np.where(sample.peak[own] > 0, sample.position[own], anywhere.astype(int))
            cut.start[own], cut.tokens[own] = windows_around(
                records, document, position, self.width
            )
            cut.text_hash[own] = records["text_hash"].to_numpy()[document]
        return cut

    def _activations(self, name: str, cut: _Cut, marker: Marker) -> Floats:
        """[window, token]. Only documents with a window that is not stored are encoded."""
        columns = cut.sample.concept, cut.text_hash, cut.start
        keys = list(zip(*(column.tolist() for column in columns), strict=True))
        place, parts = f"{marker.folder}-{self.width}", self.dictionary.sets[name].parts
        stored = read_marks(self.folder, self.folder.names(place), set(keys))
        missing, jobs = np.array([i for i, key in enumerate(keys) if key not in stored], int), []
        for part, own in _by_part(cut.sample, missing).items():
            windows, rows = [keys[i] for i in own], cut.sample.row[own]
            file = f"{place}/{fingerprint(windows)}.parquet"
            jobs.append(MarkJob(file, parts[part].records, rows, windows, self.width))
        if jobs:
            marker.run(jobs)
            stored |= read_marks(self.folder, [job.file for job in jobs], set(keys))
        return np.array([stored[key] for key in keys], np.float32).reshape(-1, self.width)


def _by_part(sample: Sample, entries: Ints) -> dict[int, list[int]]:
    by_part = defaultdict(list)
    for entry, part in zip(entries.tolist(), sample.part[entries].tolist(), strict=True):
        by_part[part].append(entry)
    return by_part


def _edges(marks: Mask) -> list[int]:
    """Where each run of marked tokens starts and ends."""
    return list(np.flatnonzero(np.diff(marks, prepend=False, append=False)))


def _with_marks(pieces: list[str]) -> str:
    plain = (piece.translate(_OWN_MARKS) for piece in pieces)
    return "".join(f"{OPEN}{piece}{CLOSE}" if i % 2 else piece for i, piece in enumerate(plain))


def _dealt(texts: list[str], drawn: Mapping[Key, Sample]) -> dict[Key, list[str]]:
    ends = np.cumsum([len(sample.order) for sample in drawn.values()])
    return {
        key: texts[end - len(sample.order) : end]
        for (key, sample), end in zip(drawn.items(), ends, strict=True)
    }
