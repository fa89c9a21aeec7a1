"""A judge's rating, from 1 to 5, of the labels that each stage gives the same chunks."""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from chiscope.concepts.atlas import questions
from chiscope.concepts.atlas.stored import STAGES, VALIDATION, label_text
from chiscope.concepts.atlas.tags import clipped
from chiscope.concepts.atlas.work import Model
from chiscope.configs.atlas import Atlas
from chiscope.store.hashing import generator

_CONTROL_TRIES = 16


def validate(chunks: pa.Table, library: pa.Table, judge: Model, settings: Atlas) -> pa.Table:
    """Each chunk also gets a `control`: another chunk's label, which a sound judge rates low."""
    rows, named = chunks.to_pylist(), library.to_pydict()
    labels = list(map(label_text, named["name"], named["description"]))
    judged: list[dict[str, Any]] = []
    for stage, column in zip(STAGES, ("tags", "concepts", "predicted"), strict=True):
        given = [row.get(column) or [] for row in rows]
        given = given if column == "tags" else [[labels[c] for c in own] for own in given]
        pairs = list(_pairs(given, settings.validation.labels, settings.seed))
        asked = [
            questions.relevance(
                clipped(rows[i]["text"], settings.chunk_tokens(rows[i]["domain"])), s
            )
            for i, s, _ in pairs
        ]
        answers = questions.answers(judge, "validation", asked)
        judged += [
            {"stage": stage, "chunk": chunk, "domain": rows[chunk]["domain"], "label": label}
            | {"control": control, "score": values and values[questions.RELEVANCE.name]}
            | {"labelled_by": judge.name}
            for (chunk, label, control), values in zip(pairs, answers, strict=True)
        ]
    return pa.Table.from_pylist(judged, VALIDATION)


def _pairs(given: Sequence[list[str]], most: int, seed: int) -> Iterator[tuple[int, str, bool]]:
    every = [label for own in given for label in own]
    for chunk, own in enumerate(given):
        random = generator(seed, "validation", chunk)
        yield from ((chunk, own[i], False) for i in sorted(random.permutation(len(own))[:most]))
        others = [every[i] for i in random.integers(len(every), size=_CONTROL_TRIES)] if own else []
        yield from [(chunk, label, True) for label in others if label not in own][:1]
