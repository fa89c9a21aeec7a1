"""How far the model's names can be trusted: their scores, and whether they carry between sets."""

import numpy as np

from chiscope.analysis.agreement import WEAK_NAME
from chiscope.report import charts
from chiscope.report.blocks import (
    Beside,
    Block,
    Cell,
    Concept,
    Figure,
    Folded,
    Formats,
    Interval,
    Noted,
    Section,
    Table,
    figures_of,
    number,
    percent,
    scale_of,
    signed,
    still,
)
from chiscope.report.charts import Axis, Bars, Chart, Concepts, Line, Mark, Rule
from chiscope.report.lists import LISTS
from chiscope.store.tables import Results, Row

_CELLS = LISTS | {
    "all": "All entries",
    "few_documents": "Named from every firing document",
    "enough_documents": "Named from a full sample",
    "missing": "Missing from the set",
    "present": "Not missing",
}
_SUMMARY = {
    "Scored": ("scored", ",.0f"),
    "Reference's name": ("score_reference", ".2f"),
    "Set's name": ("score_set", ".2f"),
    "Weak, reference": ("weak_reference", ".0%"),
    "Weak, set": ("weak_set", ".0%"),
}
_COSTS = {
    title.replace("_", " ").capitalize(): (title, ",.0f")
    for title in (
        *("questions", "answered", "not_asked", "refused", "cut_off"),
        *("malformed", "rejected", "timed_out", "tokens"),
    )
}


def section(results: Results) -> Section | None:
    if not results.columns("names"):
        return None
    blocks = [
        Beside([_scores(results), _unscored(results)]),
        *_check(results),
        *_agreement(results),
        _families(results),
        Folded([_reuse(results), _costs(results)], "Reused names, failed answers and cost"),
    ]
    naming = results.study["naming"]
    scorer = results.row("quizzes").get("scored_by")
    lead = f"Names are model-labelled, by {naming['model']}, from windows of text around peaks. "
    lead += (
        f"In a quiz, {scorer} is given only the name, and sorts unseen windows into those where "
        "the concept fires and the rest. The score is balanced accuracy: 0.5 is chance, and a "
        f"name under {WEAK_NAME} is weak, so it is not used as the concept's label."
        if scorer
        else "They were not tested."
    )
    return Section(blocks, "names", "Names", lead)


def _scores(results: Results) -> Figure | None:
    scores = results.columns("names")["score"]
    if not len(scores := scores[~np.isnan(scores)]):
        return None
    counts, edges = np.histogram(scores, np.linspace(0, 1, 21).round(2))
    marks = [Line((edges[1:] + edges[:-1]) / 2, counts, steps=True)]
    return Figure(
        "Scores of the names",
        f"The median of {len(scores):,} is {np.median(scores):.2f}, and "
        f"{percent(float(np.mean(scores < WEAK_NAME)))} are weak.",
        still(Chart("", Axis("score"), Axis("names"), marks, [Rule("x", WEAK_NAME)])),
        "name-scores",
    )


def _unscored(results: Results) -> Figure:
    def state(row: Row) -> str:
        reason = row["failure"] or row["unscored"] or "Not quizzed"
        reason = "Too few answers" if reason.startswith("Only") else reason
        return "Scored" if row["score"] is not None else reason.partition(":")[0].rstrip(".")

    states, counts = np.unique([state(row) for row in results.rows("names")], return_counts=True)
    order = np.argsort(-counts, kind="stable")
    marks = [Bars(counts[order], np.arange(len(order)))]
    return Figure(
        "What became of each name",
        "A concept's own view gives its reason in full.",
        still(Chart("", Axis("names"), Axis(names=states[order].tolist()), marks)),
    )


def _check(results: Results) -> list[Block | None]:
    if not (entries := results.rows("name_check")):
        return []
    cells = results.rows("name_check_summary")
    scale = scale_of(cells, "gap", "gap_low", "gap_high")
    rows: list[list[Cell]] = [
        [
            *(row["kind"], _CELLS[row["cell"]]),
            Interval(row["gap"], row["gap_low"], row["gap_high"], scale, "set"),
            *figures_of(row, _SUMMARY),
        ]
        for row in cells
    ]
    summary = Table(
        "Do names carry over from the reference?",
        "A concept is named from both sides, and both names take one quiz on held-out. The gap is "
        "the score of the reference's name less the other's. Held-out favours the reference, so "
        "the middle class is the baseline. Intervals are per row, and are not corrected.",
        ["Text", "Entries", "Gap", *_SUMMARY],
        rows,
        words=(0, 1),
    )
    columns = {"Documents": ("firing_documents", ",.0f"), "Gap": ("gap", "+.2f")}
    both = _side_by_side(results, entries, ("score_reference", "score_set"), columns)
    return [summary, _check_dots(results), Folded([both], f"All {len(entries):,} checked entries")]


def _check_dots(results: Results) -> Figure | None:
    entries = results.columns("name_check")
    if np.isnan(entries["gap"]).all():
        return None

    def dots(x: str, y: str) -> list[Mark]:
        marks: list[Mark] = []
        for label, colour in charts.OF_CLASS.items():
            own = np.array([label in title for title in entries["list"]])
            ids = entries["concept"][own]
            marks.append(Concepts(entries[x][own], entries[y][own], colour, label, ids, True))
        return marks

    scores = Axis("score of the reference's name"), Axis("score of the set's name")
    diagonal = Line([0.3, 1], [0.3, 1], charts.INK)
    rules = [Rule("x", results.study["naming"]["windows"]), Rule("y", 0)]
    documents = Axis("firing documents in the set", log=True)
    return Figure(
        "Each checked concept",
        "Below the diagonal, the reference's name did better. Left of the dashed line, the set's "
        "name rests on few windows, so a gap there need not be a change of meaning.",
        still(
            Chart("", *scores, [*dots("score_reference", "score_set"), diagonal]),
            Chart("", documents, Axis("gap"), dots("firing_documents", "gap"), rules),
        ),
        "name-check",
    )


def _agreement(results: Results) -> list[Block | None]:
    entries = [row for row in results.rows("name_agreement") if row["list"] != "baseline"]
    if not entries:
        return []
    rows: list[list[Cell]] = []
    for title in dict.fromkeys(row["list"] for row in entries):
        own = [row["agree"] for row in entries if row["list"] == title]
        rows.append([LISTS[title], *(number(own.count(each)) for each in (True, False, None))])
    threshold = entries[0]["threshold"]
    baseline = [
        row for row in results.rows("name_agreement", list="baseline") if not row["unscored"]
    ]
    reading = "Each is named from both sides, and both names are quizzed on both. " + (
        f"They agree if neither loses by more than {signed(threshold)}, the 95th percentile of "
        f"that gap between names from the reference and from held-out ({len(baseline)} concepts)."
        if threshold is not None
        else "No concept could be quizzed on both the reference and held-out, which sets the bar."
    )
    title = "Do the concepts that gained or lost most mean the same on both sides?"
    columns = {"Gap, reference": ("gap_on_reference", "+.2f"), "Gap, set": ("gap_on_set", "+.2f")}
    both = _side_by_side(results, entries, ("reference_on_reference", "set_on_set"), columns)
    return [
        Table(title, reading, ["Concepts", "Agree", "Differ", "Unscored"], rows),
        Folded([both], f"All {len(entries):,} movers and controls"),
    ]


def _side_by_side(
    results: Results, entries: list[Row], scores: tuple[str, str], columns: Formats
) -> Table:
    names = {(row["concept"], row["source"]): row for row in results.rows("names")}

    def named(row: Row, source: str, score: str) -> Noted:
        own = names[row["concept"], source]
        note = row["unscored"] if row[score] is None else f"score {row[score]:.2f}"
        return Noted(own["name"] or "No name", own["failure"] or note)

    rows: list[list[Cell]] = [
        [
            Concept(row["concept"], row["set"], tokens=True),
            Noted(row["set"], LISTS[row["list"]] + "; differs" * (row.get("agree") is False)),
            named(row, results.reference, scores[0]),
            named(row, row["set"], scores[1]),
            *figures_of(row, columns),
        ]
        for row in entries
    ]
    head = ["Concept", "Set", f"Named from {results.reference}", "Named from the set", *columns]
    return Table("", "", head, rows, words=range(4))


def _families(results: Results) -> Table:
    rows: list[list[Cell]] = [
        [str(row["family"]), Noted(row["name"] or "No name", row["description"] or row["failure"])]
        for row in results.rows("family_names")
    ]
    reading = "Each is named from the names of its members, and takes no quiz."
    return Table("Families", reading, ["Family", "Name"], rows, words=(0, 1))


def _reuse(results: Results) -> Table:
    rows: list[list[Cell]] = []
    for name in results.sets:
        if own := results.rows("list_names", set=name):
            sources = sorted({row["source"] for row in own if row["reused"]})
            counts = [len(own), *(sum(bool(row[key]) for row in own) for key in ("name", "reused"))]
            rows.append([name, *map(number, counts), ", ".join(sources)])
    reading = "A name is reused if the concept has one from another set of the same kind of text."
    head = ["Set", "List entries", "Named", "Reused", "From"]
    return Table("Where the lists' names come from", reading, head, rows, words=(0, 4))


def _costs(results: Results) -> Table:
    rows: list[list[Cell]] = [
        [row["task"].capitalize(), row["model"], *figures_of(row, _COSTS)]
        for row in results.rows("naming_costs")
    ]
    reading = "Failed attempts are counted even where a later one succeeded. None is ever guessed."
    return Table("Requests", reading, ["Task", "Model", *_COSTS], rows, words=(0, 1))
