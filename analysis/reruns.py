"""The noise rerun: how classes and lists hold up when a fifth of the documents is dropped."""

from typing import NamedTuple

import numpy as np

from chiscope.analysis.arrays import Floats, Ints, Mask, ratio
from chiscope.analysis.coverage import UNCLASSED, chi_of
from chiscope.analysis.lists import Ranking, coverage_lists, rank
from chiscope.analysis.resampling import subset_weights
from chiscope.configs.analysis import Analysis


class Reruns(NamedTuple):
    """One side in every rerun: [rerun, concept]."""

    chi: Floats
    frequent: Mask
    """Whether the concept reaches the lists' firing floor, scaled by the kept share."""


class Stability(NamedTuple):
    rerun_sd: Floats
    """Per concept: the sd of r over the reruns in which it is finite."""
    class_stays: Floats
    """Per concept: the share of reruns in which it keeps its class."""
    list_stays: dict[str, Floats]
    """By list, per concept: the share of reruns in which it is on the list, or in its pool."""


Draws = tuple[float, int, int, str]
"""The share of groups that a rerun keeps, the number of reruns, the seed and the set."""


def rerun_chi(draws: Draws, sums: Floats) -> tuple[Floats]:
    """From [group, concept] sums of s."""
    return (chi_of(subset_weights(len(sums), *draws) @ sums),)


def rerun_frequent(draws: Draws, floor: int, firings: Ints) -> tuple[Mask]:
    """From [group, concept] counts of firing documents."""
    return (subset_weights(len(firings), *draws) @ firings.astype(np.float32) >= floor * draws[0],)


def stability_of(ranking: Ranking, own: Reruns, reference: Reruns, settings: Analysis) -> Stability:
    """Redoes the cutoff, classes and lists in each rerun, and compares them with `ranking`."""
    count, width = own.chi.shape
    centre = np.where(np.isfinite(ranking.r), ranking.r, 0)
    finite, gaps, squares, same_class = np.zeros((4, width))
    stays = {name: np.zeros(width) for name in (*ranking.pools, *ranking.lists)}
    for i in range(count):
        rerun = rank(own.chi[i], reference.chi[i], own.frequent[i], reference.frequent[i], settings)
        is_finite = np.isfinite(rerun.r)
        gap = np.where(is_finite, rerun.r - centre, 0)
        finite += is_finite
        gaps += gap
        squares += gap**2
        same_class += rerun.classes == ranking.classes
        for name, pool in rerun.pools.items():
            stays[name] += pool
        for name, concepts in rerun.lists.items():
            stays[name][concepts] += 1
    variance = np.maximum(ratio(squares, finite) - ratio(gaps, finite) ** 2, 0)
    return Stability(
        rerun_sd=np.where(finite > 1, np.sqrt(variance), np.nan),
        class_stays=np.where(ranking.classes == UNCLASSED, np.nan, same_class / count),
        list_stays={name: kept / count for name, kept in stays.items()},
    )


def coverage_stays(reruns: Reruns, settings: Analysis) -> dict[str, Floats]:
    """`list_stays` for the lists that one side fills alone."""
    count, width = reruns.chi.shape
    lists = [coverage_lists(chi, settings) for chi in reruns.chi]
    entries = {name: np.concatenate([rerun[name] for rerun in lists]) for name in lists[0]}
    return {name: np.bincount(found, minlength=width) / count for name, found in entries.items()}
