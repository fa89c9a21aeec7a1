"""How well names predict firing, and how well two names or two coders agree."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chiscope.analysis.arrays import Floats, Mask, mean, ratio
from chiscope.analysis.resampling import bootstrap_weights

WEAK_NAME = 0.6
"""A name that scores under this is little better than chance."""


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def balanced_accuracy(fires: Mask, guessed: Mask) -> float:
    """The mean of the shares guessed right among firing windows and among the others."""
    return round((mean(guessed[fires]) + mean(~guessed[~fires])) / 2, 12)  # 0.6 is not 0.59…


def mean_over_concepts(values: Floats | Mask, resamples: int, seed: int) -> Estimate:
    """The mean of those that are known, with a 95% percentile bootstrap interval.

    A gap is a difference within one concept, so resampling gaps keeps its two scores paired.
    """
    known = values[~np.isnan(values)].astype(float)
    if len(known) < 2:
        return Estimate(mean(known), np.nan, np.nan)
    means = bootstrap_weights(len(known), resamples, seed) @ known / len(known)
    return Estimate(known.mean(), *np.percentile(means, [2.5, 97.5]))


def usual_gap(gaps: Floats) -> float:
    """The 95th percentile of signed gaps between names from two samples of the same text."""
    known = gaps[~np.isnan(gaps)]
    return float(np.percentile(known, 95)) if len(known) else np.nan


def cohens_kappa(first: Sequence[str], second: Sequence[str]) -> float:
    """(p_o − p_e) / (1 − p_e), with p_e = Σ over themes of the product of the coders' shares."""
    a, b = np.array(first, str), np.array(second, str)
    expected = sum(mean(a == theme) * mean(b == theme) for theme in set(first))
    return float(ratio(mean(a == b) - expected, 1 - expected))
