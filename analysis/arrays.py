"""Array types, and the few operations on them that every statistic shares."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]


def ratio(numerator: Any, denominator: Any) -> Floats:
    """The quotient, with x/0 = ±∞ and 0/0 = NaN, which a table stores as null."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.asarray(np.divide(numerator, denominator))


def lowest(values: Floats, eligible: Mask, count: int) -> Ints:
    """The eligible indices of the lowest values, in ascending order, with ties by index."""
    indices = np.flatnonzero(eligible)
    values = values[indices]
    if 0 < count < len(indices):
        near = values <= np.partition(values, count - 1)[count - 1]
        indices, values = indices[near], values[near]
    return indices[np.argsort(values, kind="stable")[:count]]


def highest(values: Floats, eligible: Mask, count: int) -> Ints:
    """The eligible indices of the highest values, in descending order, with ties by index."""
    return lowest(-values, eligible, count)


def median(values: Floats | Ints) -> float:
    """The median of the values that are not NaN, or NaN if there is none."""
    known = values[~np.isnan(values)]
    with np.errstate(invalid="ignore"):  # midway between −∞ and +∞
        return float(np.median(known)) if len(known) else np.nan


def mean(values: Floats | Mask) -> float:
    """The mean of the values that are not NaN, or NaN if there is none."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan
