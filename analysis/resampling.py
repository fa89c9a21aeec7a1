"""The uncertainty of Δ slope and of excess dispersion, from weight matrices times group sums."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from chiscope.analysis.arrays import Floats, Mask, mean, ratio
from chiscope.analysis.shape import Shape, stand_in_for_zero
from chiscope.store.hashing import generator

MIN_GROUPS = 10
_BLOCK = 1024
"""Concepts per product: few enough that a block of resamples stays in the cache."""


class Resampled(NamedTuple):
    """What resampling one side's groups gives, with the reference fixed."""

    slopes: Floats
    """Per bootstrap resample."""
    var_r: Floats
    """Per bootstrap resample."""
    slope_bias: float
    """The mean bootstrap slope − the sample's own."""
    slope_variance: float
    """(G − 1) · Var(the G leave-one-group-out slopes)."""
    groups: int
    noise: float
    """Var(ln χ_half 1 − ln χ_half 2) / 4, averaged over random splits."""


class DeltaSlope(NamedTuple):
    delta_slope: float
    delta_corrected: float
    delta_low: float
    delta_high: float
    delta_basic_low: float
    delta_basic_high: float


class Excess(NamedTuple):
    excess_sd: float
    excess_low: float
    excess_high: float
    noise: float
    noise_reference: float


def resample(
    reference: Floats, concepts: Mask, resamples: int, splits: int, seed: int, groups: Floats
) -> Resampled:
    """The bootstrap, jackknife and split halves of a [group, concept] matrix of Σ s."""
    count = len(groups)
    bootstrap = bootstrap_weights(count, resamples, seed)
    weights = np.concatenate([np.ones((1, count)), 1 - np.eye(count), bootstrap])
    slopes, var_r = weighted_fits(weights, groups, reference, concepts)
    return Resampled(
        slopes=slopes[1 + count :],
        var_r=var_r[1 + count :],
        slope_bias=float(slopes[1 + count :].mean() - slopes[0]),
        slope_variance=(count - 1) * float(slopes[1 : 1 + count].var()),
        groups=count,
        noise=split_noise(subset_weights(count, 0.5, splits, seed), groups, concepts),
    )


def delta_slope(own: Shape, held_out: Shape, a: Resampled, b: Resampled) -> DeltaSlope:
    """Δ = b_set − b_held-out, and Δc = 2Δ − the mean bootstrap Δ.

    The interval is [min(Δ, Δc) − t·se, max(Δ, Δc) + t·se], with se from both sides' jackknives and
    G_set + G_held-out − 2 degrees of freedom. The basic interval, 2Δ − (q97.5, q2.5) of the
    bootstrap Δ, covers too little on heavy tails.
    """
    delta = own.slope - held_out.slope
    bias = a.slope_bias - b.slope_bias
    t = special.stdtrit(a.groups + b.groups - 2, 0.975)
    margin = t * np.sqrt(a.slope_variance + b.slope_variance)
    # Both sides use the same weights, so each resample is paired with the other side's previous.
    spread = a.slopes - np.roll(b.slopes, 1)
    basic_low, basic_high = delta - bias - np.quantile(spread - spread.mean(), [0.975, 0.025])
    low, high = sorted([delta, delta - bias])
    return DeltaSlope(delta, delta - bias, low - margin, high + margin, basic_low, basic_high)


def excess_dispersion(own: Shape, held_out: Shape, a: Resampled, b: Resampled) -> Excess:
    """sign(e)·√|e| for e = Var(r) − the set's noise − the reference's noise.

    The reference's noise is Var(r_held-out) − held-out's noise. The interval is the signed root of
    e ± 1.96·sd, with sd that of Var(r_set) − Var(r_held-out) over the bootstrap.
    """
    noise_reference = held_out.var_r - b.noise
    excess = own.var_r - a.noise - noise_reference
    margin = 1.96 * np.sqrt(a.var_r.var() + b.var_r.var())
    roots = [np.sign(e) * np.sqrt(abs(e)) for e in (excess, excess - margin, excess + margin)]
    return Excess._make([*roots, a.noise, noise_reference])


def bootstrap_weights(groups: int, resamples: int, seed: int) -> Floats:
    """How often each group is drawn: [resample, group]."""
    draws = generator(seed, "bootstrap").multinomial(groups, [1 / groups] * groups, resamples)
    return draws.astype(np.float32)


def subset_weights(groups: int, share: float, draws: int, seed: int, purpose: str = "") -> Floats:
    """Ones on a random share of the groups, and never on all or none: [draw, group]."""
    kept = np.arange(groups) < np.clip(round(share * groups), 1, max(groups - 1, 1))
    random = generator(seed, f"subsets {purpose}")
    return random.permuted(np.tile(kept, (draws, 1)), axis=1).astype(np.float32)


def weighted_fits(
    weights: Floats, groups: Floats, reference: Floats, concepts: Mask
) -> tuple[Floats, Floats]:
    """The slope and Var(r) of each row of `weights` @ `groups`.

    Neither changes when χ is scaled, so no row is normalised. A sum is raised to at least the whole
    sample's stand-in for zero.
    """
    weights = weights.astype(np.float32)
    totals = groups.sum(axis=0)
    floor = stand_in_for_zero(totals)
    centre = np.log(reference[concepts]).mean()
    # Dividing by the expected sum makes the log r itself, small enough for float32 to add up.
    scale = max(float(totals[concepts].sum()), floor) / reference[concepts].sum()
    sums = np.zeros((3, len(weights)))
    for block in _blocks(concepts):
        inverse = (1 / (scale * reference[block])).astype(np.float32)
        r = weights @ (groups.take(block, axis=1) * inverse)
        np.log(np.maximum(r, floor * inverse, out=r), out=r)
        basis = np.array([np.ones(len(block)), np.log(reference[block]) - centre], np.float32)
        sums[:2] += basis @ r.T
        sums[2] += np.vecdot(r, r)
    mean_r, covariance, mean_square = sums / concepts.sum()
    return 1 + covariance / np.log(reference[concepts]).var(), mean_square - mean_r**2


def split_noise(halves: Floats, groups: Floats, concepts: Mask) -> float:
    """Var(ln χ_half 1 − ln χ_half 2) / 4 over the concepts positive in both: the splits' mean."""
    sums, both_halves = np.zeros((3, len(halves))), np.concatenate([halves, 1 - halves])
    for block in _blocks(concepts):
        first, second = np.split(both_halves @ groups.take(block, axis=1), 2)
        both = np.minimum(first, second) > 0
        gap = np.log(np.divide(first, second, out=np.ones_like(first), where=both))
        sums += [both.sum(axis=1), gap.sum(axis=1), np.vecdot(gap, gap)]
    return mean(ratio(sums[2], sums[0]) - ratio(sums[1], sums[0]) ** 2) / 4


def _blocks(concepts: Mask) -> Iterator[np.ndarray]:
    indices = np.flatnonzero(concepts)
    for start in range(0, len(indices), _BLOCK):
        yield indices[start : start + _BLOCK]
