"""How a set's χ lies against the reference's, over the slope concepts."""

from typing import NamedTuple

import numpy as np

from chiscope.analysis.arrays import Floats, Mask, ratio
from chiscope.analysis.coverage import Coverage
from chiscope.configs.analysis import Analysis

MIN_SLOPE_CONCEPTS = 10


class Shape(NamedTuple):
    """With x = ln χ_reference, y = ln χ_set and r = y − x. Variances are population variances."""

    slope: float
    """b: the least-squares slope of y on x."""
    d_pair: float
    """Mean r²."""
    d_marg: float
    """Mean (sorted y − sorted x)²."""
    shape_share: float
    """D_marg / D_pair."""
    shuffle_share: float
    """1 − D_marg / D_pair."""
    spearman: float
    var_r: float
    trend_share: float
    """(b − 1)² Var(x) / Var(r)."""
    shift: float
    """Median r."""
    stretch: float
    """sd(y) / sd(x)."""


def slope_concepts(reference: Coverage, matched: int, settings: Analysis) -> Mask:
    """χ_reference ≥ e⁻⁵, and firing in at least 40 · n_reference / n_matched of its documents."""
    frequent = reference.firing * matched >= settings.min_firing * reference.documents
    return np.asarray(frequent & (reference.chi >= np.exp(settings.log_chi_floor)))


def has_slope(reference: Floats, concepts: Mask) -> bool:
    """Whether there are enough slope concepts, and they differ in the reference."""
    return bool(concepts.sum() >= MIN_SLOPE_CONCEPTS and np.ptp(reference[concepts]) > 0)


def stand_in_for_zero(values: Floats) -> float:
    """Half the smallest positive value in the whole dictionary."""
    positive = values[values > 0]
    return float(positive.min()) / 2 if len(positive) else 1.0


def logs_of(chi: Floats, reference: Floats, concepts: Mask) -> tuple[Floats, Floats]:
    """x and y, with a χ_set of 0 replaced by half the set's smallest positive χ."""
    return np.log(reference[concepts]), np.log(np.maximum(chi[concepts], stand_in_for_zero(chi)))


def shape_of(x: Floats, y: Floats) -> Shape:
    """Every statistic that needs no resampling."""
    r = y - x
    slope = np.mean((x - x.mean()) * y) / x.var()
    d_pair, d_marg = np.mean(r**2), np.mean((np.sort(y) - np.sort(x)) ** 2)
    return Shape(
        slope=float(slope),
        d_pair=float(d_pair),
        d_marg=float(d_marg),
        shape_share=float(ratio(d_marg, d_pair)),
        shuffle_share=1 - float(ratio(d_marg, d_pair)),
        spearman=spearman(x, y),
        var_r=float(r.var()),
        trend_share=float(ratio((slope - 1) ** 2 * x.var(), r.var())),
        shift=float(np.median(r)),
        stretch=float(y.std() / x.std()),
    )


def spearman(x: Floats, y: Floats) -> float:
    """The correlation of ranks, with ties given their mean rank. NaN if a side is constant."""
    a, b = _centred_ranks(x), _centred_ranks(y)
    return float(ratio(np.sum(a * b), np.sqrt(np.sum(a * a) * np.sum(b * b))))


def _centred_ranks(values: Floats) -> Floats:
    _, place, ties = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray(np.cumsum(ties) - (ties + len(values)) / 2)[place]
