"""The three stages in order. Each step is skipped if its result is stored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from chiscope.concepts.atlas import questions
from chiscope.concepts.atlas.chunks import load_tokenizer
from chiscope.concepts.atlas.labelled import first_rows, label_chunks, pairs_of
from chiscope.concepts.atlas.layout import lay_out
from chiscope.concepts.atlas.library import build_library
from chiscope.concepts.atlas.outline import Node, read_outline
from chiscope.concepts.atlas.stored import LIBRARY, MANIFEST, TABLES, StoredAtlas, annotator_file
from chiscope.concepts.atlas.tags import TextFiles, tag_corpus, tagging_table, vocabulary
from chiscope.concepts.atlas.training import train_annotator
from chiscope.concepts.atlas.validation import validate
from chiscope.concepts.atlas.work import Model, Work, step_file
from chiscope.configs.atlas import Atlas, Training
from chiscope.configs.version import VERSION
from chiscope.store.checkpoints import ModelRef, find_model
from chiscope.store.folder import Folder

_SEARCHED_CHUNKS = 200_000
_EXAMPLES_PER_CONCEPT, _MANY_CONCEPTS = 3, 5000
_TESTED_EXAMPLES = 200


@dataclass(frozen=True)
class Inputs:
    """What the settings name beside corpora and language models, found before any work starts."""

    outline: list[Node]
    tokenizer: ModelRef
    embedder: ModelRef
    encoder: ModelRef

    @classmethod
    def of(cls, settings: Atlas) -> Self:
        names = (settings.tagging.tokenizer, settings.clustering.embedder, settings.encoder)
        inputs = cls(read_outline(settings.taxonomy.outline), *map(find_model, names))
        load_tokenizer(inputs.tokenizer)
        return inputs


def build_atlas(
    work: Work,
    texts: Mapping[str, TextFiles],
    inputs: Inputs,
    model: Model,
    judge: Model,
    settings: Atlas,
) -> StoredAtlas:
    folder, seed, training = work.folder, settings.seed, settings.annotator
    shards = tag_corpus(work, texts, inputs.tokenizer, model, settings)
    tags = vocabulary(work, shards, settings.clustering.min_count)
    library = build_library(
        work, tags, inputs.embedder, inputs.encoder, inputs.outline, model, settings
    )
    chunks = label_chunks(
        work, shards, library, training or Training(chunks=_SEARCHED_CHUNKS), seed
    )
    tables = {
        "library": library.concepts,
        "tagging": tagging_table(work, shards),
        "vocabulary": tags,
        "sweep": library.clusters.sweep,
        "clusters": library.clusters.clusters,
        "map": lay_out(work, library.vectors, seed),
    }
    annotator = None
    if training:
        models, limit = (inputs.encoder, inputs.tokenizer), min(map(settings.chunk_tokens, texts))
        annotator = train_annotator(work, library, chunks, models, limit, training, seed)
        tables["metrics"] = annotator_file(annotator, "metrics.parquet")
    checked = settings.validation
    examples = tables["examples"] = work.once(
        step_file("examples", chunks, annotator, checked.chunks),
        lambda: _examples(folder, chunks, annotator, library.vectors.count, checked.chunks),
    )
    asked = (judge.identity, questions.relevance("", "").key, checked.labels)
    tables["validation"] = work.once(
        step_file("validation", examples, asked),
        lambda: validate(
            _held_out(folder.read_parquet(examples))[: checked.chunks],
            folder.read_parquet(library.concepts),
            judge,
            settings,
        ),
    )
    _publish(folder, tables)
    facts = {"annotator": annotator, "tables": tables, "version": VERSION}
    folder.write_json(MANIFEST, facts | {"settings": settings.model_dump(mode="json")})
    return StoredAtlas(folder.url())


def _held_out(chunks: pa.Table) -> pa.Table:
    return chunks.filter(chunks["held_out"])


def _examples(
    folder: Folder, name: str, annotator: str | None, width: int, judged: int
) -> pa.Table:
    """The first held-out chunks, then the first few chunks of each concept."""
    chunks = first_rows(folder, name, _SEARCHED_CHUNKS)
    rows, concepts = map(np.asarray, pairs_of(chunks["concepts"]))
    order = np.argsort(concepts, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(concepts[order], concepts[order])
    typical = rows[order][ranks < (_EXAMPLES_PER_CONCEPT if width < _MANY_CONCEPTS else 1)]
    tested = np.arange(min(len(_held_out(chunks)), max(judged, _TESTED_EXAMPLES)))
    chosen = np.union1d(tested, typical)
    examples = chunks.take(chosen)
    if annotator:
        predictions = folder.read_parquet(annotator_file(annotator, "predictions.parquet"))
        predictions = predictions.take(pa.array(chosen, mask=chosen >= len(predictions)))
        for column in predictions.column_names:
            examples = examples.append_column(column, predictions[column])
    return examples


def _publish(folder: Folder, tables: Mapping[str, str]) -> None:
    """Copies under plain names. Each is read first, so that a damaged one is not passed on."""
    if "metrics" not in tables:
        folder.remove(f"{TABLES}/metrics.parquet")
    for name, file in tables.items():
        copy = LIBRARY if name == "library" else f"{TABLES}/{name}.parquet"
        folder.write_parquet(copy, folder.read_parquet(file))
