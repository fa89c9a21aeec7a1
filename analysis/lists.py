"""The lists of concepts that a reader looks at, and the rules that fill them."""

from typing import NamedTuple

import numpy as np

from chiscope.analysis.arrays import Floats, Ints, Mask, highest, lowest
from chiscope.analysis.coverage import CLASSES, classes_of, log_ratio, missing
from chiscope.analysis.shifts import Shifts
from chiscope.configs.analysis import Analysis
from chiscope.store.hashing import uniform

_CONTROL_RANKS, _CONTROL_R, CONTROL_FIRING = 500, 0.1, 90


class Ranking(NamedTuple):
    """What χ and firing counts alone decide, and so what a noise rerun can redo."""

    r: Floats
    classes: Ints
    pools: dict[str, Mask]
    """By the name of a random list: the concepts that it is drawn from."""
    lists: dict[str, Ints]
    candidates: dict[str, Mask]
    """By the name of a ranked list: the concepts that pass its filter."""


def rank(
    chi: Floats, reference: Floats, frequent: Mask, frequent_reference: Mask, settings: Analysis
) -> Ranking:
    """Classes and lists. A concept is frequent on a side if it fires in 50 documents there."""
    floor, count = np.exp(settings.log_chi_floor), settings.extreme_concepts
    r = log_ratio(chi, reference)
    classes = classes_of(r, reference >= floor)
    ranked, both = reference >= floor, frequent & frequent_reference
    lost, new = missing(chi, reference, floor), missing(reference, chi, floor)
    pools = {f"random_{name}": classes == index for index, name in enumerate(CLASSES)}
    pools |= {"missing_from_set_random": lost, "missing_from_reference_random": new}
    gain, top = chi - reference, settings.top_concepts
    rules = {
        "extreme_over": (highest, r, ranked, count),
        "extreme_under": (lowest, r, ranked, count),
        "extreme_over_filtered": (highest, r, ranked & both, count),
        "extreme_under_filtered": (lowest, r, ranked & both, count),
        "missing_from_set_extreme": (lowest, r, lost, count),
        "missing_from_set_filtered": (lowest, r, lost & frequent_reference, count),
        "missing_from_reference_extreme": (highest, r, new, count),
        "missing_from_reference_filtered": (highest, r, new & frequent, count),
        "mass_gain": (highest, gain, gain > 0, top),
        "mass_loss": (lowest, gain, gain < 0, top),
    }
    lists = {name: end(by, among, length) for name, (end, by, among, length) in rules.items()}
    candidates = {name: among for name, (_, _, among, _) in rules.items()}
    return Ranking(r, classes, pools, lists | coverage_lists(chi, settings), candidates)


def coverage_lists(chi: Floats, settings: Analysis) -> dict[str, Ints]:
    """The 10 concepts of the highest χ, and the 10 of the lowest χ that reaches e⁻⁵."""
    return {
        "most_covered": highest(chi, chi > 0, settings.top_concepts),
        "least_covered": lowest(chi, chi >= np.exp(settings.log_chi_floor), settings.top_concepts),
    }


def moved_lists(shifts: Shifts, settings: Analysis) -> dict[str, Ints]:
    """Concepts with q < 0.05, ranked by the end of r's interval that is nearer to the median r."""
    over, under = shifts.moved(settings.false_discovery_rate)
    return {
        "moved_over": highest(shifts.low, over, settings.extreme_concepts),
        "moved_under": lowest(shifts.high, under, settings.extreme_concepts),
    }


def draw(pool: Mask, count: int, seed: int, purpose: str) -> Ints:
    """A uniform sample. One concept more or less in the pool changes at most one entry."""
    return lowest(uniform(np.arange(len(pool), dtype=np.uint64), seed, purpose), pool, count)


def controls(
    ranking: Ranking, reference: Floats, candidates: Mask, count: int, seed: int
) -> dict[int, int]:
    """Each control's mover. A control has |r| ≤ 0.1 and is within 500 reference ranks of it."""
    movers = np.zeros_like(candidates)
    movers[ranking.lists["mass_gain"]] = movers[ranking.lists["mass_loss"]] = True
    place = np.argsort(np.argsort(-reference, kind="stable"))
    free = candidates & ~movers & (np.abs(ranking.r) <= _CONTROL_R)
    chosen: dict[int, int] = {}
    for mover in draw(movers, len(movers), seed, "movers"):
        near = free & (np.abs(place - place[mover]) <= _CONTROL_RANKS)
        if len(chosen) < count and near.any():
            (control,) = draw(near, 1, seed, f"control of {mover}")
            chosen[int(control)], free[control] = int(mover), False
    return chosen
