"""The study schema."""

from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)

from chiscope.configs.analysis import Analysis
from chiscope.configs.cluster import Cluster, Engine, Precision
from chiscope.configs.errors import suggestion
from chiscope.configs.naming import Naming
from chiscope.configs.report import Report
from chiscope.configs.section import Name, Section, as_list
from chiscope.configs.sets import AnySet

HELD_OUT = "held_out"
"""The name of the set that a held-out share of the reference becomes."""


class Study(Section):
    """Sets of documents, and the model and SAE through which they are compared."""

    output: Annotated[str, Field(min_length=1)]
    """The run folder: a path or any fsspec URL."""
    sae: Annotated[list[Name], BeforeValidator(as_list), Field(max_length=64)] = []
    """A SAELens folder, `release:id` or `owner/repository:folder`, and `#hook` if it has none."""
    annotator: Annotated[str, Field(min_length=1)] | None = None
    """The `output` of an atlas, whose concepts are measured beside or instead of an SAE's."""
    model: str | None = None
    """The encoder model: a hub name, `name@revision` or a folder. By default, the SAE's."""
    sets: Annotated[dict[str, AnySet], Field(min_length=1, max_length=256)]
    """The sets, by name."""
    reference: str = ""
    """The set that the others are compared with. By default, the first."""
    held_out: float | str = 0.2
    """The share of the reference that shows what noise alone gives, or the name of such a set."""
    match: Literal["pair", "all"] = "pair"
    """Whether document counts are matched between a set and held-out, or among all sets."""
    max_tokens: Annotated[int, Field(ge=2, le=131_072)] | None = None
    """Where documents are cut. By default 1,024, or less if an SAE's or the model's context is."""
    min_tokens: PositiveInt = 16
    """Documents with fewer counted tokens are skipped."""
    window: Annotated[int, Field(ge=1, le=32_768)] = 256
    """The width of a position window, in tokens."""
    precision: Literal["auto", Precision] = "auto"
    """`auto` takes the fastest type whose activations stay within 3% of float32's."""
    sink_ratio: Annotated[float, Field(gt=1)] | None = 5
    """A token whose residual norm is over this many medians is not counted. `null` counts all."""
    check_fit: bool = True
    """Whether an SAE that does not fit the model's activations stops the run."""
    engine: Engine = "auto"
    """What samples rollouts. `auto` takes vLLM wherever it runs."""
    seed: NonNegativeInt = 0
    """Decides samples, rollouts, the held-out share and all resampling."""
    reuse: Annotated[list[str], BeforeValidator(as_list)] = []
    """Other studies' `output` folders, whose rollouts and records are copied where they fit."""
    analysis: Analysis = Analysis()
    """The statistics' thresholds and sample sizes."""
    naming: Naming | None = None
    """Turns on the stage in which a language model names concepts."""
    report: Report = Report()
    """What the report shows beside the statistics."""
    cluster: Cluster = Cluster()
    """How the work is spread."""

    @model_validator(mode="before")
    @classmethod
    def _name_sets(cls, given: Any) -> Any:
        if not isinstance(given, dict) or not isinstance(given.get("sets"), dict):
            return given
        # YAML reads a name such as 2024 as a number.
        sets = {str(name): value for name, value in given["sets"].items()}
        reference = str(given.get("reference", next(iter(sets), "")))
        return given | {"sets": sets, "reference": reference}

    @field_validator("held_out", mode="before")
    @classmethod
    def _share_or_name(cls, given: Any) -> Any:
        with suppress(ValueError):
            if 0 < float(str(given)) < 1:
                return float(given)
        return str(given)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        if not self.sae and not self.annotator:
            raise ValueError("sae is required, or else an annotator")
        if self.naming and not self.sae:
            raise ValueError("naming is for an SAE's concepts. An annotator's have their names")
        if self.reference not in self.sets:
            hint = suggestion(self.reference, self.sets)
            raise ValueError(f"reference: there is no set {self.reference!r}. {hint}")
        if isinstance(self.held_out, str):
            if self.held_out not in self.sets or self.held_out == self.reference:
                raise ValueError(
                    f"held_out: {self.held_out} is neither a share between 0 and 1 "
                    "nor the name of a set other than the reference"
                )
        elif HELD_OUT in self.sets:
            raise ValueError(
                f"sets: the name {HELD_OUT!r} is taken by the reference's held-out share. "
                f"Rename the set, or make it the held-out set with `held_out: {HELD_OUT}`"
            )
        for name, spec in self.sets.items():
            if getattr(spec, "keep", None) and name != self.reference:
                raise ValueError(f"sets.{name}.keep: only the reference can be stored as sums")
        if len(set(self.sae)) < len(self.sae):
            raise ValueError("sae: one SAE is listed twice")
        return self

    @property
    def keep(self) -> int | None:
        """How many of the reference's documents keep their records, if not all do."""
        return getattr(self.sets[self.reference], "keep", None)

    @property
    def held_out_set(self) -> str:
        """The name of the held-out set."""
        return self.held_out if isinstance(self.held_out, str) else HELD_OUT
