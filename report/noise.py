"""The noise rerun: how much of the classes and lists would survive another sample."""

import numpy as np

from chiscope.analysis.arrays import mean
from chiscope.analysis.coverage import CLASSES
from chiscope.report import charts
from chiscope.report.blocks import (
    Cell,
    Figure,
    Folded,
    PerSet,
    Section,
    Table,
    figures_of,
    percent,
    still,
)
from chiscope.report.charts import Axis, Chart, Points
from chiscope.report.lists import LISTS
from chiscope.store.tables import Results

_LISTS = {
    "Candidates": ("candidates", ",.0f"),
    "Entries": ("entries", ",.0f"),
    "Median documents": ("median_firing_documents", ",.0f"),
    "Stays": ("mean_stays", ".0%"),
    "Median garbled share": ("median_garbled_share", ".1%"),
}
_VIEWS = {
    "length_matched": "Lengths matched",
    "garbled_removed": "Garbled removed",
    "loops_removed": "Loops removed",
}


def section(results: Results) -> Section:
    blocks = [
        _rerun(results),
        Folded(
            [PerSet(results.compared, lambda name: [_lists(results, name)])],
            "Every list: its size, its stability and its share of garbled text",
        ),
        Folded([_views(results)], "Classes under other choices of documents"),
    ]
    return Section(blocks, "noise", "Stability")


def _rerun(results: Results) -> Figure | None:
    names, settings = results.against_reference, results.settings

    def in_class(name: str, label: str) -> float:
        concepts = results.columns("concepts", set=name, view="all")
        return mean(concepts["stays"][concepts.codes("class", (label,)) == 0])

    def on_list(name: str, label: str) -> float | None:
        return results.row("list_summary", set=name, list=f"extreme_{label}").get("mean_stays")

    def chart(title: str, stays: dict[str, list[float | None]]) -> Chart:
        marks = [
            Points(shares, charts.dodged(len(names), i, len(stays)), charts.OF_CLASS[label], label)
            for i, (label, shares) in enumerate(stays.items())
        ]
        return Chart(title, Axis("stays", percent=True, limits=(0, 1.03)), Axis(names=names), marks)

    if not names:
        return None
    return Figure(
        "What survives a noise rerun",
        f"Each of {settings.reruns} reruns keeps {settings.rerun_share:.0%} of the documents and "
        "ranks the concepts again. Reruns share most documents, so even noise looks fairly "
        "stable: compare each set with held-out.",
        still(
            chart("Keeps its class", {c: [in_class(n, c) for n in names] for c in CLASSES}),
            chart(
                "Keeps its place among the most extreme r",
                {c: [on_list(n, c) for n in names] for c in ("under", "over")},
            ),
        ),
        "noise-rerun",
    )


def _lists(results: Results, name: str) -> Table:
    rows: list[list[Cell]] = [
        [title, *figures_of(row, _LISTS)]
        for which, title in (LISTS | {"all_firing": "All that fire"}).items()
        if (row := results.row("list_summary", set=name, list=which))
    ]
    return Table(
        f"The lists of {name}",
        "The garbled share is the part of a concept's activation that is in garbled documents. "
        "A list well above the last row owes its entries to such text.",
        ["List", *_LISTS],
        rows,
    )


def _views(results: Results) -> Table:
    def kept(name: str, view: str) -> str:
        before, after = (
            results.columns("concepts", set=name, view=v).codes("class", ("under", "over"))
            for v in ("all", view)
        )
        return percent(mean((before == after)[before >= 0]) if len(after) else np.nan)

    return Table(
        "",
        "The share of the classes over and under that keeps its class.",
        ["Set", *_VIEWS.values()],
        [[name, *(kept(name, view) for view in _VIEWS)] for name in results.against_reference],
    )
