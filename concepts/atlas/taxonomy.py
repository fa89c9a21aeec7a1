"""Places each concept in a classification, one level at a time."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from chiscope.concepts.atlas import questions
from chiscope.concepts.atlas.outline import Node
from chiscope.concepts.atlas.work import Model

Floats = NDArray[np.float32]

STAY = "None of these"
_BLOCK = 1 << 24


class Taxonomy:
    """Its `texts` are in depth-first order, so those of a class and all below it lie together."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.children: dict[str | None, list[Node]] = defaultdict(list)
        for node in nodes:
            self.children[node.parent].append(node)
        self.texts: list[str] = []
        self._own: dict[str, slice] = {}
        self._all: dict[str, slice] = {}
        for node in self.children[None]:
            self._visit(node, None)

    def _visit(self, node: Node, parent: Node | None) -> None:
        """Many classes are called "General" or "History", which says little without the parent."""
        start = len(self.texts)
        self.texts += [
            f"{node.subject} ({parent.subject})" if parent else node.subject,
            *node.hints,
        ]
        self._own[node.id] = slice(start, len(self.texts))
        for child in self.children[node.id]:
            self._visit(child, node)
        self._all[node.id] = slice(start, len(self.texts))

    def place(
        self, labels: Sequence[str], vectors: Floats, classes: Floats, model: Model, candidates: int
    ) -> list[list[str]]:
        """Each concept's path. `classes` embeds `texts`. If an answer fails, the nearest counts."""
        paths: list[list[Node]] = [[] for _ in labels]
        moving, level = list(range(len(labels))), 0
        while moving:
            at: dict[Node | None, list[int]] = defaultdict(list)
            for concept in moving:
                at[paths[concept][-1] if level else None].append(concept)
            offers = {
                concept: ranked[:candidates]
                for node, own in at.items()
                for concept, ranked in zip(
                    own, self._rank(node, vectors[own], classes), strict=True
                )
            }
            titles = {c: [n.title if n else STAY for n in own] for c, own in offers.items()}
            unsure = [concept for concept in moving if len(offers[concept]) > 1]
            asked = [
                questions.placing(labels[c], [n.title for n in paths[c]], sorted(titles[c]))
                for c in unsure
            ]
            level += 1
            answers = zip(unsure, questions.answers(model, f"taxonomy/{level}", asked), strict=True)
            chosen = {c: titles[c].index(values["class"]) for c, values in answers if values}
            steps = {c: step for c in moving if (step := offers[c][chosen.get(c, 0)])}
            for concept, step in steps.items():
                paths[concept].append(step)
            moving = [concept for concept, step in steps.items() if self.children[step.id]]
        return [[node.title for node in path] for path in paths]

    def _rank(self, node: Node | None, vectors: Floats, classes: Floats) -> list[list[Node | None]]:
        """The children, by the nearest class at or below each. None stands for `node` itself."""
        children = self.children[node.id if node else None]
        options: list[Node | None] = [None, *children] if node else [*children]
        spans = [self._own[node.id]] if node else []
        spans += [self._all[child.id] for child in children]
        below = classes[spans[0].start : spans[-1].stop]
        starts = [span.start - spans[0].start for span in spans]
        blocks = np.array_split(vectors, len(vectors) * len(below) // _BLOCK + 1)
        best = np.concatenate([np.maximum.reduceat(b @ below.T, starts, axis=1) for b in blocks])
        return [[options[i] for i in row] for row in np.argsort(-best, kind="stable").tolist()]
