"""The numbers behind the rank curves, the ratio panel and the histograms."""

from typing import NamedTuple

import numpy as np

from chiscope.analysis.arrays import Floats, Ints, median
from chiscope.analysis.coverage import log_ratio

_BINS = 80


class RankCurve(NamedTuple):
    """Per bin of ranks, which count from 1."""

    first_rank: Ints
    last_rank: Ints
    chi_p10: Floats
    chi_median: Floats
    chi_p90: Floats


class RatioCurve(NamedTuple):
    """Medians per bin of ranks, which count from 1."""

    first_rank: Ints
    last_rank: Ints
    chi_reference: Floats
    chi: Floats
    r: Floats


class Histogram(NamedTuple):
    low: Floats
    high: Floats
    concepts: Ints


def rank_curve(chi: Floats, order: Ints, ranks: int) -> RankCurve:
    """The median and the 10th and 90th percentile of χ, per bin of concepts in reference order."""
    bins = np.split(chi[order], range(ranks, len(order), ranks))
    percentiles = np.array([np.percentile(values, [10, 50, 90]) for values in bins])
    return RankCurve(*_spans(bins), *percentiles.T)


def ratio_curve(chi: Floats, reference: Floats, order: Ints, count: int) -> RatioCurve:
    """Median r and χ in equal bins of the given concepts."""
    bins = np.array_split(order, min(count, len(order)))
    columns = (reference, chi, log_ratio(chi, reference))
    medians = [np.array([median(column[concepts]) for concepts in bins]) for column in columns]
    return RatioCurve(*_spans(bins), *medians)


def histograms(series: dict[str, Floats]) -> dict[str, Histogram]:
    """Counts in 80 equal bins that all of the series share."""
    edges = np.histogram_bin_edges(np.concatenate(list(series.values())), _BINS)
    return {
        name: Histogram(
            edges[:-1], edges[1:], np.histogram(values, _BINS, (edges[0], edges[-1]))[0]
        )
        for name, values in series.items()
    }


def _spans(bins: list[Floats] | list[Ints]) -> tuple[Ints, Ints]:
    sizes = np.array([len(members) for members in bins])
    return np.cumsum(sizes) - sizes + 1, np.cumsum(sizes)
