"""The schema of `chiscope pairs`."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    Tag,
    model_validator,
)

from chiscope.configs.cluster import Cluster
from chiscope.configs.rollouts import Generation, Places
from chiscope.configs.section import Names, Section, as_list
from chiscope.configs.sets import Length, Split

SpanLength = Annotated[int, Field(ge=1, le=1024)]


def _kind(given: Any) -> str:
    return "<new>" if isinstance(given, dict | Generation) else "<stored>"


class Crops(Section):
    """A pool of short texts from other conversations than the pairs'."""

    split: Split = "ao_train"
    """The conversations that are cut."""
    window: SpanLength = 32
    """The width of the windows. Each gives one crop, of 1 to this many tokens."""
    validation: Annotated[float, Field(ge=0, lt=1)] = 0.025
    """The share of conversations whose crops are set aside."""
    seed: NonNegativeInt = 1234
    """Decides the windows, the lengths and what is set aside."""
    spans_of: Places = []
    """Other `output` folders of `chiscope pairs`, whose spans count as training spans too."""
    earlier: Places = []
    """Other `output` folders of `chiscope pairs`, whose crops are not taken again."""
    deduplicate: bool = True
    """Whether a text is kept only once."""
    uses_per_epoch: PositiveInt = 1
    """How often a trainer takes each crop as its target in one epoch, such as once per layer."""
    max_repeat: Annotated[float, Field(ge=1)] = 2.5
    """The audit refuses a pool in which a text is a target more often than this in one epoch."""

    @model_validator(mode="after")
    def _check_repeats(self) -> Self:
        if self.uses_per_epoch > self.max_repeat:
            raise ValueError(
                f"every text would be a target {self.uses_per_epoch} times per epoch, and "
                f"`max_repeat` is {self.max_repeat:g}. Raise it only if you watch for memorization"
            )
        return self


class PairsConfig(Section):
    """Spans of rollouts, each with the residual stream just before it."""

    output: Annotated[str, Field(min_length=1)]
    """A path or any fsspec URL."""
    rollouts: Annotated[
        Annotated[Names, Tag("<stored>")] | Annotated[Generation, Tag("<new>")],
        Discriminator(_kind),
    ]
    """An `output` of `chiscope rollouts`, or shards, or the settings of rollouts to make first."""
    model: str | None = None
    """The model that is read. By default, the one that the shards name."""
    layers: (
        Annotated[list[NonNegativeInt], BeforeValidator(as_list), Field(min_length=1)] | None
    ) = None
    """The blocks whose outputs are stored. By default every fourth, and the last."""
    split: Split = "ar_train"
    """The conversations that are taken."""
    fraction: Annotated[float, Field(gt=0, le=1)] = 1
    """The share of them that this wave takes."""
    skip: Annotated[float, Field(ge=0, lt=1)] = 0
    """The share that earlier waves took: the sum of their `fraction`."""
    max_span: SpanLength = 32
    """A span has 1 to this many tokens."""
    seed: NonNegativeInt = 0
    """Decides the spans."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """What the model computes in. `auto` takes the fastest type within 3% of float32."""
    batch_tokens: Length | None = None
    """The tokens in one forward pass. By default 2,048 on a CPU and 16,384 on a GPU."""
    whiten: bool = True
    """Whether a whitener is fitted for each layer."""
    crops: Crops | None = None
    """The crop pool, if one is wanted."""
    cluster: Cluster = Cluster()
    """How the work is spread."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.skip + self.fraction > 1 + 1e-9:
            raise ValueError(f"fraction: after `skip`, only {1 - self.skip:g} is left")
        if self.crops and self.crops.split == self.split:
            raise ValueError(f"crops.split: {self.split} is the split of the pairs. Take another")
        return self
