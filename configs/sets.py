"""The three kinds of set: a corpus, a weighted mix of corpora, and a model's rollouts."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, PositiveFloat, Tag

from chiscope.configs.section import Names, Section, as_list

Documents = Annotated[int, Field(gt=0, le=1_000_000_000)]
TokenNames = Annotated[list[int | str], BeforeValidator(as_list)]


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


class RolloutSet(Shown):
    """Documents that a model writes unprompted, at temperature 1."""

    model: str
    """The generator: a hub name, `name@revision` or a folder."""
    documents: Documents
    """How many rollouts are drawn."""
    start: int | str | None = None
    """The token that a rollout follows. By default, the one before a document in pretraining."""
    stop: TokenNames | None = None
    """The tokens that end a rollout. By default, end of text and end of turn."""
    remove_tokens: TokenNames = []
    """Tokens to remove from rollouts, beside special tokens and those of the form `<|…|>`."""


def _kind(given: Any) -> str | None:
    keys = given if isinstance(given, dict) else getattr(given, "__dict__", {})
    kinds = [key for key in ("files", "sources", "model") if key in keys]
    return f"<{kinds[0]}>" if len(kinds) == 1 else None


AnySet = Annotated[
    Annotated[CorpusSet, Tag("<files>")]
    | Annotated[MixSet, Tag("<sources>")]
    | Annotated[RolloutSet, Tag("<model>")],
    Discriminator(
        _kind,
        custom_error_type="kind_of_set",
        custom_error_message="a set has one of `files` (a corpus), `sources` (a mix) and `model`",
    ),
]
