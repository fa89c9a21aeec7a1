"""Per-concept performance, for sets whose documents have a score."""

import numpy as np

from chiscope.report import charts
from chiscope.report.blocks import (
    Beside,
    Block,
    Cell,
    Concept,
    Figure,
    PerSet,
    Section,
    Table,
    number,
    still,
)
from chiscope.report.charts import Axis, Chart, Concepts, Rule
from chiscope.store.tables import Array, Results

_SHOWN, _FEWEST = 10, 5


def section(results: Results) -> Section:
    return Section([PerSet(results.sets, lambda name: _scores(results, name))], "scores", "Scores")


def _scores(results: Results, name: str) -> list[Block]:
    if not (concepts := results.columns("performance", set=name)):
        return []
    score, firing = concepts["performance"], concepts["firing_documents"]
    tenth = results.row("sets", set=name)["documents"] // 10
    often = min(results.settings.extreme_firing, max(tenth, _FEWEST))
    ids = np.flatnonzero((firing >= often) & ~np.isnan(score))
    if not len(ids):
        return []

    def table(title: str, order: Array) -> Table:
        rows: list[list[Cell]] = [
            [Concept(int(c), name, own=True), number(score[c], ".2f"), number(firing[c])]
            for c in ids[order[:_SHOWN]]
        ]
        return Table(title, "", ["Concept", "Performance", "Documents"], rows)

    dots, median = Concepts(firing[ids], score[ids], charts.SET, ids=ids), np.median(score[ids])
    x = Axis("documents in which it fires", log=True)
    figure = Figure(
        f"Performance per concept in {name}",
        "The mean score of documents, weighted by the concept's activation, for concepts that fire "
        f"in at least {often} documents. The dashed line is the median. "
        "Rare concepts scatter by chance, so look for dots outside the funnel.",
        still(Chart("", x, Axis("performance"), [dots], [Rule("y", float(median))])),
        "performance",
    )
    lowest, highest = (np.lexsort((-firing[ids], sign * score[ids])) for sign in (1, -1))
    return [figure, Beside([table("Lowest", lowest), table("Highest", highest)])]
