"""Edits to a concept inside a model, and the experiment that measures what they do."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, model_validator

from chiscope.configs.cluster import Cluster
from chiscope.configs.section import Names, Section, as_list

Strength = Annotated[float, Field(ge=-10_000, le=10_000)]
Unit = Literal["norm", "row"]


class Edit(Section):
    """A change to one concept, at its SAE's hook, on every token that is no sink and no BOS."""

    concept: NonNegativeInt
    """The number of the latent."""
    strength: Strength | None = None
    """How much of the concept's decoder row is added. It may be negative."""
    unit: Unit = "norm"
    """What a strength of 1 adds: a vector as long as the median activation, or the row itself."""
    ablate: bool = False
    """Whether what the concept adds to each token is taken out. All else stays as it is."""
    sae: str | None = None
    """Whose concept it is. By default, the study's only SAE."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if self.ablate == (self.strength is not None):
            raise ValueError("an edit has either a `strength`, such as 0.5, or `ablate: true`")
        return self

    def __str__(self) -> str:
        return f"concept {self.concept} " + ("ablated" if self.ablate else f"{self.strength:+g}")


Edits = Annotated[list[Edit], BeforeValidator(as_list), Field(max_length=256)]
"""One edit or a list of them."""


class Steering(Section):
    """Which concepts make a model prefer the first text of each pair to the second."""

    output: Annotated[str, Field(min_length=1)]
    """A path or any fsspec URL."""
    sae: Annotated[str, Field(min_length=1)]
    """A SAELens folder or `release:id`."""
    model: str | None = None
    """A hub name, `name@revision` or a folder. By default, the SAE's."""
    pairs: Names
    """A file with a row for each pair of texts, or a glob, a folder or a list of them."""
    first: Annotated[str, Field(min_length=1)] = "first"
    """The column or field with the text whose preference is measured."""
    second: Annotated[str, Field(min_length=1)] = "second"
    """The one with the text that it is compared with."""
    prefix: str = ""
    """What stands before both texts, with any space that should follow it."""
    rank_by: Literal["mean", "magnitude"] = "mean"
    """The size of the mean estimate, or the mean size, in which opposite effects do not cancel."""
    top: Annotated[int, Field(ge=0, le=1024)] = 12
    """How many of the highest-ranked concepts are really ablated."""
    steered: Annotated[int, Field(ge=0, le=1024)] = 4
    """How many of the highest-ranked concepts are steered."""
    concepts: Annotated[list[NonNegativeInt], BeforeValidator(as_list), Field(max_length=1024)] = []
    """Concepts that are ablated and steered whatever their rank."""
    controls: Annotated[int, Field(ge=0, le=1024)] = 4
    """Random concepts that are steered too, to show what any push of that size does."""
    strengths: Annotated[list[Strength], BeforeValidator(as_list), Field(max_length=64)] = [
        *(-0.5, -0.25, -0.1, 0.1, 0.25, 0.5)
    ]
    """The strengths of steering."""
    unit: Unit = "norm"
    """What a strength of 1 adds, as in an edit."""
    precision: Literal["float32", "bfloat16", "float16"] = "float32"
    """The model's. In 16 bits, rounding can be larger than a concept's effect."""
    sink_ratio: Annotated[float, Field(gt=1)] | None = 5
    """A token whose residual norm is over this many medians is not edited. `null` edits all."""
    check_fit: bool = True
    """Whether an SAE that does not fit the model's activations stops the run."""
    seed: NonNegativeInt = 0
    """Decides the controls."""
    cluster: Cluster = Cluster()
    """How the work is spread."""

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.first.strip().lower() == self.second.strip().lower():
            raise ValueError(f"first and second both name the column {self.first!r}")
        return self
