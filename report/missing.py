"""The ends of the dictionary: concepts that are missing on one side, and those most covered."""

import numpy as np

from chiscope.report import charts
from chiscope.report.blocks import (
    Beside,
    Block,
    Cell,
    Figure,
    Folded,
    PerSet,
    Section,
    Table,
    figures_of,
    still,
)
from chiscope.report.charts import Axis, Bars, Chart, Points
from chiscope.report.lists import CHI, FIRING, STAYS, R, list_table
from chiscope.store.tables import Results

_COUNTS = {
    "Documents": ("documents", ",.0f"),
    "Missing from the set": ("missing_from_set", ",.0f"),
    "…from held-out": ("missing_from_set_held_out", ",.0f"),
    "Missing from the reference": ("missing_from_reference", ",.0f"),
    "…beside held-out": ("missing_from_reference_held_out", ",.0f"),
    "Never firing": ("silent", ",.0f"),
    "…in held-out": ("silent_held_out", ",.0f"),
}


def section(results: Results) -> Section:
    def covered(name: str, title: str, which: str) -> Beside:
        sides, columns = dict.fromkeys((results.reference, name)), CHI | FIRING | STAYS
        return Beside([list_table(results, s, which, f"{title} in {s}", columns) for s in sides])

    def lists(name: str) -> list[Block | None]:
        least = covered(name, "Least covered", "least_covered")
        return [
            None if name == results.reference else _most_missing(results, name),
            covered(name, "Most covered", "most_covered"),
            Folded([least], "Least covered without being missing: these change with every sample"),
        ]

    floor = np.exp(results.settings.log_chi_floor)
    blocks = [
        _counts(results),
        PerSet(results.compared or [results.reference], lists),
        Folded([_silent(results)], "Concepts that never fire"),
        Folded([_count_table(results)], "Missing concepts, in figures"),
    ]
    lead = (
        f"A concept is missing from a set if its χ there is under {floor:.2g}, but above that on "
        "the other side. It is rare in this sample, and need not be absent. “Stays” is the share "
        "of noise reruns that keep a concept on its list."
    )
    return Section(blocks, "missing", "Missing and most covered", lead)


def _counts(results: Results) -> Figure | None:
    rows = [row for row in results.summaries("missing_from_set") if row["set"] in results.compared]

    def chart(title: str, column: str) -> Chart:
        places = np.arange(len(rows))
        marks = [
            Bars([row[column] for row in rows], places, charts.SET, "the set"),
            Points([row[f"{column}_held_out"] for row in rows], places, charts.INK, "noise alone"),
        ]
        return Chart(title, Axis("concepts"), Axis(names=[row["set"] for row in rows]), marks)

    if not rows:
        return None
    return Figure(
        "How many concepts are missing",
        "A dot is the count that held-out gives with as many documents. Only the part of a bar "
        "beyond its dot is more than sampling.",
        still(
            chart("Missing from the set", "missing_from_set"),
            chart(f"Missing from {results.reference}", "missing_from_reference"),
        ),
        "missing",
    )


def _most_missing(results: Results, name: str) -> Beside:
    def table(side: str, present: str, absent: str, firing: str) -> Table:
        which, often = f"missing_from_{side}_filtered", results.settings.extreme_firing
        reading = f"By r, among those that fire in {often} documents of {present}."
        if not results.columns("lists", set=name, list=which):
            which = f"missing_from_{side}_extreme"
            reading = f"By r. None fires in {often} documents of {present}, so these may be noise."
        columns = R | {"Documents": (firing, ",.0f")} | STAYS
        return list_table(
            results, name, which, f"In {present}, missing from {absent}", columns, reading
        )

    return Beside(
        [
            table("set", results.reference, name, "firing_documents_reference"),
            table("reference", name, results.reference, "firing_documents"),
        ]
    )


def _silent(results: Results) -> Figure | None:
    if not (rows := results.summaries("silent")):
        return None
    never = np.array([np.count_nonzero(results.chi(row["set"]) == 0) for row in rows])
    elsewhere, places = [row["silent"] for row in rows] - never, np.arange(len(rows))
    marks = [
        Bars(never, places, charts.SET, "in any document"),
        Bars(elsewhere, places, charts.LIGHT, "in the matched ones only", start=never),
    ]
    return Figure(
        "Concepts with χ = 0",
        "At matched document counts. The pale part does fire in the set's other documents.",
        still(Chart("", Axis("concepts"), Axis(names=[row["set"] for row in rows]), marks)),
    )


def _count_table(results: Results) -> Table:
    rows: list[list[Cell]] = [
        [row["set"], *figures_of(row, _COUNTS)] for row in results.summaries("missing_from_set")
    ]
    reading = (
        f"Of {results.width:,} concepts. Each count is followed by held-out's, at the same size."
    )
    return Table("", reading, ["Set", *_COUNTS], rows)
