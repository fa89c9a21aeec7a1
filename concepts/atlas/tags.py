"""Stage 1: from documents to chunks, and from chunks to tags."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chiscope.concepts.atlas import questions
from chiscope.concepts.atlas.chunks import chunk_spans, load_tokenizer
from chiscope.concepts.atlas.vectors import SHARD_ROWS
from chiscope.concepts.atlas.work import Model, Work, batched, step_file
from chiscope.concepts.language.questions import Answer, Question, Texts
from chiscope.configs.atlas import Atlas
from chiscope.configs.errors import UserError
from chiscope.configs.tag_schemas import HEADS
from chiscope.report.text import file_name
from chiscope.store.checkpoints import ModelRef
from chiscope.store.folder import Folder
from chiscope.store.hashing import digest, generator

TextFiles = Sequence[tuple[str, int]]
"""Text shards, each with how many of its documents are taken."""

CHUNKS = pa.schema(
    {"domain": pa.string(), "id": pa.string(), "group": pa.uint64()}
    | {"start": pa.int32(), "stop": pa.int32(), "text": pa.large_string()}
)
TAGS = pa.schema({"tags": pa.list_(pa.string())} | dict.fromkeys((*HEADS, "failure"), pa.string()))
SHARDS_PER_TASK = 32

_CHARACTERS_PER_TOKEN = 16
_LONGEST_TAG = 80
_TASKS_PER_MERGE = 16


class Tagged(NamedTuple):
    """A shard's chunks and their tags: two files whose rows correspond."""

    domain: str
    chunks: str
    tags: str
    rows: int


class _Cutting(NamedTuple):
    domain: str
    texts: str
    documents: int
    limit: int
    per_document: int | None
    seed: int


def normalised(tag: str) -> str:
    """In lower case, with punctuation as spaces. C, C++ and C# stay apart."""
    plain = unicodedata.normalize("NFKC", tag).casefold().replace("\\n ", " ")
    plain = plain.replace("'", "").replace("’", "")
    kept = (c if c in "+#" or unicodedata.category(c)[0] in "LMN" else " " for c in plain)
    return " ".join(filter(None, (word.lstrip("+#") for word in "".join(kept).split())))


def clipped(text: str, chunk_tokens: int) -> str:
    """A chunk as a model is shown it. One line can be far longer than the limit."""
    return text[: _CHARACTERS_PER_TOKEN * chunk_tokens]


def tag_corpus(
    work: Work, texts: Mapping[str, TextFiles], tokenizer: ModelRef, model: Model, settings: Atlas
) -> list[Tagged]:
    cuttings = [
        _Cutting(name, *file, settings.chunk_tokens(name), own.chunks_per_document, settings.seed)
        for name, own in settings.domains.items()
        for file in texts[name]
    ]
    files = {step_file("chunks", tokenizer.identity, *each): each for each in cuttings}
    work.fill("Chunking", "shards", files, partial(work.on_cpus, partial(_cut, tokenizer)))
    asking = {name: questions.tagging(settings.schema_of(name), settings.tagging) for name in texts}
    shards = []
    for file, each in files.items():
        tags = step_file("tags", file, model.identity, asdict(asking[each.domain]("")))
        shards.append(Tagged(each.domain, file, tags, work.rows(file)))
    if not any(shard.rows for shard in shards):
        raise UserError("domains: the documents hold no text that could be cut into chunks.")
    stored = work.stored(shard.tags for shard in shards)
    for name in texts:
        for index, wave in enumerate(_waves([each for each in shards if each.domain == name])):
            if left := [shard for shard in wave if shard.tags not in stored]:
                topic = f"tags/{file_name(name)}/{index:05d}"
                _tag(work.folder, left, asking[name], partial(model.ask, topic), settings)
    return shards


def vocabulary(work: Work, shards: Sequence[Tagged], min_count: int) -> str:
    """A table of each `tag` and the `chunks` that have it, the most frequent first."""

    def counted() -> pa.Table:
        groups = batched([shard.tags for shard in shards], SHARDS_PER_TASK)
        held: list[pa.Table] = []
        with work.stage("Counting tags", len(groups), "tasks") as advance:
            for counts in work.on_cpus(_count, groups):
                held.append(counts)
                held = [_summed(held)] if len(held) > _TASKS_PER_MERGE else held
                advance(1)
        frequent = _summed(held).filter(pc.field("chunks") >= min_count)
        return frequent.sort_by([("chunks", "descending"), ("tag", "ascending")])

    name = step_file("vocabulary", [shard.tags for shard in shards], min_count)
    return work.once(name, counted, row_group_size=SHARD_ROWS)


def tagging_table(work: Work, shards: Sequence[Tagged]) -> str:
    """Per domain: its chunks, their tags, and how many answers failed in each way."""

    def tallied() -> pa.Table:
        tallies = {shard.domain: Counter[str]() for shard in shards}
        for shard in shards:
            facts = work.folder.read_parquet(shard.tags, ["tags", "failure"])
            tallies[shard.domain].update(facts["failure"].drop_null().to_pylist())
            tallies[shard.domain].update(
                chunks=len(facts), tags=len(pc.list_flatten(facts["tags"]))
            )
        columns = ("chunks", "tags", "refused", "cut_off", "malformed", "rejected")
        rows = [{"domain": d} | {c: tally[c] for c in columns} for d, tally in tallies.items()]
        return pa.Table.from_pylist(rows)

    return work.once(step_file("tagging", [shard.tags for shard in shards]), tallied)


def _cut(tokenizer: ModelRef, folder: Folder, piece: tuple[str, _Cutting]) -> None:
    name, cutting = piece
    documents = folder.read_parquet(cutting.texts, ["id", "cluster", "text"])[: cutting.documents]
    ids, clusters, texts = (column.to_pylist() for column in documents.columns)
    every = chunk_spans(texts, load_tokenizer(tokenizer), cutting.limit)
    rows = []
    for own_id, cluster, text, spans in zip(ids, clusters, texts, every, strict=True):
        key = digest(cluster or text)  # what is held out together
        if cutting.per_document:
            drawn = generator(cutting.seed, text).permutation(len(spans))[: cutting.per_document]
            spans = spans[np.sort(drawn)]
        rows += [(cutting.domain, own_id, key, a, b, text[a:b]) for a, b in spans.tolist()]
    named = [dict(zip(CHUNKS.names, row, strict=True)) for row in rows]
    folder.write_parquet(name, pa.Table.from_pylist(named, CHUNKS), once=True)


def _waves(shards: Sequence[Tagged]) -> Iterator[list[Tagged]]:
    """Finished shards count too, so that a resumed run finds its answers under the same topics."""
    wave: list[Tagged] = []
    for shard in shards:
        if wave and sum(each.rows for each in wave) + shard.rows > questions.WAVE:
            yield wave
            wave = []
        wave.append(shard)
    yield wave


def _tag(
    folder: Folder,
    shards: Sequence[Tagged],
    question_for: Callable[[str], Question],
    ask: Callable[[Sequence[Question]], list[Answer]],
    settings: Atlas,
) -> None:
    domain = shards[0].domain
    columns = (folder.read_parquet(shard.chunks, ["text"])["text"] for shard in shards)
    texts = (clipped(t, settings.chunk_tokens(domain)) for c in columns for t in c.to_pylist())
    answers = ask([question_for(text) for text in texts])
    failures = Counter(answer.failure for answer in answers if not answer.values)
    # A few chunks prove little, and a domain's last wave may hold no more.
    if failures.total() > settings.tagging.max_failures * max(len(answers), 20):
        raise UserError(
            f"domains.{domain}: {failures.total():,} of {len(answers):,} chunks got no tags, most "
            f"often as {failures.most_common(1)[0][0]}. Choose another `language_model`, or raise "
            "`tagging.max_failures`. The answers so far are stored."
        )
    names = [field.name for field in question_for("").fields if isinstance(field, Texts)]
    rows = (_row(answer, names) for answer in answers)
    for shard in shards:
        table = pa.Table.from_pylist(list(islice(rows, shard.rows)), TAGS)
        folder.write_parquet(shard.tags, table, once=True)


def _row(answer: Answer, fields: Sequence[str]) -> dict[str, object]:
    if not (values := answer.values):
        return {"tags": [], "failure": answer.failure}
    tags = dict.fromkeys(normalised(tag) for name in fields for tag in values[name])
    kept = [tag for tag in tags if len(tag) <= _LONGEST_TAG and any(map(str.isalpha, tag))]
    return {"tags": kept} | {head: values.get(head) for head in HEADS}


def _count(folder: Folder, files: Sequence[str]) -> pa.Table:
    tags = pa.concat_tables(folder.read_parquet(file, ["tags"]) for file in files)["tags"]
    counts = pc.value_counts(pc.list_flatten(tags))
    return pa.table({"tag": counts.field("values"), "chunks": counts.field("counts")})


def _summed(counts: Sequence[pa.Table]) -> pa.Table:
    sums = pa.concat_tables(counts).group_by("tag").aggregate([("chunks", "sum")])
    return pa.table({"tag": sums["tag"], "chunks": sums["chunks_sum"]})
