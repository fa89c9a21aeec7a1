"""Rank curves and histograms, for whole documents and for each window of positions."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from chiscope.report import charts
from chiscope.report.blocks import Block, Cell, Figure, Folded, PerSet, Section, Table, figures_of
from chiscope.report.charts import Axis, Band, Chart, Dash, Line, Mark, Rule
from chiscope.store.tables import Array, Columns, Results

Styles = Mapping[str, tuple[str, str, Dash]]
"""By series: its colour, name and dash."""

_WINDOWS = {
    "Documents": ("documents", ",.0f"),
    "Slope concepts": ("slope_concepts", ",.0f"),
    "Δ slope": ("delta_slope", "+.3f"),
    "Var(r)": ("var_r", ".3f"),
    "Spearman ρ": ("spearman", ".3f"),
    "Shuffle share": ("shuffle_share", ".0%"),
}


def section(results: Results) -> Section:
    blocks: list[Block | None] = [
        PerSet(results.compared, lambda n: [_curves(results, n), _histograms(results, n)]),
        Folded([_windows(results)], "Each window of positions, in figures"),
    ]
    return Section(blocks, "position", "By rank and position")


def histogram_lines(
    results: Results, name: str, window: str, quantity: str, styles: Styles
) -> list[Line]:
    lines = []
    for series, (colour, label, dash) in styles.items():
        keys = {"set": name, "window": window, "quantity": quantity, "series": series}
        if bins := results.columns("histograms", **keys):
            middles = (bins["low"] + bins["high"]) / 2
            lines.append(Line(middles, bins["concepts"], colour, label, dash, steps=True))
    return lines


def _styles(results: Results, name: str) -> Styles:
    styles: dict[str, tuple[str, str, Dash]] = {
        "reference": (charts.INK, results.reference, "dot"),
        "held_out": (charts.GREY, results.held_out, "solid"),
    }
    return styles if name == results.held_out else styles | {"set": (charts.SET, name, "solid")}


def _frames(
    results: Results, name: str, build: Callable[[str], list[Chart]]
) -> dict[str, list[Chart]]:
    """A frame per window, on the same axes. A lone window is the whole document over again."""
    windows = dict.fromkeys(results.columns("rank_curves", set=name)["window"])
    if results.dictionary.window >= results.dictionary.max_tokens:
        windows = {window: None for window in windows if window == "all"}
    panels = [charts.on_shared_axes(same) for same in zip(*map(build, windows), strict=True)]
    titles = ["Whole document" if w == "all" else f"Tokens {w.replace('-', '–')}" for w in windows]
    drawn = [panel for panel in panels if any(chart.marks for chart in panel)]
    return {title: [panel[i] for panel in drawn] for i, title in enumerate(titles)}


def _ranks(bins: Columns) -> Array:
    return np.asarray((bins["first_rank"] + bins["last_rank"]) / 2)


def _curves(results: Results, name: str) -> Figure:
    def build(window: str) -> list[Chart]:
        bands: list[Mark] = []
        medians, ratios = [], []
        for series, (colour, label, dash) in _styles(results, name).items():
            keys = {"set": name, "window": window, "series": series}
            bins = results.columns("rank_curves", **keys)
            # A band that reaches 0 ends at the floor, since the axis is logarithmic.
            low, middle, high = (
                np.maximum(bins[f"chi_{p}"], floor) for p in ("p10", "median", "p90")
            )
            if series != "reference":
                bands.append(Band(_ranks(bins), low, colour, top=high))
            medians.append(Line(_ranks(bins), middle, colour, label, dash))
            if bins := results.columns("ratio_curves", **keys):
                ratios.append(Line(_ranks(bins), bins["r"], colour, label))
        by_rank = Axis(f"rank in {results.reference}, common to rare")
        among_slope = Axis("rank among the slope concepts")
        return [
            Chart("χ by rank", by_rank, Axis("χ", log=True), [*bands, *medians]),
            Chart("Ratio to the reference", among_slope, Axis("median r"), ratios, [Rule("y", 0)]),
        ]

    floor = np.exp(results.settings.log_chi_floor - 2)
    return Figure(
        f"Rank curves of {name}",
        "Concepts stand in the reference's order in every frame. Lines are medians, and bands run "
        f"from the 10th to the 90th percentile, cut off below at {floor:.1g}. A ratio that starts "
        "above held-out's and ends below it means that the set favours what is already common.",
        _frames(results, name, build),
        "rank-curves",
    )


def _histograms(results: Results, name: str) -> Figure:
    def build(window: str) -> list[Chart]:
        def lines(quantity: str) -> list[Line]:
            return histogram_lines(results, name, window, quantity, _styles(results, name))

        # An empty bin lies just under one concept, or the line would break on a log axis.
        tail = [replace(line, y=np.maximum(charts.floats(line.y), 0.5)) for line in lines("chi")]
        return [
            Chart("The common tail", Axis("χ"), Axis("concepts", log=True), tail),
            Chart("All that fire", Axis("log₁₀ χ"), Axis("concepts"), lines("log10_chi")),
            Chart(
                "Change per concept", Axis("r"), Axis("slope concepts"), lines("r"), [Rule("x", 0)]
            ),
        ]

    return Figure(
        f"Histograms of {name}",
        "The first two count concepts by χ, and can match the reference's even if much has moved. "
        "The third pairs each concept with itself: any width beyond held-out's is real change.",
        _frames(results, name, build),
        "histograms",
    )


def _windows(results: Results) -> Table | None:
    if results.dictionary.window >= results.dictionary.max_tokens:
        return None
    rows: list[list[Cell]] = [
        [row["set"], row["window"].replace("-", "–"), *figures_of(row, _WINDOWS)]
        for row in results.rows("windows")
    ]
    reading = "Only long documents reach a late window, so later rows have fewer and are noisier."
    return Table("", reading, ["Set", "Tokens", *_WINDOWS], rows)
