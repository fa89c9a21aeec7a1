"""Sets that are checkpoints of one training run, drawn along their steps."""

from collections import defaultdict
from collections.abc import Callable
from itertools import cycle
from typing import NamedTuple

from chiscope.report import charts
from chiscope.report.blocks import Figure, Section, still
from chiscope.report.charts import Axis, Chart, Points, Rule
from chiscope.report.labels import Labels
from chiscope.store.tables import Results, Row

_CONCEPTS, _LOG_FROM_RATIO = 3, 100


class Steps(NamedTuple):
    axis: Axis
    series: dict[str, dict[str, float]]
    """By group, then by set in order: its place on the axis."""


def steps_of(results: Results) -> Steps:
    """A series is two or more sets of one group that have a step."""
    groups: dict[str, dict[str, float]] = defaultdict(dict)
    for name in results.against_reference:
        group, step = results.place_of(name)
        if step is not None:
            groups[group or ""][name] = step
    series = {group: steps for group, steps in groups.items() if len(steps) > 1}
    every = [step for steps in series.values() for step in steps.values()]
    first = min(filter(None, every), default=1)
    if max(every, default=0) < _LOG_FROM_RATIO * first:
        return Steps(Axis("step"), series)
    title = f"step, with 0 drawn at {first / 2:g}" if 0 in every else "step"
    moved = {g: {name: s or first / 2 for name, s in steps.items()} for g, steps in series.items()}
    return Steps(Axis(title, log=True), moved)


def section(results: Results, labels: Labels) -> Section:
    steps = steps_of(results)

    def chart(title: str, y: Axis, row_of: Callable[[str], Row], *columns: str) -> Chart:
        marks = [
            _along(places, [row_of(name) for name in places], colour, group, *columns)
            for (group, places), colour in zip(steps.series.items(), cycle(charts.PALETTE))
        ]
        return Chart(title, steps.axis, y, marks, [Rule("y", 0)])

    def summary(name: str) -> Row:
        return results.row("summary", view="all", set=name)

    def counts(name: str) -> Row:
        return results.row("sets", set=name)

    if not steps.series:
        return Section([], "", "")
    panels = still(
        chart("Excess dispersion", Axis(), summary, "excess_sd", "excess_low", "excess_high"),
        chart("Garbled documents", Axis(percent=True), counts, "garbled_share"),
        chart("Δ slope", Axis(), summary, "delta_corrected", "delta_low", "delta_high"),
    )
    overview = Figure(
        f"Distance from {results.reference} along training",
        "Bars are 95% intervals. A falling dispersion means text more like the reference's. "
        "If it follows the garbled share, check it with garbled text removed, under robustness.",
        panels,
        "series",
    )
    movers = [_movers(results, labels, steps, group) for group in steps.series]
    return Section([overview, *movers], "series", "Along training")


def _along(
    places: dict[str, float], rows: list[Row], colour: str, name: str, *columns: str
) -> Points:
    """`columns` are the value's, and then those of its interval, if it has one."""
    y, low, high = [*([row.get(column) for row in rows] for column in columns), None, None][:3]
    return Points(list(places.values()), y or [], colour, name, low, high, along="y", joined=True)


def _movers(results: Results, labels: Labels, steps: Steps, group: str) -> Figure | None:
    places = steps.series[group]
    moved = {
        row["set"] for row in results.summaries("ranked") if row["moved_over"] or row["moved_under"]
    }
    if (last := next((name for name in reversed(places) if name in moved), None)) is None:
        return None

    def chart(direction: str) -> Chart:
        marks = []
        entries = results.rows("lists", set=last, list=f"moved_{direction}")[:_CONCEPTS]
        for concept, colour in zip(
            (row["concept"] for row in entries), charts.PALETTE, strict=False
        ):
            rows = [results.row("concepts", set=n, view="all", concept=concept) for n in places]
            label = labels.given.get(concept) or " ".join(labels.of_concept(concept, last)[:3])
            marks.append(
                _along(places, rows, colour, f"{concept}: {label}", "r", "r_low", "r_high")
            )
        title = f"{direction.title()}-represented"
        return Chart(title, steps.axis, Axis("r"), marks, [Rule("y", 0)])

    return Figure(
        f"The concepts that moved most in {last}, along training",
        "That is the last checkpoint in which any moved. Open any concept to see its own curve.",
        still(*(panel for panel in map(chart, ("over", "under")) if panel.marks)),
    )
