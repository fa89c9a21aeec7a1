"""Edits to a concept inside a model, and the experiment that measures what they do."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from chiscope.configs.section import Section, as_list

Concept = Annotated[int, Field(ge=0, strict=True)]
Strength = Annotated[float, Field(ge=-10_000, le=10_000)]
Unit = Literal["norm", "row"]


class Edit(Section):
    """A change to one concept, at its SAE's hook, on every token that is no sink and no BOS."""

    concept: Concept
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
