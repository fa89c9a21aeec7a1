"""The windows of text that the page quotes when `report.examples` is on."""

from typing import Any

from chiscope.report.text import visible
from chiscope.store.examples import strongest_examples
from chiscope.store.tables import Results

_PER_SET, _IN_ALL = 3, 40_000


def examples_of(results: Results) -> dict[str, list[list[Any]]]:
    """By listed concept, each set's windows: fewer where the page would grow too large."""
    lists = [results.columns("lists", set=name) for name in (results.reference, *results.compared)]
    concepts = sorted({int(c) for own in lists for c in own["concept"][own["list"] != "silent"]})
    count = min(max(_IN_ALL // max(len(concepts) * len(results.sets), 1), 1), _PER_SET)
    found = [
        strongest_examples(results.run.folder, results.dictionary, name, concepts, count).by_concept
        for name in results.sets
    ]
    return {
        str(concept): [
            [[peak, *map(visible, texts)] for peak, *texts in own.get(concept, [])] for own in found
        ]
        for concept in concepts
    }
