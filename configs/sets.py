"""The kinds of set: corpora and their mixes, and rollouts, sampled here or stored in shards."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Discriminator, Field, PositiveFloat, Tag, model_validator

from chiscope.configs.section import Names, Section, as_list
from chiscope.configs.steering import Edits

Documents = Annotated[int, Field(gt=0, le=1_000_000_000)]
TokenNames = Annotated[list[int | str], BeforeValidator(as_list)]
Length = Annotated[int, Field(gt=0, le=131_072)]
Parity = Literal["auto", "off"] | PositiveFloat
Split = Literal["ar_train", "ao_train", "ao_val", "eval"]
SPLITS: tuple[Split, ...] = get_args(Split)
"""In the order of their ids."""


def _by_dotted_path(given: Any) -> Any:
    """`{meta: {lang: en}}` means `{meta.lang: [en]}`."""
    if not isinstance(given, dict):
        return {} if given is None else given
    flat: dict[str, Any] = {}
    for key, value in given.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{path}": values for path, values in _by_dotted_path(value).items()}
        elif all(isinstance(each, str | int | float | None) for each in as_list(value)):
            flat[key] = as_list(value)
        else:
            raise ValueError(f"{key} takes a value or a list of values. Put brackets in quotes")
    return flat


Conditions = Annotated[
    dict[str, Annotated[list[Any], Field(min_length=1)]], BeforeValidator(_by_dotted_path)
]


class Shown(Section):
    """How the report shows a set."""

    group: str | None = None
    """Sets of one group stand together, and form one series if they have a `step`."""
    step: Annotated[int, Field(ge=0)] | None = None
    """The training step of a checkpoint."""


class Huge(Section):
    """For a reference that is too large to store in full."""

    keep: Documents | None = None
    """About how many documents keep their records. The rest are stored as sums and top peaks."""


class Reading(Section):
    """How a row of a file becomes a document. Fields are named by dotted paths."""

    text: Names = ["text"]
    """The field with the text or the conversation, or several, which are joined by blank lines."""
    roles: Names = ["assistant"]
    """The turns of a conversation that make its text."""
    where: Conditions = {}
    """Keeps the rows whose field has the given value, or one of a list of values."""
    where_not: Conditions = {}
    """Drops such rows."""
    source: str | None = None
    """The field that names a document's source. By default, its first folder under `files`."""
    cluster_by: str | None = None
    """A field whose equal values mark documents that are held out and resampled together."""
    score: str | None = None
    """A numeric or true/false field, such as a benchmark's pass or fail."""


class Corpus(Reading):
    """Files, and how they are read."""

    files: Names
    """A file, folder or glob on any fsspec URL, or a list of them."""
    read_whole: bool = False
    """Whether even a large corpus is read to the end, so that its sample is exactly uniform."""


class Source(Corpus):
    """One corpus of a mix."""

    weight: PositiveFloat
    """Its share of the mix. The weights need not sum to 1."""


class CorpusSet(Corpus, Shown, Huge):
    """Documents read from files."""

    documents: Documents | None = None
    """The size of a seeded sample. By default, every document is read."""


class Conversations(CorpusSet):
    """A corpus of prompts for `chat`. A document's text is its turns, as JSON: [[role, text]]."""


class MixSet(Reading, Shown, Huge):
    """Documents drawn from several corpora. Its keys for reading are its sources' defaults."""

    sources: Annotated[dict[str, Source], Field(min_length=1, max_length=1024)]
    """The corpora, by name."""
    weight_by: Literal["tokens", "documents"] = "tokens"
    """What the weights are shares of. Tokens are those of whole documents, as in training."""
    documents: Documents
    """The size of the sample."""

    def corpora(self) -> dict[str, Source]:
        """The sources, with the defaults filled in."""
        given = self.model_fields_set & Reading.model_fields.keys()
        return {
            name: source.model_copy(
                update={key: getattr(self, key) for key in given - source.model_fields_set}
            )
            for name, source in self.sources.items()
        }


def as_corpus(given: Any) -> Any:
    return {"files": given} if isinstance(given, str | list) else given


class Writing(Section):
    """What a model is given to write, at temperature 1."""

    model: str
    """The generator: a hub name, `name@revision` or a folder."""
    documents: Documents
    """How many rollouts are drawn."""
    mode: Literal["unprompted", "chat", "continuation"] = "unprompted"
    """What a rollout follows: one token, a user's turn, or the start of a document."""
    prompts: Annotated[Corpus | None, BeforeValidator(as_corpus)] = None
    """The conversations or the documents: their files, or a corpus."""
    prefix_tokens: Length = 256
    """How much of a document is continued. One that has no more is skipped."""
    max_prompt_tokens: Length = 2048
    """A conversation that is longer, in its chat template, is skipped."""
    start: int | str | None = None
    """The token that a rollout follows. By default, the one before a document in pretraining."""
    stop: TokenNames | None = None
    """The tokens that end a rollout. By default, end of text and end of turn."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What the engine computes in. `auto` is the checkpoint's type on a GPU, float32 on a CPU."""
    parity: Parity = "auto"
    """The mean gap allowed between the engine's logprobs and teacher forcing's, in nats."""

    @model_validator(mode="after")
    def _check_mode(self) -> Self:
        if self.mode == "unprompted" and self.prompts:
            raise ValueError("`prompts` needs `mode: chat` or `mode: continuation`")
        if self.mode != "unprompted" and not self.prompts:
            raise ValueError(f"`mode: {self.mode}` needs `prompts`")
        if self.mode == "chat" and self.start is not None:
            raise ValueError("`start` is not for `mode: chat`, whose template decides the start")
        return self

    def prompt_corpus(self, documents: int) -> CorpusSet:
        assert self.prompts
        kind = Conversations if self.mode == "chat" else CorpusSet
        return kind(**self.prompts.model_dump(), documents=documents)


class RolloutSet(Writing, Shown):
    """Documents that a model writes. Only what it wrote counts, and not the prompt."""

    steer: Edits = []
    """Edits to concepts inside the generator while it writes."""
    remove_tokens: TokenNames = []
    """Tokens to remove from rollouts, beside special tokens and those of the form `<|…|>`."""


class TrueContinuations(Shown):
    """How the documents really go on whose prefixes a model continues."""

    continuations_of: str
    """The name of a set with `mode: continuation`."""


class ShardSet(Shown):
    """The outputs in rollout shards, which `chiscope rollouts` or someone else made."""

    shards: Names
    """An `output` of `chiscope rollouts`, or safetensors files, folders or globs."""
    tokenizer: str | None = None
    """The model whose tokens they hold. By default, the one that they name."""
    splits: Annotated[list[Split], BeforeValidator(as_list), Field(min_length=1)] = list(SPLITS)
    """The splits that are taken."""
    documents: Documents | None = None
    """The size of a seeded sample. By default, every conversation is taken."""
    remove_tokens: TokenNames = []
    """Tokens to remove, beside special tokens and those of the form `<|…|>`."""


def _kind(given: Any) -> str | None:
    keys = given if isinstance(given, dict) else getattr(given, "__dict__", {})
    if "shards" in keys:  # with a `model` too, the unknown key makes the better message
        return "<shards>"
    kinds = [key for key in ("files", "sources", "model", "continuations_of") if key in keys]
    return f"<{kinds[0]}>" if len(kinds) == 1 else None


AnySet = Annotated[
    Annotated[CorpusSet, Tag("<files>")]
    | Annotated[MixSet, Tag("<sources>")]
    | Annotated[RolloutSet, Tag("<model>")]
    | Annotated[ShardSet, Tag("<shards>")]
    | Annotated[TrueContinuations, Tag("<continuations_of>")],
    Discriminator(
        _kind,
        custom_error_type="kind_of_set",
        custom_error_message="a set has one of `files` (a corpus), `sources` (a mix), `model`, "
        "`shards` and `continuations_of`",
    ),
]
