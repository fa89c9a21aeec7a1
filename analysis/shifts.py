"""Whether a concept moved: an effective-count test of r, with its interval and q value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from chiscope.analysis.arrays import Floats, Mask, median, ratio
from chiscope.analysis.coverage import chi_of, log_ratio

MIN_FIRING_UNITS = 10
_TAIL = 0.025


class Moments(NamedTuple):
    """One side's sums over its units u, where t_u = Σ_c s(c, u)."""

    total: Floats
    """S = Σ s."""
    cross: Floats
    """Σ s·t."""
    square: Floats
    """Σ s²."""
    firing_units: Floats
    """F."""
    firing_documents: Floats
    units: int


class Shifts(NamedTuple):
    """Per concept, with NaN where a figure does not exist."""

    r: Floats
    low: Floats
    high: Floats
    p: Floats
    q: Floats
    median_r: float

    def moved(self, rate: float) -> tuple[Mask, Mask]:
        """The discoveries above the median r, and those below it."""
        found = self.q < rate
        return found & (self.r > self.median_r), found & (self.r < self.median_r)


class _Side(NamedTuple):
    total: Floats
    exposure: float
    weight: Floats
    """w: the activation that counts as one event."""
    cautious_weight: Floats
    """w⁺: at least what the other side's w suggests."""


def moments_of(units: Floats, firing_documents: Floats) -> Moments:
    """The moments of a [unit, concept] matrix of s."""
    square = np.einsum("uc,uc->c", units, units, dtype=np.float64)
    cross = np.einsum("u,uc->c", units.sum(axis=1, dtype=np.float64), units)
    firing = np.count_nonzero(units, axis=0).astype(np.float64)
    total = units.sum(axis=0, dtype=np.float64)
    return Moments(total, cross, square, firing, firing_documents, len(units))


def weighted_moments(parts: Sequence[Moments], weights: Sequence[float]) -> Moments:
    """The moments of parts that share no unit, with each part's s multiplied by its weight."""
    w, used = np.array(weights), np.sign(weights)
    factors = (w, w**2, w**2, used, used, used)
    sums = zip(*parts, strict=True)
    return Moments._make(factor @ np.array(s) for factor, s in zip(factors, sums, strict=True))


def event_weight(side: Moments) -> Floats:
    """w = V/S, or 0 where S = 0, with m = S/T and V = n/(n − 1) · Σ_u (s − m·t)²."""
    share = ratio(side.total, side.total.sum())
    squares = side.square - 2 * share * side.cross + share**2 * side.cross.sum()
    # The sums come from float32 products, so a difference this small is rounding.
    squares = np.maximum(squares, 1e-6 * side.square)
    variance = squares * side.units / max(side.units - 1, 1)
    return np.where(side.total > 0, ratio(variance, side.total), 0)


def shifts_of(own: Moments, reference: Moments) -> Shifts:
    """Treats S/w as a Poisson count with exposure T/w, and compares the two sides' rates.

    With H the side of the larger share and L the other, k = S/w and E = T/w, and w⁺ for w on L:

        p = min(1, 2·I(E_H / (E_H + E_L); k_H + ½, k_L + ½))

    λ, which carries w from one side to the other, and the median r come from the concepts with
    F ≥ 10 on both sides. p tests r against that median, because χ is a share: when a few dense
    concepts rise, all others fall. q is Benjamini–Hochberg over concepts with F_A + F_B ≥ 10.
    """
    r = log_ratio(chi_of(own.total), chi_of(reference.total))
    anchors = np.minimum(own.firing_units, reference.firing_units) >= MIN_FIRING_UNITS
    if not anchors.any():
        unknown = np.full_like(r, np.nan)
        return Shifts(r, unknown, unknown, unknown, unknown, np.nan)
    w_own, w_reference = event_weight(own), event_weight(reference)
    scale, median_r = median(w_own[anchors] / w_reference[anchors]), median(r[anchors])
    a = _Side(own.total, own.total.sum(), w_own, np.maximum(w_own, scale * w_reference))
    b = _Side(
        reference.total, reference.total.sum(), w_reference, np.maximum(w_reference, w_own / scale)
    )
    centred = a._replace(exposure=a.exposure * np.exp(median_r))
    tested = own.firing_units + reference.firing_units >= MIN_FIRING_UNITS
    p = np.full_like(r, np.nan)
    for higher, lower, where in ((centred, b, r >= median_r), (b, centred, r < median_r)):
        k_higher, k_lower, odds = _counts(higher, lower, tested & where)
        p[tested & where] = np.minimum(1, 2 * special.betainc(k_higher, k_lower, odds / (1 + odds)))
    return Shifts(r, _lower_bound(a, b), -_lower_bound(b, a), p, benjamini_hochberg(p), median_r)


def benjamini_hochberg(p: Floats) -> Floats:
    """q_(i) = min over j ≥ i of n·p_(j)/j, among the n values that are not NaN."""
    q = np.full_like(p, np.nan)
    order = np.argsort(p)[: np.count_nonzero(~np.isnan(p))]
    scaled = p[order] * len(order) / np.arange(1, len(order) + 1)
    q[order] = np.minimum.accumulate(scaled[::-1])[::-1]
    return q


def _counts(higher: _Side, lower: _Side, where: Mask) -> tuple[Floats, Floats, Floats]:
    """k_H + ½, k_L + ½ and E_H/E_L."""
    w_higher, w_lower = higher.weight[where], lower.cautious_weight[where]
    odds = higher.exposure / lower.exposure * w_lower / w_higher
    return higher.total[where] / w_higher + 0.5, lower.total[where] / w_lower + 0.5, odds


def _lower_bound(higher: _Side, lower: _Side) -> Floats:
    """logit(I⁻¹(0.025; k_H + ½, k_L + ½)) − ln(E_H/E_L), or −∞ where H never fires."""
    bound = np.where(lower.total > 0, -np.inf, np.nan)
    fires = higher.total > 0
    k_higher, k_lower, odds = _counts(higher, lower, fires)
    bound[fires] = special.logit(special.betaincinv(k_higher, k_lower, _TAIL)) - np.log(odds)
    return bound
