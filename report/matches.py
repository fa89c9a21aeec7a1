"""The concepts that moved most, each beside its match in the other kind of dictionary."""

from chiscope.analysis.matches import MIN_SHARED
from chiscope.report.blocks import Beside, Cell, Concept, Noted, PerSet, Section, Table, signed
from chiscope.report.labels import best_names
from chiscope.store.tables import Results

_SHOWN = 10


def section(results: Results) -> Section | None:
    if not (matches := matches_of(results)):
        return None

    def table(name: str, title: str, way: str) -> Table:
        rows: list[list[Cell]] = []
        for row in results.rows("lists", set=name, list=title)[:_SHOWN]:
            match = Noted(*matches.get(row["concept"], ("No match", "")))
            rows.append([Concept(row["concept"], name), match, signed(row["r"])])
        return Table(f"{way} in {name}", "", ["Concept", "Match", "r"], rows, words=(0, 1))

    def tables(name: str) -> list[Beside]:
        return [Beside([table(name, "moved_over", "Up"), table(name, "moved_under", "Down")])]

    lead = (
        "An SAE's latent and a library's concept match if they are strong in the same documents. "
        f"Each is shown with its best, among those that share {MIN_SHARED} documents with it. "
        "A low correlation means that the other dictionary has nothing like it."
    )
    return Section([PerSet(results.compared, tables)], "matches", "Matches", lead)


def matches_of(results: Results) -> dict[int, tuple[str, str]]:
    """By concept: what its best match is called, and how good it is."""
    rows = sorted(results.rows("matches"), key=lambda row: row["correlation"])
    others = {row["other_dictionary"] for row in rows}
    names = {other: best_names(Results(results.run, other)) for other in others}
    return {
        row["concept"]: (
            names[row["other_dictionary"]].get(
                row["other_concept"], f"Latent {row['other_concept']}"
            ),
            f"{row['other_dictionary']} {row['other_concept']}: correlation "
            f"{row['correlation']:.2f}, {row['shared_documents']:,} shared documents",
        )
        for row in rows
    }
