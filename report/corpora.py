"""The comparison of two corpora: each concept's r, its noise floor, and types of peak token."""

import numpy as np

from chiscope.analysis.coverage import CLASSES
from chiscope.analysis.tokens import TOKEN_TYPES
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
    figures_of,
    number,
    percent,
    signed,
    still,
)
from chiscope.report.charts import Axis, Chart, Concepts, Line, Mark, Points, Rule
from chiscope.store.tables import Array, Columns, Results, Row

_SHOWN = 10
_COUNTS = {
    "Documents": ("documents", ",.0f"),
    "…of the reference": ("documents_reference", ",.0f"),
    "Compared": ("compared", ",.0f"),
    "Under": ("under", ",.0f"),
    "Middle": ("middle", ",.0f"),
    "Over": ("over", ",.0f"),
    "Only in the set": ("only_set", ",.0f"),
    "Only in the reference": ("only_reference", ",.0f"),
    "Too rare": ("too_rare", ",.0f"),
}


def section(results: Results) -> Section:
    summaries = {row["set"]: row for row in results.rows("two_corpus_summary")}
    counts = Table(
        "Concepts per class",
        "A concept is compared if it fires often enough on both sides, and one-sided if on only "
        "one. The reference includes its held-out share here.",
        ["Set", *_COUNTS],
        [[name, *figures_of(row, _COUNTS)] for name, row in summaries.items()],
    )
    names = [name for name in results.compared if summaries.get(name, {}).get("compared")]
    each = PerSet(names, lambda name: _comparison(results, name, summaries[name]))
    return Section([each, counts], "corpora", "Two corpora")


def _comparison(results: Results, name: str, summary: Row) -> list[Block | None]:
    concepts = results.columns("two_corpus", set=name)
    figures = [_overview(results, name, concepts, summary), _noise_floor(concepts, summary)]
    return [
        Beside(figures),
        Beside([_ends(name, concepts, label) for label in ("over", "under")]),
        None if results.dictionary.is_annotator else _peak_types(results, name),
    ]


def _members(concepts: Columns, label: str) -> Array:
    return np.flatnonzero(concepts.codes("class", (label,)) == 0)


def _by_class(concepts: Columns, x: str, y: str) -> list[Mark]:
    members = {label: _members(concepts, label) for label in ("middle", "under", "over")}
    return [
        Concepts(concepts[x][ids], concepts[y][ids], charts.OF_CLASS[label], label, ids)
        for label, ids in members.items()
    ]


def _overview(results: Results, name: str, concepts: Columns, summary: Row) -> Figure:
    x = Axis(f"χ in {results.reference}", log=True)
    rules = [Rule("y", summary["r_p10"]), Rule("y", summary["r_p90"])]
    return Figure(
        f"{name} against {results.reference}",
        "A dot is a concept that is common enough in both. The dashed lines are the 10th and 90th "
        "percentile of r, which set the classes. Click a dot to open it.",
        still(Chart("", x, Axis("r"), _by_class(concepts, "chi_reference", "r"), rules)),
        "two-corpus",
    )


def _noise_floor(concepts: Columns, summary: Row) -> Figure | None:
    marks = _by_class(concepts, "r_half_1", "r_half_2")
    if not (ends := charts.limits_of(mark.x for mark in marks)):
        return None
    marks.append(Line(ends, ends, charts.INK))
    return Figure(
        "Noise floor",
        "The same r from two halves that share no document: the nearer the diagonal, the less it "
        f"owes to the sample. Spearman ρ is {number(summary['halves_spearman'], '.2f')}, and "
        f"{percent(summary['halves_same_class'])} keep their class.",
        still(Chart("", Axis("r in one half"), Axis("r in the other"), marks)),
        "noise-floor",
    )


def _ends(name: str, concepts: Columns, label: str) -> Table:
    ids, r = _members(concepts, label), concepts["r"]
    ids = ids[np.argsort(r[ids] if label == "under" else -r[ids], kind="stable")[:_SHOWN]]
    kinds = concepts.table["peak_type"].take(ids).to_pylist()
    rows: list[list[Cell]] = [
        [Concept(int(concept), name), signed(r[concept]), _words(kind or "")]
        for concept, kind in zip(ids, kinds, strict=True)
    ]
    title = f"{'Lowest' if label == 'under' else 'Highest'} r in {name}, among the compared"
    shown = 3 if any(kinds) else 2
    return Table(title, "", ["Concept", "r", "Peaks on"][:shown], [row[:shown] for row in rows])


def _peak_types(results: Results, name: str) -> Figure:
    marks = []
    for place, label in enumerate(CLASSES):
        if shares := results.columns("peak_types", **{"set": name, "class": label}):
            y, colour = charts.dodged(len(shares), place, len(CLASSES)), charts.OF_CLASS[label]
            marks.append(
                Points(shares["share"], y, colour, label, shares["share_low"], shares["share_high"])
            )
    x, y_axis = (
        Axis("share of the class", percent=True),
        Axis(names=[_words(t) for t in TOKEN_TYPES]),
    )
    return Figure(
        f"Peak tokens by class, in {name} and {results.reference}",
        "The share of each class's concepts that mostly peak on such a token, and its interval. "
        "A gap between over and under shows a kind of text that one corpus has more of.",
        still(Chart("", x, y_axis, marks)),
        "peak-types",
    )


def _words(token_type: str) -> str:
    return token_type.replace("non_latin", "non-Latin").replace("_case", "-case").replace("_", " ")
