"""The per-concept results of a set against the reference: r and its test, families and lists."""

from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chiscope.analysis.arrays import Floats, Ints, Mask, mean, median, ratio
from chiscope.analysis.coverage import CLASSES, chi_of, classes_of
from chiscope.analysis.lists import (
    CONTROL_FIRING,
    Ranking,
    controls,
    coverage_lists,
    draw,
    moved_lists,
    rank,
)
from chiscope.analysis.measures import Measured
from chiscope.analysis.reruns import coverage_stays, stability_of
from chiscope.analysis.schemas import Tables, named
from chiscope.analysis.selections import Selection
from chiscope.analysis.shape import slope_concepts
from chiscope.analysis.shifts import MIN_FIRING_UNITS, Shifts, shifts_of
from chiscope.analysis.views import ALL, Plan, Sides
from chiscope.configs.study import Study

Columns = dict[str, Any]
"""Values for every concept."""


def garbled_part(plan: Plan, garbled: Mask) -> Selection:
    listed = plan.sides[ALL].own
    return Selection.of(listed.set, listed.weights * garbled)


class PerConcept:
    """Fills `concepts`, `families`, `lists` and `list_summary`, a set at a time."""

    def __init__(
        self,
        tables: Tables,
        study: Study,
        reference: Measured,
        held_out: Measured | None,
        family: Ints,
    ) -> None:
        self.tables, self.settings, self.seed = tables, study.analysis, study.seed
        self.reference, self.held_out, self.family = reference, held_out, family
        self._reference_at = cache(reference.at_lengths)
        chi, firing, _ = reference.coverage
        columns = {"chi": chi, "firing_documents": firing}
        stays = coverage_stays(reference.reruns, self.settings)
        for title, entries in (coverage_lists(chi, self.settings) | _silent(chi)).items():
            self._add_list(study.reference, title, entries, columns, stays.get(title))

    def add(self, own: Measured, plan: Plan, garbled: Mask) -> dict[str, Columns]:
        """Returns each view's figures for the summary."""
        name, settings = own.documents.name, self.settings
        summary, compare = {}, cache(lambda sides: self._compare(own, sides))
        for view, sides in plan.sides.items():
            shifts, columns = compare(sides)
            if view == ALL:
                flagged = own.totals[garbled_part(plan, garbled)]
                share = np.minimum(ratio(flagged, own.totals[sides.own]), 1)
                known = self.held_out and not np.isnan(self.held_out.documents.nll).all()
                columns = columns | {"garbled_share": share if known else share * np.nan}
                columns = self._add_lists(own, plan, shifts, columns)
            self.tables.add(
                "concepts", columns, set=name, view=view, concept=np.arange(len(shifts.r))
            )
            over, under = shifts.moved(settings.false_discovery_rate)
            summary[view] = {"ranked": len(shifts.r) - columns["class"].null_count}
            if np.isnan(shifts.median_r):
                reason = (
                    f"No concept fires in {MIN_FIRING_UNITS} independent documents on both sides."
                )
                self.tables.omit(name, f"intervals and q of r in view {view}", reason)
            else:
                summary[view] |= {"moved_over": over.sum(), "moved_under": under.sum()}
                summary[view] |= {"median_r": shifts.median_r}
        self._add_families(own, plan.sides[ALL].own)
        return summary

    def _compare(self, own: Measured, sides: Sides) -> tuple[Shifts, Columns]:
        moments, reference = own.moments[sides.own], self._reference_at(sides.reference_lengths)
        shifts, chi_reference = shifts_of(moments, reference), chi_of(reference.total)
        classes = classes_of(shifts.r, chi_reference >= np.exp(self.settings.log_chi_floor))
        return shifts, _tested(shifts) | {
            "chi": chi_of(moments.total),
            "chi_reference": chi_reference,
            "class": named(classes, CLASSES),
            "firing_documents": own.moments[sides.counted].firing_documents,
            "firing_documents_reference": reference.firing_documents,
        }

    def _add_families(self, own: Measured, listed: Selection) -> None:
        shifts = shifts_of(own.families, self.reference.families)
        over, under = shifts.moved(self.settings.false_discovery_rate)
        self.tables.add(
            "families",
            _tested(shifts),
            set=listed.set,
            family=np.arange(len(shifts.r)),
            concepts=np.bincount(self.family),
            chi=np.bincount(self.family, chi_of(own.totals[listed])),
            chi_reference=np.bincount(self.family, self.reference.coverage.chi),
            moved=named(over + 2 * under - 1, ("over", "under")),
        )

    def _add_lists(self, own: Measured, plan: Plan, shifts: Shifts, columns: Columns) -> Columns:
        """Returns the columns, with those of the noise rerun."""
        name, settings = own.documents.name, self.settings
        chi, firing = columns["chi"], columns["firing_documents"]
        frequent = (
            fired >= settings.extreme_firing
            for fired in (firing, columns["firing_documents_reference"])
        )
        ranking = rank(chi, columns["chi_reference"], next(frequent), next(frequent), settings)
        stability = stability_of(ranking, own.reruns, self.reference.reruns, settings)
        columns = columns | {"rerun_sd": stability.rerun_sd}
        over, under = shifts.moved(settings.false_discovery_rate)
        pools = ranking.pools | ranking.candidates | {"moved_over": over, "moved_under": under}
        lists = moved_lists(shifts, settings) | ranking.lists
        for title, pool in ranking.pools.items():
            lists[title] = draw(pool, settings.random_concepts, self.seed, f"{name} {title}")
        for title, entries in lists.items():
            stays = stability.list_stays.get(title)
            self._add_list(name, title, entries, columns, stays, pools.get(title))
        for title, entries in _silent(chi).items():
            self._add_list(name, title, entries, columns | {"fires_outside": firing > 0})
        movers = self._controls(plan, ranking, firing)
        control_of = np.zeros(len(chi), int)
        control_of[list(movers)] = list(movers.values())
        entries = np.array(list(movers), int)
        self._add_list(name, "controls", entries, columns | {"control_of": control_of})
        self._add_list_summary(name, "all_firing", np.flatnonzero(chi > 0), columns, None, None)
        return columns | {"stays": stability.class_stays}

    def _controls(self, plan: Plan, ranking: Ranking, firing: Floats) -> dict[int, int]:
        if ALL not in plan.matched or not self.held_out:
            return {}
        reference, settings = self.reference.coverage, self.settings
        candidates = slope_concepts(reference, plan.matched[ALL][0].own.documents, settings)
        candidates &= np.minimum(firing, self.held_out.coverage.firing) >= CONTROL_FIRING
        return controls(ranking, reference.chi, candidates, settings.controls, self.seed)

    def _add_list(
        self,
        name: str,
        title: str,
        entries: Ints,
        columns: Columns,
        stays: Floats | None = None,
        pool: Mask | None = None,
    ) -> None:
        rows = {column: values.take(entries) for column, values in columns.items()}
        rows |= {"concept": entries, "rank": np.arange(len(entries)) + 1}
        self.tables.add(
            "lists", rows, set=name, list=title, stays=None if stays is None else stays[entries]
        )
        self._add_list_summary(name, title, entries, columns, stays, pool)

    def _add_list_summary(
        self,
        name: str,
        title: str,
        entries: Ints,
        columns: Columns,
        stays: Floats | None,
        pool: Mask | None,
    ) -> None:
        garbled = columns.get("garbled_share")
        self.tables.add(
            "list_summary",
            set=name,
            list=title,
            candidates=None if pool is None else pool.sum(),
            entries=len(entries),
            median_firing_documents=median(columns["firing_documents"][entries]),
            median_garbled_share=None if garbled is None else median(garbled[entries]),
            mean_stays=None if stays is None else mean(stays[entries]),
        )


def mark_movers(tables: dict[str, pa.Table], held_out: str) -> dict[str, pa.Table]:
    """Names, for each χ-mass mover, the set in which it moved most.

    The concept stays on every set's list, so that adding a set takes nothing from another.
    """
    lists = tables["lists"]
    is_mover = pc.and_(pc.starts_with(lists["list"], "mass_"), pc.not_equal(lists["set"], held_out))
    movers = lists.filter(is_mover).to_pylist()
    by_size = sorted(movers, key=lambda row: abs(row["chi"] - row["chi_reference"]))
    largest = {row["concept"]: row["set"] for row in by_size}
    names = pa.array([largest[row["concept"]] for row in movers], pa.string())
    column = pc.replace_with_mask(
        pa.nulls(len(lists), pa.string()), is_mover.combine_chunks(), names
    )
    place = lists.column_names.index("moved_most_in")
    return tables | {"lists": lists.set_column(place, "moved_most_in", column)}


def _tested(shifts: Shifts) -> Columns:
    return {"r": shifts.r, "r_low": shifts.low, "r_high": shifts.high, "p": shifts.p, "q": shifts.q}


def _silent(chi: Floats) -> dict[str, Ints]:
    return {"silent": np.flatnonzero(chi == 0)}
