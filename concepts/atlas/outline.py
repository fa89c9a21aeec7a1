"""A classification: the Library of Congress's top classes, or an outline from a file."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from chiscope.configs.errors import UserError
from chiscope.configs.section import as_list
from chiscope.report.text import visible
from chiscope.store.corpus.formats import read_chunks
from chiscope.store.corpus.json_rows import parse, problem_of
from chiscope.store.corpus.listing import CorpusFile, list_files

MOST_CLASSES = 100_000
MOST_LEVELS = 32
_MOST_CHARACTERS = 32 << 20

_TOP_CLASSES = {
    "A": "General works: encyclopedias, museums, periodicals",
    "B": "Philosophy, psychology and religion: ethics, logic, emotions, mythology",
    "C": "Auxiliary sciences of history: archaeology, genealogy, biography",
    "D": "World history: ancient history, medieval history, empires, wars",
    "E": "History of the Americas: United States history, Native Americans",
    "F": "Local history of the Americas: Canada, Latin America, American states",
    "G": "Geography, anthropology and recreation: travel, environment, sports, games, rivers",
    "H": "Social sciences: economics, finance, business, shopping, family, society, transport",
    "J": "Political science: government, elections, international relations",
    "K": "Law: courts, contracts, crime, rights",
    "L": "Education: schools, teaching, universities",
    "M": "Music: songs, instruments, concerts",
    "N": "Fine arts: painting, architecture, design",
    "P": "Language and literature: linguistics, fiction, poetry, film, journalism",
    "Q": "Science: mathematics, arithmetic, geometry, computer science, programming, astronomy, "
    "physics, chemistry, geology, climate, biology, genetics, animals",
    "R": "Medicine: health, diseases, drugs, nutrition",
    "S": "Agriculture: farming, gardening, forestry, pets, fishing",
    "T": "Technology: engineering, electronics, the internet, cars, manufacturing, cooking, crafts",
    "U": "Military science: armies, weapons",
    "V": "Naval science: navies, ships, navigation",
    "Z": "Bibliography and library science: books, publishing, libraries",
}
"""After each colon are some subjects of the class, by which a concept can be near to it."""


class Node(NamedTuple):
    id: str
    subject: str
    parent: str | None
    hints: tuple[str, ...] = ()

    @property
    def title(self) -> str:
        return self.subject if self.id == self.subject else f"{self.id} {self.subject}"


def read_outline(url: str | None) -> list[Node]:
    """Every class, each after its parent."""
    tops = {}
    for letter, text in _TOP_CLASSES.items():
        subject, _, hints = text.partition(": ")
        tops[letter] = Node(letter, subject, None, tuple(hints.split(", ")))
    if url is None:
        return list(tops.values())
    try:
        return _tree(_rows(url), tops)
    except (ValueError, RecursionError) as error:
        raise UserError(f"taxonomy.outline: {url}: {problem_of(error)}.") from None


def _rows(url: str) -> Iterator[dict[str, Any]]:
    for file in list_files([url]).files:
        if file.format == "text":
            raise ValueError("use JSON, JSON Lines, CSV, TSV or Parquet")
        for row in _grouped(file) or _listed(file):
            if not isinstance(row, dict):
                raise ValueError("each class is a row with `id`, `subject` and `parent`")
            yield {key.strip().lower(): value for key, value in row.items()}


def _listed(file: CorpusFile) -> Iterator[Any]:
    for chunk in read_chunks(file, ["subject", "id", "parent", "parents", "prefix"], 0):
        yield from (parse(row) if isinstance(row, bytes) else row for row in chunk.rows)


def _grouped(file: CorpusFile) -> list[Any]:
    """The rows of one JSON object that holds a list of them under each key."""
    if ".json." not in f"{file.name.lower()}.":
        return []
    (whole,) = read_chunks(replace(file, format="text"), ["text"], _MOST_CHARACTERS)
    if len(text := whole.rows[0]["text"]) > _MOST_CHARACTERS:
        raise ValueError(f"it is over {_MOST_CHARACTERS >> 20} MiB, the limit")
    groups = parse(text.encode())
    return [r for own in groups.values() for r in as_list(own)] if isinstance(groups, dict) else []


def _cell(value: Any) -> str:
    if isinstance(value, float):  # as pandas stores whole numbers once one is missing
        value = None if math.isnan(value) else str(value).removesuffix(".0")
    return "" if value is None else visible(" ".join(str(value).split()))


def _tree(rows: Iterator[dict[str, Any]], tops: dict[str, Node]) -> list[Node]:
    """A row may list all its ancestors, of which the deepest is its parent."""
    nodes: dict[str, Node] = {}
    above: dict[str, list[str]] = defaultdict(list)
    for number, row in enumerate(rows, 1):
        if not (subject := _cell(row.get("subject"))):
            raise ValueError(f"class {number:,} has no `subject`")
        if (own := _cell(row.get("id")) or subject) in nodes:
            raise ValueError(f"the id {own!r} appears twice")
        if number > MOST_CLASSES:
            raise ValueError(f"it has over {MOST_CLASSES:,} classes, the limit")
        given = as_list(row.get("parents") or row.get("parent"))
        nodes[own], above[own] = Node(own, subject, None), list(filter(None, map(_cell, given)))
        if not above[own] and (letter := _cell(row.get("prefix"))[:1]) in tops.keys() - {own}:
            above[own] = [letter]
    if not nodes:
        raise ValueError("it has no classes")
    depths: dict[str, int] = {}
    try:
        order = list(TopologicalSorter(above).static_order())
    except CycleError as error:
        raise ValueError(f"{error.args[1][0]!r} is its own ancestor") from None
    tree = []
    for own in order:
        if not (node := nodes.get(own) or tops.get(own)):
            raise ValueError(f"no class has the id {own!r}, which is given as a parent")
        parent = max(above[own], key=depths.__getitem__, default=None)
        depths[own] = depths[parent] + 1 if parent else 1
        if depths[own] > MOST_LEVELS:
            raise ValueError(f"it has over {MOST_LEVELS} levels, the limit")
        tree.append(node._replace(parent=parent))
    return sorted(tree, key=lambda node: (depths[node.id], node.id))
