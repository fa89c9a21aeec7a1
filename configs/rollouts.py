"""The schema of `chiscope rollouts`."""

import math
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from chiscope.configs.cluster import Cluster, Engine
from chiscope.configs.section import Section, as_list
from chiscope.configs.sets import SPLITS, Length, Split, Writing

Share = Annotated[float, Field(ge=0, le=1)]
Places = Annotated[list[Annotated[str, Field(min_length=1)]], BeforeValidator(as_list)]


class Gates(Section):
    """What must hold before a long generation, and of each shard."""

    pilot: Annotated[int, Field(ge=1, le=4096)] = 32
    """How many rollouts are sampled and checked before any shard."""
    tokenizer_sha: str | None = None
    """The `tokenizer_sha` of other shards that these must match."""
    max_dropped: Share = 0.25
    """The largest share of rollouts that may be empty or loop."""
    max_cut_off: Share = 1
    """The largest share of rollouts that may run into `max_new_tokens`."""
    min_median_tokens: NonNegativeInt = 4
    """The shortest median output that passes."""


class Generation(Writing):
    """One wave of rollouts."""

    max_new_tokens: Length | None = None
    """By default 1,536 in `chat` and otherwise 1,024, or what is left of the model's positions."""
    turns: Literal["all", "first"] = "all"
    """Which of a user's turns are answered, each after the conversation so far."""
    splits: dict[Split, Share] = {"ar_train": 0.6, "ao_train": 0.3, "ao_val": 0.05, "eval": 0.05}
    """Each split's share of the conversations."""
    earlier: Places = []
    """The `output` folders or the shards of earlier waves, whose seeds are not used again."""
    seed: NonNegativeInt = 0
    """Decides which prompts are drawn and what is sampled, but not the splits."""
    engine: Engine = "auto"
    """`auto` takes vLLM wherever it runs."""
    gates: Gates = Gates()
    """The gates' limits."""

    @model_validator(mode="after")
    def _check_splits(self) -> Self:
        if not math.isclose(total := sum(self.splits.values()), 1):
            raise ValueError(f"splits: the shares sum to {total:g}, and must sum to 1")
        return self

    @property
    def length(self) -> int:
        return self.max_new_tokens or (1536 if self.mode == "chat" else 1024)

    @property
    def shares(self) -> list[float]:
        """By split id."""
        return [float(self.splits.get(name, 0)) for name in SPLITS]


class RolloutsConfig(Generation):
    """A model's rollouts as a data set."""

    output: Annotated[str, Field(min_length=1)]
    """A path or any fsspec URL."""
    cluster: Cluster = Cluster()
    """How the work is spread."""
