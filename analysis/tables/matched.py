"""The results at matched counts: the summary of each view and window, curves and histograms."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from chiscope.analysis.arrays import Floats, Mask
from chiscope.analysis.coverage import Coverage, chi_of, missing
from chiscope.analysis.curves import histograms, rank_curve, ratio_curve
from chiscope.analysis.documents import window_names
from chiscope.analysis.measures import Measured
from chiscope.analysis.resampling import MIN_GROUPS, delta_slope, excess_dispersion
from chiscope.analysis.schemas import Tables
from chiscope.analysis.shape import (
    MIN_SLOPE_CONCEPTS,
    Shape,
    has_slope,
    logs_of,
    shape_of,
    slope_concepts,
)
from chiscope.analysis.views import ALL, VIEWS, Matched, Plan
from chiscope.configs.analysis import Analysis
from chiscope.store.dictionaries import StoredDictionary

Row = dict[str, Any]

_FEW_CONCEPTS = f"It needs {MIN_SLOPE_CONCEPTS} concepts that fire often enough in the reference."
_FEW_UNITS = f"It needs {MIN_GROUPS} independent documents or clusters on both sides."


@dataclass
class Comparison:
    """One set beside held-out, against the reference."""

    own: Measured
    held_out: Measured | None
    reference: Measured
    settings: Analysis

    def add(
        self, tables: Tables, plan: Plan, shifts: dict[str, Row], dictionary: StoredDictionary
    ) -> None:
        """`shifts` has, by view, the figures that come from the per-concept results."""
        name, reference = self.own.documents.name, self.reference.coverage
        for view in VIEWS:
            row, gap = shifts.get(view, {}), plan.too_small.get(view)
            if not gap:
                figures, gap = self._summary(plan.matched[view])
                row = row | figures
            if row:
                tables.add("summary", row, set=name, view=view)
            if gap:
                tables.omit(name, f"Δ slope and dispersion in view {view}", gap)
        if ALL in plan.matched:
            self._add_curves(tables, "all", plan.matched[ALL][0], reference)
        for index, window in enumerate(window_names(dictionary)):
            if index not in plan.windows:
                tables.omit(name, f"curves in window {window}", plan.too_small[index])
                continue
            pair, inside = plan.windows[index], self.reference.windows[index]
            tables.add("windows", self._shapes([pair], inside)[0], set=name, window=window)
            self._add_curves(tables, window, pair, inside)

    def _chi(self, pair: Matched) -> tuple[Floats, Floats]:
        assert self.held_out
        return chi_of(self.own.totals[pair.own]), chi_of(self.held_out.totals[pair.held_out])

    def _concepts(self, pair: Matched, reference: Coverage) -> Mask:
        return slope_concepts(reference, pair.own.documents, self.settings)

    def _shapes(self, draws: list[Matched], reference: Coverage) -> tuple[Row, list[Shape]]:
        """The figures that need no resampling, and both sides' shapes, as means over the draws."""
        concepts = self._concepts(draws[0], reference)
        row: Row = {"documents": draws[0].own.documents, "slope_concepts": concepts.sum()}
        if not has_slope(reference.chi, concepts):
            return row, []
        shapes = [
            [shape_of(*logs_of(chi, reference.chi, concepts)) for chi in self._chi(pair)]
            for pair in draws
        ]
        own, held_out = map(Shape._make, np.mean(shapes, axis=0))
        return row | own._asdict() | {"delta_slope": own.slope - held_out.slope}, [own, held_out]

    def _summary(self, draws: list[Matched]) -> tuple[Row, str | None]:
        """A view's figures, and why some are absent. Only the first draw is resampled."""
        assert self.held_out
        reference, floor = self.reference.coverage, np.exp(self.settings.log_chi_floor)
        row, shapes = self._shapes(draws, reference)
        for suffix, chi in zip(("", "_held_out"), self._chi(draws[0]), strict=True):
            row[f"missing_from_set{suffix}"] = missing(chi, reference.chi, floor).sum()
            row[f"missing_from_reference{suffix}"] = missing(reference.chi, chi, floor).sum()
            row[f"silent{suffix}"] = np.count_nonzero(chi == 0)
        if not shapes:
            return row, _FEW_CONCEPTS
        a, b = self.own.resampled.get(draws[0].own), self.held_out.resampled.get(draws[0].held_out)
        if not a or not b:
            return row, _FEW_UNITS
        for statistic in (delta_slope, excess_dispersion):
            row |= statistic(shapes[0], shapes[1], a, b)._asdict()
        return row, None

    def _add_curves(self, tables: Tables, window: str, pair: Matched, reference: Coverage) -> None:
        """Concepts keep their whole-document order in every window."""
        keys, settings = {"set": self.own.documents.name, "window": window}, self.settings
        order = np.argsort(-self.reference.coverage.chi, kind="stable")
        compared = dict(zip(("set", "held_out"), self._chi(pair), strict=True))
        every = compared | {"reference": reference.chi}
        for series, chi in every.items():
            curve = rank_curve(chi, order, settings.curve_ranks)
            tables.add("rank_curves", keys | curve._asdict(), series=series)
        values = {
            "chi": every,
            "log10_chi": {series: np.log10(chi[chi > 0]) for series, chi in every.items()},
        }
        concepts = self._concepts(pair, reference)
        if has_slope(reference.chi, concepts):
            for series, chi in compared.items():
                ratios = ratio_curve(
                    chi, reference.chi, order[concepts[order]], settings.ratio_bins
                )
                tables.add("ratio_curves", keys | ratios._asdict(), series=series)
            values |= _over_slope_concepts(compared, reference.chi, concepts)
        for quantity, by_series in values.items():
            for series, counts in histograms(by_series).items():
                tables.add("histograms", keys | counts._asdict(), series=series, quantity=quantity)


def _over_slope_concepts(
    compared: dict[str, Floats], reference: Floats, concepts: Mask
) -> dict[str, dict[str, Floats]]:
    """r; and log₁₀ χ as it is, shifted by the median r, and also rescaled to the reference's sd."""
    logs = {series: logs_of(chi, reference, concepts) for series, chi in compared.items()}
    x, y = logs["set"]
    shifted = y - np.median(y - x)
    rescaled = shifted.mean() + (shifted - shifted.mean()) * x.std() / (y.std() or 1)
    forms = {"reference": x, "set": y, "shifted": shifted, "rescaled": rescaled}
    return {
        "r": {series: own - x for series, (_, own) in logs.items()},
        "log10_chi_slope": {series: values / np.log(10) for series, values in forms.items()},
    }
