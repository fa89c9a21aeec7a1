"""The themes of the randomly drawn concepts, by class and among the missing ones."""

from chiscope.report import charts
from chiscope.report.blocks import (
    Block,
    Cell,
    Figure,
    Folded,
    Group,
    PerSet,
    Section,
    Table,
    figures_of,
    number,
    percent,
    still,
)
from chiscope.report.charts import Axis, Chart, Points
from chiscope.report.lists import LISTS
from chiscope.store.tables import Results, Row

_TITLES = {"classes": "Themes by class", "missing": "Themes of missing concepts"}
_LOOKS = {f"random_{label}": (label, colour) for label, colour in charts.OF_CLASS.items()} | {
    "missing_from_set_random": ("missing from the set", charts.UNDER),
    "missing_from_reference_random": ("missing from the reference", charts.OVER),
}
_SHARES = {
    "Concepts": ("concepts", ",.0f"),
    "Share": ("share", ".0%"),
    "From": ("share_low", ".0%"),
    "To": ("share_high", ".0%"),
    "Where the coders agree": ("share_agreed", ".0%"),
}
_BEYOND_NOISE = {"Without held-out's missing": ("share_beyond_noise", ".0%")}


def section(results: Results) -> Section | None:
    if not (schemes := results.rows("theme_summary")):
        return None
    first, second = schemes[0]["labelled_by"], schemes[0]["second_coder"]
    again = f"{second} placed each again"
    if first == second:
        again = "the same model placed each again, so κ shows only how consistent it is"
    lead = (
        f"Themes are model-labelled. {first} proposed them from the shuffled names, seeing no set, "
        f"class or id, and placed each concept; {again}."
    )
    return Section([_scheme(results, row) for row in schemes], "themes", "Themes", lead)


def _scheme(results: Results, summary: Row) -> Block:
    scheme = summary["scheme"]
    if summary["omitted"]:
        return Table(_TITLES[scheme], "", [], [], if_empty=summary["omitted"])
    themes = results.rows("themes", scheme=scheme)
    definitions: list[list[Cell]] = [[row["theme"], row["description"]] for row in themes]
    table = Table("", "", ["Theme", "What belongs to it"], definitions, words=(0, 1))
    titles = [row["theme"] for row in themes]
    shares = PerSet(results.compared, lambda name: _shares(results, summary, name, titles))
    return Group([shares, Folded([table], f"{_TITLES[scheme]}: definitions")])


def _shares(results: Results, summary: Row, name: str, themes: list[str]) -> list[Block]:
    scheme = summary["scheme"]
    if not (rows := results.rows("theme_shares", scheme=scheme, set=name)):
        return []
    marks, lists = [], list(dict.fromkeys(row["list"] for row in rows))
    for place, title in enumerate(lists):
        own = results.columns("theme_shares", scheme=scheme, set=name, list=title)
        y, (label, colour) = charts.dodged(len(own), place, len(lists)), _LOOKS[title]
        marks.append(Points(own["share"], y, colour, label, own["share_low"], own["share_high"]))
    figure = Figure(
        f"{_TITLES[scheme]}, in {name}",
        "Each theme's share of a random list, by the first coder, with its 95% interval. The "
        f"coders agree on {percent(summary['same_share'])} of {summary['coded_by_both']:,} "
        f"concepts, and Cohen's κ is {number(summary['kappa'], '.2f')}.",
        still(Chart("", Axis("share of the list", percent=True), Axis(names=themes), marks)),
        f"themes-{scheme}",
    )
    columns = _SHARES | (_BEYOND_NOISE if scheme == "missing" else {})
    cells: list[list[Cell]] = [
        [LISTS[r["list"]], r["theme"], *figures_of(r, columns)] for r in rows
    ]
    table = Table("", "", ["List", "Theme", *columns], cells, words=(0, 1))
    return [figure, Folded([table], "Shares in figures, and how robust they are")]
