"""Merges duplicate concepts: rounds of a nearest-neighbour graph, Louvain and new labels."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import networkx as nx
import numpy as np

from chiscope.concepts.atlas import questions
from chiscope.concepts.atlas.clusters import label_of
from chiscope.concepts.atlas.kmeans import Floats, nearest
from chiscope.concepts.atlas.stored import label_text
from chiscope.concepts.atlas.vectors import Embed, Vectors
from chiscope.concepts.atlas.work import Model, Work
from chiscope.configs.atlas import Merging
from chiscope.store.folder import Folder

_SHOWN_LABELS = 24


class Concept(NamedTuple):
    name: str
    description: str
    clusters: list[int]
    uses: int
    """How often its tags were given."""

    @property
    def text(self) -> str:
        return label_text(self.name, self.description)


def communities(vectors: Floats, neighbours: int, least: float, seed: int) -> list[list[int]]:
    """The groups of several rows that Louvain finds among each row's near neighbours."""
    similarity, ids = nearest(vectors, vectors, min(neighbours + 1, len(vectors)))
    rows, places = np.nonzero((similarity >= least) & (ids != np.arange(len(ids))[:, None]))
    edges = (rows, ids[rows, places], similarity[rows, places])
    graph = nx.Graph()
    graph.add_weighted_edges_from(zip(*(each.tolist() for each in edges), strict=True))
    found = nx.community.louvain_communities(graph, seed=seed) if graph else []
    return sorted(sorted(group) for group in found if len(group) > 1)


def merged(
    work: Work, concepts: list[Concept], embed: Embed, model: Model, settings: Merging, seed: int
) -> list[Concept]:
    """The most used first."""
    concepts = _by_use(concepts)
    for turn in range(1, settings.rounds + 1):
        vectors = embed([concept.text for concept in concepts])
        with work.stage("Finding duplicates", len(concepts), "concepts") as advance:
            (groups,) = work.on_cpus(partial(_communities, settings, seed), [vectors])
            advance(len(concepts))
        if not groups:
            break
        members = [[concepts[row] for row in group] for group in groups]
        asked = [questions.relabelling([c.text for c in own[:_SHOWN_LABELS]]) for own in members]
        answers = questions.answers(model, f"merges/{turn}", asked)
        joined = [
            Concept(
                *label_of(values, (own[0].name, own[0].description)),
                sorted(cluster for each in own for cluster in each.clusters),
                sum(each.uses for each in own),
            )
            for own, values in zip(members, answers, strict=True)
        ]
        gone = {row for group in groups for row in group}
        concepts = _by_use([*joined, *(c for row, c in enumerate(concepts) if row not in gone)])
    return concepts


def _communities(settings: Merging, seed: int, folder: Folder, vectors: Vectors) -> list[list[int]]:
    return communities(vectors.read(folder), settings.neighbours, settings.similarity, seed)


def _by_use(concepts: Sequence[Concept]) -> list[Concept]:
    return sorted(concepts, key=lambda concept: (-concept.uses, concept.clusters))
