"""Stage 2: from a vocabulary of tags to the library."""

from collections.abc import Sequence
from functools import partial
from itertools import chain, islice, zip_longest
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from chiscope.concepts.atlas import questions
from chiscope.concepts.atlas.clusters import SHOWN_TAGS, Clusters, find_clusters
from chiscope.concepts.atlas.merging import Concept, merged
from chiscope.concepts.atlas.outline import Node
from chiscope.concepts.atlas.stored import LIBRARY_COLUMNS, label_text
from chiscope.concepts.atlas.taxonomy import Taxonomy
from chiscope.concepts.atlas.vectors import Vectors, embed_column, embed_texts
from chiscope.concepts.atlas.work import Model, Work, step_file
from chiscope.configs.atlas import Atlas
from chiscope.store.checkpoints import ModelRef


class Library(NamedTuple):
    """Stored tables, and the concepts' embeddings."""

    concepts: str
    vocabulary: str
    clusters: Clusters
    vectors: Vectors


def build_library(
    work: Work,
    vocabulary: str,
    embedder: ModelRef,
    encoder: ModelRef,
    outline: Sequence[Node],
    model: Model,
    settings: Atlas,
) -> Library:
    tags = embed_column(work, embedder, vocabulary, "tag", "Embedding tags")
    clusters = find_clusters(work, vocabulary, tags, model, settings)
    embed = partial(embed_texts, work, encoder)

    def concepts_table() -> pa.Table:
        kept = work.folder.read_parquet(clusters.clusters).filter(pc.field("kept")).to_pylist()
        concepts = [Concept(c["name"], c["description"], [c["cluster"]], c["uses"]) for c in kept]
        concepts = merged(work, concepts, embed, model, settings.merging, settings.seed)
        texts, taxonomy = [concept.text for concept in concepts], Taxonomy(outline)
        vectors, classes = (embed(each).read(work.folder) for each in (texts, taxonomy.texts))
        paths = taxonomy.place(texts, vectors, classes, model, settings.taxonomy.candidates)
        top = {each["cluster"]: each["top_tags"] for each in kept}
        rows = [
            concept._asdict()
            | {"concept": index, "taxonomy": path, "labelled_by": model.name}
            | {"top_tags": _in_turns([top[cluster] for cluster in concept.clusters])}
            for index, (concept, path) in enumerate(zip(concepts, paths, strict=True))
        ]
        return pa.Table.from_pylist(rows, LIBRARY_COLUMNS)

    asked = (questions.relabelling([]).key, questions.placing("", [], []).key)
    recipe = (
        settings.merging.model_dump(),
        list(map(tuple, outline)),
        settings.taxonomy.candidates,
    )
    name = step_file("library", clusters.clusters, encoder.identity, asked, recipe)
    table = work.folder.read_parquet(work.once(name, concepts_table)).to_pydict()
    vectors = embed(list(map(label_text, table["name"], table["description"])))
    return Library(name, vocabulary, clusters, vectors)


def _in_turns(lists: list[list[str]]) -> list[str]:
    return list(islice(filter(None, chain(*zip_longest(*lists))), SHOWN_TAGS))
