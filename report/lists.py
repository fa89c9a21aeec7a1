"""The stored lists of concepts: their titles, and the top of one as a table."""

from chiscope.report.blocks import Cell, Concept, Formats, Listed, Table, figures_of
from chiscope.store.tables import Results

LISTS = {
    "moved_over": "Moved most, up",
    "moved_under": "Moved most, down",
    "extreme_over": "Highest r",
    "extreme_under": "Lowest r",
    "extreme_over_filtered": "Highest r, firing often",
    "extreme_under_filtered": "Lowest r, firing often",
    "mass_gain": "Gained most χ",
    "mass_loss": "Lost most χ",
    "controls": "Unmoved controls",
    "random_over": "Random, class over",
    "random_middle": "Random, class middle",
    "random_under": "Random, class under",
    "missing_from_set_extreme": "Missing from the set, extreme",
    "missing_from_set_filtered": "Missing from the set, firing often",
    "missing_from_set_random": "Missing from the set, random",
    "missing_from_reference_extreme": "Missing from the reference, extreme",
    "missing_from_reference_filtered": "Missing from the reference, firing often",
    "missing_from_reference_random": "Missing from the reference, random",
    "most_covered": "Most covered",
    "least_covered": "Least covered",
    "silent": "Never firing",
}

R = {"r": ("r", "+.2f")}
CHI = {"χ": ("chi", ".3g")}
FIRING = {"Documents": ("firing_documents", ",.0f")}
STAYS = {"Stays": ("stays", ".0%")}
_SHOWN = 10


def list_table(
    results: Results, name: str, which: str, title: str, columns: Formats, reading: str = ""
) -> Table:
    entries = results.rows("lists", set=name, list=which)
    rows: list[list[Cell]] = [
        [Concept(row["concept"], name, own=which.endswith("covered")), *figures_of(row, columns)]
        for row in entries[:_SHOWN]
    ]
    more = Listed(name, which, len(entries)) if len(entries) > _SHOWN else None
    return Table(title, reading, ["Concept", *columns], rows, if_empty="There is none.", more=more)
