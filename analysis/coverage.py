"""χ, its log ratio r, and the classes into which r sorts concepts."""

from typing import NamedTuple

import numpy as np

from chiscope.analysis.arrays import Floats, Ints, Mask, highest, lowest, ratio

CLASSES = ("under", "middle", "over")
UNDER, MIDDLE, OVER = range(3)
UNCLASSED = -1


class Coverage(NamedTuple):
    """What some documents cover."""

    chi: Floats
    firing: Floats
    """Per concept: the documents in which it fires."""
    documents: int


def chi_of(totals: Floats) -> Floats:
    """χ(c) = Σ_d s(c, d), over the mean of that sum across the dictionary (the last axis).

    Where nothing fires at all, χ is 0.
    """
    average = totals.mean(axis=-1, keepdims=True)
    return np.divide(totals, np.where(average > 0, average, 1))


def log_ratio(chi: Floats, reference: Floats) -> Floats:
    """r = ln χ − ln χ_reference: −∞ or +∞ where one side is 0, and NaN where both are."""
    with np.errstate(divide="ignore"):
        return np.log(ratio(chi, reference))


def classes_of(r: Floats, ranked: Mask) -> Ints:
    """Of n ranked concepts, the ⌊n/10⌋ with the lowest r are under and the highest over."""
    classes = np.where(ranked, MIDDLE, UNCLASSED)
    tenth = int(ranked.sum()) // 10
    classes[lowest(r, ranked, tenth)] = UNDER
    classes[highest(r, classes == MIDDLE, tenth)] = OVER
    return classes


def missing(absent_side: Floats, present_side: Floats, floor: float) -> Mask:
    """Concepts whose χ is under the floor on one side and reaches it on the other."""
    return (absent_side < floor) & (present_side >= floor)
