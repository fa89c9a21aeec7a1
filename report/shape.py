"""How χ changed: concept by concept, and in the shape of its distribution."""

import numpy as np

from chiscope.report import charts
from chiscope.report.blocks import (
    Beside,
    Block,
    Cell,
    Figure,
    Folded,
    Noted,
    PerSet,
    Section,
    Table,
    figures_of,
    number,
    signed,
    span,
    still,
)
from chiscope.report.charts import Axis, Bars, Chart, Concepts, Line, Mark, Points, Rule
from chiscope.report.position import histogram_lines
from chiscope.store.tables import Results, Row

_VIEWS = {
    "all": "All documents",
    "length_matched": "Lengths matched",
    "garbled_removed": "Garbled removed",
    "count_control": "Count control",
    "loops_removed": "Loops removed",
}
_SHAPE = {
    "Documents": ("documents", ",.0f"),
    "Slope concepts": ("slope_concepts", ",.0f"),
    "Shuffle share": ("shuffle_share", ".0%"),
    "Shape share": ("shape_share", ".0%"),
    "Spearman ρ": ("spearman", ".3f"),
    "Var(r)": ("var_r", ".3f"),
    "Trend share": ("trend_share", ".1%"),
    "Own noise": ("noise", ".3f"),
    "Excess sd": ("excess_sd", ".2f"),
}


def section(results: Results) -> Section:
    blocks: list[Block | None] = [
        PerSet(results.compared, lambda name: [_scatter(results, name)]),
        Beside([_dispersion(results), _slope(results)]),
        _shuffle(results),
        Folded(
            [PerSet(results.compared, lambda name: [_shifted(results, name)])],
            "Histograms of χ, shifted and rescaled",
        ),
        Folded([_shape_table(results)], "Shuffle against shape, in figures"),
        Folded(_robustness(results), "Robustness to length, garbled text and loops"),
    ]
    return Section(blocks, "shape", "How χ changed")


def _scatter(results: Results, name: str) -> Figure:
    names = [n for n in results.against_reference if n in (results.held_out, name)]
    return Figure(
        f"Each concept's χ in {name}, beside noise alone",
        "A dot is a concept, and its distance from the diagonal is its change. Held-out text shows "
        "how wide the cloud is when nothing changed. The dashed line is the diagonal moved by the "
        "median r. A concept with χ = 0 on either side has no place on these axes.",
        still(*charts.on_shared_axes([_cloud(results, each) for each in names])),
        "scatter",
    )


def _cloud(results: Results, name: str) -> Chart:
    columns = results.columns("concepts", set=name, view="all")
    x, y, is_noise = columns["chi_reference"], columns["chi"], name == results.held_out
    ends = np.array([x[x > 0].min(initial=1), x.max(initial=1)])
    marks: list[Mark] = [Concepts(x, y, charts.GREY if is_noise else charts.SET)]
    for direction, colour in (("over", charts.OVER), ("under", charts.UNDER)):
        if len(ids := results.columns("lists", set=name, list=f"moved_{direction}")["concept"]):
            marks.append(Concepts(x[ids], y[ids], colour, f"most {direction}", ids, strong=True))
    marks.append(Line(ends, ends, charts.INK, "no change"))
    if (median := results.row("summary", view="all", set=name).get("median_r")) is not None:
        marks.append(Line(ends, ends * np.exp(median), charts.INK, dash="dash"))
    if bins := results.columns("ratio_curves", set=name, window="all", series="set"):
        marks.append(Points(bins["chi_reference"], bins["chi"], charts.INK, "bin medians"))
    title = f"{name} (noise alone)" if is_noise else name
    return Chart(title, Axis(f"χ in {results.reference}", log=True), Axis("χ", log=True), marks)


def _forest(results: Results, title: str, value: str, low: str, high: str) -> list[Chart]:
    rows = results.summaries(value)
    marks = []
    for colour, is_noise in ((charts.GREY, True), (charts.SET, False)):
        places = [i for i, row in enumerate(rows) if (row["set"] == results.held_out) == is_noise]
        x, lows, highs = ([rows[i][column] for i in places] for column in (value, low, high))
        marks.append(Points(x, places, colour, low=lows, high=highs))
    return [Chart("", Axis(title), _sets(rows), marks, [Rule("x", 0)])] if rows else []


def _sets(rows: list[Row]) -> Axis:
    return Axis(names=[row["set"] for row in rows])


def _dispersion(results: Results) -> Figure:
    return Figure(
        "How far concepts move",
        "The sd of r beyond sampling noise, with its 95% interval. Held-out is 0 by construction, "
        "and its interval shows what this many documents can resolve.",
        still(*_forest(results, "excess dispersion", "excess_sd", "excess_low", "excess_high")),
        "dispersion",
    )


def _slope(results: Results) -> Figure:
    return Figure(
        "Whether common concepts gain on rare ones",
        "The slope of ln χ on the reference's, less held-out's, with its 95% interval. Right of 0, "
        "common concepts gain and rare ones lose.",
        still(
            *_forest(
                results, "Δ slope, bias-corrected", "delta_corrected", "delta_low", "delta_high"
            )
        ),
        "delta-slope",
    )


def _shuffle(results: Results) -> Figure | None:
    if not (rows := results.summaries("d_pair")):
        return None
    places, shape = np.arange(len(rows)), [row["d_marg"] for row in rows]
    shuffle = [row["d_pair"] - row["d_marg"] for row in rows]
    marks = [
        Bars(shape, places, charts.SECOND, "shape of the histogram"),
        Bars(shuffle, places, charts.SET, "concepts swapping ranks", start=shape),
    ]
    return Figure(
        "Shuffle against shape",
        "A bar is a set's whole change, noise included. Only its first part would show in a "
        "histogram of χ; the rest is concepts trading places.",
        still(Chart("", Axis("mean r²"), _sets(rows), marks)),
        "shuffle-and-shape",
    )


def _shifted(results: Results, name: str) -> Figure | None:
    def chart(title: str, series: str) -> Chart:
        styles: dict[str, tuple[str, str, charts.Dash]] = {
            "reference": (charts.GREY, results.reference, "solid"),
            "set": (charts.SET, f"{name} as it is", "dot"),
            series: (charts.SET, series, "solid"),
        }
        lines = histogram_lines(results, name, "all", "log10_chi_slope", styles)
        return Chart(title, Axis("log₁₀ χ"), Axis("slope concepts"), lines)

    if not results.columns("histograms", set=name, window="all", quantity="log10_chi_slope"):
        return None
    return Figure(
        f"What a histogram of {name} hides",
        "Where the solid line lies on the reference's, the two distributions have one shape, "
        "however far single concepts moved.",
        still(
            chart("Shifted by the median r", "shifted"),
            chart("Also rescaled to the reference's sd", "rescaled"),
        ),
        "shifted-histograms",
    )


def _shape_table(results: Results) -> Table:
    return Table(
        "",
        "Over the slope concepts, at matched document counts. The shape share is the part of the "
        "mean r² that is left after sorting each side. The trend share is the part of Var(r) that "
        "a slope describes. Excess sd is the root of Var(r) less both sides' noise.",
        ["Set", *_SHAPE],
        [[row["set"], *figures_of(row, _SHAPE)] for row in results.summaries("d_pair")],
    )


def _robustness(results: Results) -> list[Table]:
    def cell(row: Row, value: str, low: str, high: str, digits: int) -> Cell:
        notes = [span(row.get(low), row.get(high), digits)]
        if row.get("documents") is not None:
            raw = f"raw {signed(row.get('delta_slope'), 3)}, " if "delta" in value else ""
            notes.append(f"{raw}n = {number(row['documents'])}")
        return Noted(signed(row.get(value), digits), "\n".join(filter(None, notes)))

    def table(title: str, reading: str, value: str, low: str, high: str, digits: int) -> Table:
        rows: list[list[Cell]] = []
        for name in (row["set"] for row in results.summaries(value)):
            views = (results.row("summary", view=view, set=name) for view in _VIEWS)
            rows.append([name, *(cell(row, value, low, high, digits) for row in views)])
        return Table(title, reading, ["Set", *_VIEWS.values()], rows)

    views = (
        "Each column makes one choice of documents, in the set and in held-out alike. The count "
        "control drops as many as the garbled filter, but at random, so the gap between those two "
        "columns is what garbled text does."
    )
    return [
        table("Δ slope, bias-corrected", views, "delta_corrected", "delta_low", "delta_high", 3),
        table(
            "Excess dispersion", "In the same views.", "excess_sd", "excess_low", "excess_high", 2
        ),
    ]
