"""The settings of `chiscope atlas` and `chiscope annotate`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from chiscope.configs.bundled import PREFIX
from chiscope.configs.cluster import Cluster
from chiscope.configs.errors import suggestion
from chiscope.configs.language import Budget, LanguageModel
from chiscope.configs.section import Section, as_list
from chiscope.configs.sets import AnySet, Corpus, CorpusSet, Documents, MixSet
from chiscope.configs.tag_schemas import HEADS, SCHEMAS, Head, TagSchema

ENCODER = "Qwen/Qwen3-Embedding-0.6B"
SAMPLE = PREFIX + "atlas-sample"
_SAMPLE_FILE = Path(__file__).parent / "jobs" / "atlas" / "sample.jsonl"

Score = Annotated[float, Field(ge=1, le=10)]
Clusters = Annotated[int, Field(ge=2, le=1_000_000)]
Characters = Annotated[int, Field(ge=64, le=1 << 26)]
Labels = Annotated[list[Annotated[str, Field(min_length=1)]], Field(min_length=2, max_length=50)]


def _with_sample(files: list[str]) -> list[str]:
    return [str(_SAMPLE_FILE) if name == SAMPLE else name for name in files]


class Domain(Corpus):
    """A corpus of one kind of text."""

    kind: str | None = None
    """Its tag schema. By default, the one of the domain's own name."""
    documents: Documents | None = None
    """The size of a seeded sample. By default, every document is read."""
    chunk_tokens: Annotated[int, Field(ge=8, le=8192)] | None = None
    """The most tokens that consecutive sentences are joined to. By default, the schema's."""
    chunks_per_document: PositiveInt | None = None
    """The size of a seeded sample of each document's chunks. By default, all are tagged."""

    def corpus(self) -> CorpusSet:
        shared = self.model_dump(include={*Corpus.model_fields, "documents"}, exclude_unset=True)
        return CorpusSet.model_validate(shared | {"files": _with_sample(self.files)})


class Tagging(Section):
    """From documents to tags."""

    tokenizer: str = ENCODER
    """The model whose tokens measure chunks."""
    fields: PositiveInt | None = None
    """How many of each schema's fields are asked for, from the first. By default, all."""
    tags_per_field: Annotated[int, Field(ge=1, le=16)] = 3
    """The most tags in a field."""
    labels: dict[Head, Labels] = {}
    """A head's labels, in place of the built-in ones."""
    max_failures: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The share of chunks without a valid answer at which the run stops."""

    def options(self, head: Head) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.labels.get(head, HEADS[head][1])))


class Clustering(Section):
    """From tags to clusters."""

    embedder: str = "sentence-transformers/all-mpnet-base-v2"
    """The sentence-transformers model that embeds tags."""
    min_count: PositiveInt = 1
    """Tags on fewer chunks are left out."""
    k: Clusters | Literal["auto"] = 80_000
    """The number of clusters. `auto` takes the least in the sweep where coherence levels off."""
    sweep: Annotated[list[Clusters], BeforeValidator(as_list), Field(max_length=64)] = [
        *(100, 500, 1_000, 10_000, 20_000, 30_000, 50_000, 80_000, 100_000)
    ]
    """Values of k that are scored."""
    sweep_clusters: PositiveInt = 200
    """How many clusters are judged at each of them."""
    plateau: NonNegativeFloat = 0.1
    """How far below the sweep's best coherence that of `k: auto` may be."""
    iterations: Annotated[int, Field(ge=1, le=1000)] = 20
    """Of k-means."""
    fit_tags: Annotated[int, Field(ge=8)] = 4_000_000
    """The most tags that k-means is fitted on, all in one machine's memory."""


class Coherence(Section):
    """The least rating from 1 to 10 that keeps a cluster, for each sample of its tags."""

    core: Score = 9
    """The tags nearest to the centroid."""
    random: Score = 8
    """A uniform sample."""
    edge: Score = 7
    """The farthest tags."""
    tags: Annotated[int, Field(ge=2, le=100)] = 10
    """The size of each sample."""


class Merging(Section):
    """From labelled clusters to distinct concepts."""

    label_tags: Annotated[int, Field(ge=1, le=500)] = 100
    """The tags that a label is written from, drawn by frequency."""
    neighbours: Annotated[int, Field(ge=1, le=1000)] = 20
    """The nearest concepts that each one may be joined to."""
    similarity: Annotated[float, Field(gt=0, le=1)] = 0.85
    """The least cosine between two joined concepts' names and descriptions."""
    rounds: Annotated[int, Field(ge=0, le=20)] = 3
    """The most rounds of merging and relabelling."""


class Placing(Section):
    """Where concepts stand in a taxonomy."""

    outline: str | None = None
    """A file of classes. By default, the Library of Congress's top classes."""
    candidates: Annotated[int, Field(ge=1, le=50)] = 21
    """The nearest classes among which the model chooses at each level. With 1, it is not asked."""


class Training(Section):
    """How the annotator learns."""

    chunks: Annotated[int, Field(ge=16)] = 2_300_000
    """About the most chunks that it is trained and tested on."""
    held_out: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share of documents that is kept for testing."""
    epochs: PositiveFloat = 1
    """How many times as many chunks are drawn as there are."""
    min_steps: PositiveInt = 200
    """A small corpus is gone through again until there were this many steps."""
    batch: Annotated[int, Field(ge=2, le=65_536)] = 128
    """Chunks per step."""
    learning_rate: PositiveFloat = 1e-3
    """Of the label embeddings, the trunk and the heads."""
    encoder_learning_rate: NonNegativeFloat = 2e-5
    """0 leaves the encoder as it is, which is much faster."""
    rarity: Annotated[float, Field(ge=0, le=1)] = 0.5
    """A chunk is drawn in proportion to its rarest concept's count, to the power of minus this."""
    negatives: Annotated[int, Field(ge=0, le=1024)] = 8
    """Unlabelled concepts per chunk that the masked BCE takes for absent."""
    pu_weight: NonNegativeFloat = 1
    """Of the non-negative PU loss, beside the masked BCE."""
    tag_recall: Annotated[float, Field(gt=0, le=1)] = 0.5
    """The share of a chunk's true concepts that its tags are taken to name."""


class Validation(Section):
    """The judged check of each stage."""

    chunks: Annotated[int, Field(ge=0, le=20_000)] = 1000
    """The chunks that are judged at each stage."""
    labels: Annotated[int, Field(ge=1, le=32)] = 5
    """The most labels that are judged per chunk."""
    judge: LanguageModel | None = None
    """By default, `language_model`."""


class Atlas(Section):
    """A corpus, and how a concept library and an annotator are made of it."""

    output: Annotated[str, Field(min_length=1)]
    """The run folder: a path or any fsspec URL."""
    domains: Annotated[dict[str, Domain], Field(min_length=1, max_length=256)]
    """The corpora, by name."""
    language_model: LanguageModel = LanguageModel(
        model="mistralai/Mistral-Small-3.1-24B-Instruct-2503"
    )
    """What writes the tags, ratings and labels."""
    budget: Budget = Budget()
    """What an endpoint may cost."""
    encoder: str = ENCODER
    """The sentence-transformers model that embeds concepts, and that the annotator starts from."""
    schemas: dict[str, TagSchema] = {}
    """Tag schemas, beside or in place of the built-in ones."""
    characters: Characters = 1 << 20
    """Where documents are cut."""
    tagging: Tagging = Tagging()
    clustering: Clustering = Clustering()
    coherence: Coherence = Coherence()
    merging: Merging = Merging()
    taxonomy: Placing = Placing()
    annotator: Training | None = Training()
    """`null` stops at the library."""
    validation: Validation = Validation()
    seed: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    """Decides every sample, k-means, Louvain and training."""
    cluster: Cluster = Cluster()
    """How the work is spread."""

    @field_validator("language_model", mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        return {"model": given} if isinstance(given, str) else given

    @model_validator(mode="after")
    def _check_kinds(self) -> Self:
        known = SCHEMAS | self.schemas
        for name, domain in self.domains.items():
            if (kind := domain.kind or name) not in known:
                hint = suggestion(kind, known)
                raise ValueError(f"domains.{name}.kind: there is no tag schema {kind!r}. {hint}")
        if self.clustering.k == "auto" and not self.clustering.sweep:
            raise ValueError("clustering.sweep: `k: auto` needs values to choose from")
        return self

    def schema_of(self, domain: str) -> TagSchema:
        return (SCHEMAS | self.schemas)[self.domains[domain].kind or domain]

    def chunk_tokens(self, domain: str) -> int:
        return self.domains[domain].chunk_tokens or self.schema_of(domain).chunk_tokens


class Annotation(Section):
    """Corpora, and the atlas whose annotator reads them."""

    output: Annotated[str, Field(min_length=1)]
    """The run folder: a path or any fsspec URL."""
    atlas: Annotated[str, Field(min_length=1)]
    """A finished atlas's `output`."""
    sets: Annotated[dict[str, AnySet], Field(min_length=1, max_length=256)]
    """The corpora or mixes, by name."""
    chunk_tokens: Annotated[int, Field(ge=8, le=8192)] | None = None
    """The most tokens that sentences are joined to. By default, the least of the atlas's."""
    characters: Characters = 1 << 20
    """Where documents are cut."""
    seed: NonNegativeInt = 0
    """Decides samples."""
    cluster: Cluster = Cluster()
    """How the work is spread."""

    @model_validator(mode="after")
    def _check_sets(self) -> Self:
        for name, spec in self.sets.items():
            if not isinstance(spec, CorpusSet | MixSet):
                raise ValueError(f"sets.{name}: give `files` or `sources`. Other sets need a study")
        return self

    def corpora(self) -> dict[str, CorpusSet | MixSet]:
        return {
            name: spec.model_copy(update={"files": _with_sample(spec.files)})
            if isinstance(spec, CorpusSet)
            else spec
            for name, spec in self.sets.items()
            if isinstance(spec, CorpusSet | MixSet)
        }
