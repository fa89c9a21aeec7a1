"""Two corpora compared on all of their documents, with no count matching."""

from typing import NamedTuple

import numpy as np

from chiscope.analysis.arrays import Floats, Ints, Mask, mean, ratio
from chiscope.analysis.coverage import MIDDLE, OVER, UNCLASSED, UNDER, Coverage, log_ratio
from chiscope.analysis.shape import spearman
from chiscope.analysis.tokens import TOKEN_TYPES
from chiscope.store.hashing import generator

STATUSES = ("too_rare", "only_set", "only_reference", "compared")
COMPARED = 3


class Contrast(NamedTuple):
    r: Floats
    status: Ints
    """Each concept's place in `STATUSES`."""
    classes: Ints
    r_p10: float
    r_p90: float


class NoiseFloor(NamedTuple):
    """Over the concepts that both halves compare."""

    halves_compared: int
    halves_spearman: float
    halves_same_class: float


class TypeShares(NamedTuple):
    """Per token type."""

    concepts: Ints
    share: Floats
    share_low: Floats
    share_high: Floats


def contrast(own: Coverage, reference: Coverage, min_firing: float) -> Contrast:
    """A concept is compared if its firing rate reaches 40 / min(n_A, n_B) on both sides.

    Among those, under is r at or below the 10th percentile, and over at or above the 90th.
    """
    smaller = min(own.documents, reference.documents)
    in_own, in_reference = (
        (side.firing * smaller >= min_firing * side.documents) & (side.firing > 0)
        for side in (own, reference)
    )
    r, compared = log_ratio(own.chi, reference.chi), in_own & in_reference
    low, high = np.percentile(r[compared], [10, 90]) if compared.any() else (np.nan, np.nan)
    classes = np.select([~compared, r <= low, r >= high], [UNCLASSED, UNDER, OVER], MIDDLE)
    return Contrast(r, in_own + 2 * in_reference, classes, low, high)


def noise_floor(first: Contrast, second: Contrast) -> NoiseFloor:
    """How well the contrasts of two disjoint halves agree: Spearman ρ of r, and equal classes."""
    both = (first.status == COMPARED) & (second.status == COMPARED)
    same_class = mean(first.classes[both] == second.classes[both])
    return NoiseFloor(int(both.sum()), spearman(first.r[both], second.r[both]), same_class)


def concept_types(own: Ints, reference: Ints) -> Ints:
    """Each concept's most common peak type, from [type, concept] counts; −1 if it never fires.

    The two corpora weigh equally, whatever their sizes.
    """
    shares = sum(counts / np.maximum(counts.sum(axis=0), 1) for counts in (own, reference))
    return np.where(np.any(shares, axis=0), np.argmax(shares, axis=0), -1)


def type_shares(types: Ints, members: Mask, resamples: int, seed: int) -> TypeShares:
    """Each type's share of a class, with a 95% percentile bootstrap interval over concepts."""
    counts = np.bincount(types[members], minlength=len(TOKEN_TYPES))
    total = counts.sum()
    draws = generator(seed, "peak types").multinomial(total, counts / total, resamples)
    low, high = np.percentile(draws / total, [2.5, 97.5], axis=0)
    return TypeShares(counts, ratio(counts, total), low, high)
