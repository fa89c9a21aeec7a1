"""The first screen: how far each set moved, and which concepts and families moved most."""

import numpy as np

from chiscope.report.blocks import (
    Beside,
    Block,
    Cell,
    Concept,
    Family,
    Folded,
    Formats,
    Group,
    Interval,
    Listed,
    Noted,
    PerSet,
    Section,
    Table,
    number,
    scale_of,
)
from chiscope.report.lists import CHI, FIRING, LISTS, STAYS, R, list_table
from chiscope.store.tables import Array, Results, Row

_CONCEPTS, _FAMILIES, _IN_OVERVIEW = 6, 4, 2
_R = "r, with its 95% interval"
_DIRECTIONS = ("over", "under")


def section(results: Results) -> Section:
    fading = {
        name: set(np.flatnonzero(fades(results, name)).tolist())
        for name in results.against_reference
    }
    lists = PerSet(results.compared, lambda name: _moved_most(results, name, fading[name]))
    return Section([_overview(results, fading), lists], "moved", "What moved")


def fades(results: Results, name: str) -> Array:
    """The concepts that moved, but that at matched lengths fail the test and keep under half of
    their distance from the median r. Failing alone could come from the fewer documents.
    """
    views = [results.columns("concepts", set=name, view=v) for v in ("all", "length_matched")]
    medians = [
        results.row("summary", view=view, set=name).get("median_r")
        for view in ("all", "length_matched")
    ]
    if None in medians:
        return np.zeros(results.width, bool)
    before, after = (view["r"] - median for view, median in zip(views, medians, strict=True))
    rate = results.settings.false_discovery_rate
    moved, moved_still = (view["q"] < rate for view in views)
    with np.errstate(invalid="ignore", divide="ignore"):
        kept = after / before
    return np.asarray(moved & ((kept < 0) | (~moved_still & (kept < 0.5))))


def family_fades(results: Results, name: str) -> Array:
    """The families that at matched lengths keep under half of their distance from the median r."""
    family, distances = results.columns("family_members")["family"], []
    for view in ("all", "length_matched"):
        if (median := results.row("summary", view=view, set=name).get("median_r")) is None:
            return np.zeros(family.max() + 1, bool)
        concepts = results.columns("concepts", set=name, view=view)
        own, reference = (np.bincount(family, concepts[side]) for side in ("chi", "chi_reference"))
        with np.errstate(invalid="ignore", divide="ignore"):
            distances.append(np.log(own / reference) - median)
    before, after = distances
    return np.asarray(np.where(before > 0, after < before / 2, after > before / 2))


def _overview(results: Results, fading: dict[str, set[int]]) -> Table:
    names = sorted(results.against_reference, key=lambda name: name == results.held_out)
    summaries = {name: results.row("summary", view="all", set=name) for name in names}
    scale = scale_of(summaries.values(), "excess_low", "excess_high")
    rows: list[list[Cell]] = []
    for name, row in summaries.items():
        documents = f"{results.row('sets', set=name)['documents']:,} documents"
        is_noise = name == results.held_out
        ends = (row.get("excess_sd"), row.get("excess_low"), row.get("excess_high"))
        cells: list[Cell] = [
            Noted(name, f"{documents}, noise alone" if is_noise else documents),
            Interval(*ends, scale, "noise" if is_noise else "set", _set_fades(results, row)),
        ]
        for direction in _DIRECTIONS:
            top = results.rows("lists", set=name, list=f"moved_{direction}")[:_IN_OVERVIEW]
            cells.append(number(row.get(f"moved_{direction}")))
            cells.append(
                [Concept(e["concept"], name, e["concept"] in fading[name], True) for e in top]
            )
        rows.append(cells)
    any_absent = any(row.get("excess_sd") is None for row in summaries.values())
    return Table(
        f"How far each set is from {results.reference}",
        "Excess dispersion is the spread of r over concepts once sampling noise is taken out, with "
        "its 95% interval: at 0.7, a typical concept is twice or half as common. Up and down count "
        f"the concepts that moved, at a {results.settings.false_discovery_rate:.0%} false "
        "discovery rate, and are ranked by the cautious end of their intervals. Click any concept."
        + any_absent
        * " A dash means too few documents: Health says what was left out.",
        [
            "Set",
            "Excess dispersion",
            "Up",
            "Most over-represented",
            "Down",
            "Most under-represented",
        ],
        rows,
        words=(0, 1, 3, 5),
        if_empty="No other set has a document, so there is nothing to compare.",
    )


def _set_fades(results: Results, row: Row) -> bool:
    matched = results.row("summary", view="length_matched", set=row.get("set", ""))
    if row.get("excess_low") is None or matched.get("excess_low") is None:
        return False
    halved = matched["excess_sd"] < row["excess_sd"] / 2
    return bool(halved and matched["excess_low"] <= 0 < row["excess_low"])


def _moved_most(results: Results, name: str, fading: set[int]) -> list[Block]:
    summary = results.row("summary", view="all", set=name)
    none = "The sets are too small to test." if summary.get("median_r") is None else "None moved."

    def rows_of(labelled: list[tuple[Cell, Row]], direction: str) -> list[list[Cell]]:
        scale = scale_of([row for _, row in labelled], "r", "r_low", "r_high")
        return [
            [label, Interval(row["r"], row["r_low"], row["r_high"], scale, direction)]
            for label, row in labelled
        ]

    def concepts(direction: str) -> Table:
        entries = results.rows("lists", set=name, list=f"moved_{direction}")
        rows = rows_of(
            [(Concept(e["concept"], name, e["concept"] in fading), e) for e in entries[:_CONCEPTS]],
            direction,
        )
        more = Listed(name, f"moved_{direction}", len(entries)) if entries[_CONCEPTS:] else None
        title = f"{direction.title()}-represented in {name}"
        return Table(title, "", ["Concept", _R], rows, (0, 1), none, more)

    def families(direction: str) -> Table:
        entries = results.rows("families", set=name, moved=direction)
        entries.sort(key=lambda row: -row["r_low"] if direction == "over" else row["r_high"])
        faded = family_fades(results, name).tolist()
        labelled = [(Family(e["family"], name, faded[e["family"]]), e) for e in entries[:_FAMILIES]]
        rows = rows_of(list(labelled), direction)
        return Table("", "", ["Family of similar concepts", _R], rows, (0, 1))

    return [
        Beside([Group([concepts(direction), families(direction)]) for direction in _DIRECTIONS]),
        Folded(
            _other_rankings(results, name),
            f"Other rankings of {name}: by r alone, and by χ gained or lost",
        ),
    ]


def _other_rankings(results: Results, name: str) -> list[Block]:
    def table(which: str, columns: Formats, reading: str) -> Table:
        return list_table(results, name, which, LISTS[which], columns, reading)

    often = (
        f"Among concepts that fire in {results.settings.extreme_firing} documents on both sides."
    )
    both = CHI | {"χ reference": ("chi_reference", ".3g")} | R
    mass = "By the difference in χ, which favours dense concepts."
    return [
        Beside([table(f"extreme_{d}_filtered", R | FIRING | STAYS, often) for d in _DIRECTIONS]),
        Beside([table(which, both, mass) for which in ("mass_gain", "mass_loss")]),
        table("controls", both, "About as common as the gainers and losers, but with r near 0."),
    ]
