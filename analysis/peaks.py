"""The tokens on which concepts peak: a sample for labels, and exact counts by type."""

from typing import NamedTuple

import numpy as np

from chiscope.analysis.arrays import Floats, Ints
from chiscope.analysis.chunks import Chunk, Layout
from chiscope.analysis.tallies import Sums, Tally
from chiscope.analysis.tokens import TOKEN_TYPES
from chiscope.analysis.units import Units

SAMPLE = 128
LABEL_TOKENS = 5
_NOTHING = np.iinfo(np.int64).max


class PeakSample(Tally):
    """Up to 128 of each concept's peak tokens: [pile, concept].

    The documents are shuffled and dealt into piles, and each pile keeps the peak token of its first
    document that fires. That is a uniform sample of bounded size which merges by a minimum.
    """

    dtype = np.int64
    needs_peaks = True

    def __init__(self, units: Units, layout: Layout) -> None:
        self._place = np.argsort(units.shuffled("peak tokens"))
        self.shape = (min(SAMPLE, len(self._place)), layout.width)

    def start(self) -> Sums:
        return np.full(self.shape, _NOTHING)

    def add(self, sums: Sums, chunk: Chunk) -> None:
        for place, peaks in zip(self._place[chunk.documents], chunk.peaks, strict=False):
            np.minimum.at(sums[place % SAMPLE], peaks.concept, (place << 32) + peaks.token)

    def merge(self, sums: Sums, other: Sums) -> None:
        np.minimum(sums, other, out=sums)


class PeakTypes(Tally):
    """The documents in which a concept peaks on a token of each type: [type, concept]."""

    dtype = np.int32
    needs_peaks = True

    def __init__(self, token_types: Ints, layout: Layout) -> None:
        self._first_cell = token_types.astype(np.int32) * layout.width
        self.shape = (len(TOKEN_TYPES), layout.width)

    def add(self, sums: Sums, chunk: Chunk) -> None:
        for peaks in chunk.peaks:
            cells = self._first_cell.take(peaks.token) + peaks.concept
            np.add.at(sums.reshape(-1), cells, np.int32(1))


class CommonTokens(NamedTuple):
    """Entries sorted by concept, then from the most common token down, with ties by token id."""

    concept: Ints
    token: Ints
    share: Floats


def common_tokens(sample: Sums) -> CommonTokens:
    """Each concept's five most common tokens in a `PeakSample`, and their shares of it."""
    tokens = np.ascontiguousarray(sample.astype(np.int32).T)  # the low half; −1 for nothing
    tokens.sort()
    piles = tokens.shape[1]
    starts_run = np.ones(tokens.shape, bool)
    starts_run[:, 1:] = tokens[:, 1:] != tokens[:, :-1]
    starts = np.flatnonzero(starts_run)
    # Keys that sort a concept's runs by falling length, then by their place in the sorted row.
    keys = np.zeros(tokens.shape, np.int32)
    keys.reshape(-1)[starts] = starts % piles - np.diff(starts, append=tokens.size) * piles
    keys[tokens < 0] = 0
    keys.sort()
    concept, rank = np.nonzero(keys[:, :LABEL_TOKENS])
    minus_count, place = np.divmod(keys[concept, rank], piles)
    sampled = np.count_nonzero(tokens >= 0, axis=1)
    return CommonTokens(concept, tokens[concept, place], -minus_count / sampled[concept])
