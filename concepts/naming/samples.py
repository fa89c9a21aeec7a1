"""One pass over a set's records samples each concept's firing and non-firing documents.

A concept keeps the documents whose text has the lowest seeded hash. So its sample is uniform, holds
no text twice, and is the same however the pass is divided and whatever else is named. Concepts
share documents where they can, which leaves few to encode again.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from chiscope.analysis.arrays import Floats, Hashes, Ints
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder
from chiscope.store.hashing import uniform
from chiscope.store.windows import PEAK_COLUMNS, peaks_above, row_groups

_TEXT_BITS = 38


class Sample(NamedTuple):
    """An entry per concept and document, in ascending `order`."""

    order: Hashes
    """From the highest bits down: the concept, whether it fires, and the text's hash."""
    peak: Floats
    position: Ints
    part: Ints
    row: Ints

    @classmethod
    def joined(cls, samples: Iterable["Sample"]) -> "Sample":
        return cls(*map(np.concatenate, zip(*samples, strict=True)))

    @property
    def concept(self) -> Ints:
        return (self.order >> np.uint64(_TEXT_BITS + 1)).astype(np.int64)

    @property
    def text(self) -> Hashes:
        return self.order & np.uint64((1 << _TEXT_BITS) - 1)

    def take(self, entries: Ints | slice) -> "Sample":
        return Sample._make(column[entries] for column in self)

    def of(self, concept: int, fires: bool) -> "Sample":
        bounds = np.array([0, 1], np.uint64) + np.uint64(2 * concept + fires) << _TEXT_BITS
        return self.take(slice(*np.searchsorted(self.order, bounds)))


NOTHING = Sample(np.empty(0, np.uint64), np.empty(0, np.float32), *np.empty((3, 0), np.int32))


@dataclass(frozen=True)
class Sampler:
    """It can be sent to another process."""

    folder: Folder
    dictionary: StoredDictionary
    set: str
    concepts: Ints
    """In ascending order."""
    sizes: tuple[int, int]
    """The non-firing and the firing documents that a concept keeps."""
    seed: int

    def __call__(self, parts: Sequence[int]) -> Sample:
        stored, found, unmerged = self.dictionary.sets[self.set], [NOTHING], 0
        to_beat = np.full((2, len(self.concepts)), 1 << _TEXT_BITS, np.uint64)
        for part in parts:
            for rows, records in row_groups(self.folder, stored, stored.parts[part], PEAK_COLUMNS):
                found.append(self._candidates(records, part, rows, to_beat))
                unmerged += len(found[-1].order)
                if unmerged > len(self.concepts) * sum(self.sizes):
                    found, unmerged = [self.merge(found)], 0
                    to_beat = self._last_kept(found[0])
        return self.merge(found)

    def merge(self, samples: Iterable[Sample]) -> Sample:
        both = Sample.joined(samples)
        by_place = np.lexsort((both.row, both.part, both.order))
        order = both.order[by_place]
        distinct = by_place[np.flatnonzero(np.diff(order, prepend=~order[:1]))]
        key = both.order[distinct] >> _TEXT_BITS
        rank = np.arange(len(key)) - np.searchsorted(key, key)
        return both.take(distinct[rank < np.take(self.sizes, key.astype(np.int64) % 2)])

    def _candidates(self, records: pa.Table, part: int, rows: Ints, to_beat: Hashes) -> Sample:
        floor = np.full(self.dictionary.width, np.inf, np.float32)
        floor[self.concepts] = 0
        peaks = peaks_above(records, floor, self.dictionary.window)
        cell = peaks.document, np.searchsorted(self.concepts, peaks.concept)
        peak = np.zeros((len(records), len(self.concepts)), np.float32)
        np.maximum.at(peak, cell, peaks.peak)
        position, is_highest = np.zeros(peak.shape, np.int32), peaks.peak == peak[cell]
        position[cell[0][is_highest], cell[1][is_highest]] = peaks.position[is_highest]
        chance = uniform(records["text_hash"].to_numpy(), self.seed, "windows")
        text = (chance * 2**_TEXT_BITS).astype(np.uint64)
        kept = document, column = np.nonzero(text[:, None] < np.where(peak > 0, *to_beat[::-1]))
        key = (2 * self.concepts[column] + (peak[kept] > 0)).astype(np.uint64)
        places = np.full(len(key), part, np.int32), rows[document].astype(np.int32)
        return Sample(key << _TEXT_BITS | text[document], peak[kept], position[kept], *places)

    def _last_kept(self, sample: Sample) -> Hashes:
        """[fires, concept]: the hash that a text must be under to enter a full sample."""
        keys = sample.order >> _TEXT_BITS
        wanted = (2 * self.concepts + np.arange(2)[:, None]).astype(np.uint64)
        last = np.searchsorted(keys, wanted) + np.array(self.sizes)[:, None] - 1
        is_full = last < np.searchsorted(keys, wanted, side="right")
        return np.where(is_full, sample.text.take(last, mode="clip"), np.uint64(1 << _TEXT_BITS))
