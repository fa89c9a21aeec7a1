"""How much a document repeats itself."""

import numpy as np

from chiscope.analysis.arrays import Floats, Ints

TAIL, SHORTEST, GRAM = 256, 64, 4
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def repeated_share(tokens: Ints, ends: Ints, lengths: Ints) -> Floats:
    """1 − distinct/total token 4-grams over a document's last 256 tokens; NaN under 64 tokens.

    Document i is `tokens[ends[i] - lengths[i] : ends[i]]`.
    """
    shares = np.full(len(ends), np.nan)
    scored = lengths >= SHORTEST
    grams = np.minimum(lengths[scored], TAIL) - GRAM + 1
    # Counted from the end. A short document is padded with its first 4-gram, which adds none.
    back = np.minimum(np.arange(TAIL - GRAM + 1), grams[:, None] - 1)
    starts = ends[scored, None] - GRAM - back
    hashes = np.zeros(starts.shape, np.uint64)
    for offset in range(GRAM):
        hashes = hashes * _MULTIPLIER + tokens[starts + offset].astype(np.uint64)
    hashes.sort()
    distinct = 1 + np.count_nonzero(hashes[:, 1:] != hashes[:, :-1], axis=1)
    shares[scored] = (grams - distinct) / grams
    return shares
