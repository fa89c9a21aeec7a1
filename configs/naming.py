"""The settings of the stage that names concepts with a language model."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from chiscope.configs.errors import suggestion
from chiscope.configs.language import Budget, LanguageModel
from chiscope.configs.section import as_list

LISTS = (
    *("moved_over", "moved_under", "mass_gain", "mass_loss", "controls", "most_covered"),
    *("extreme_over_filtered", "extreme_under_filtered", "extreme_over", "extreme_under"),
    *("missing_from_set_filtered", "missing_from_reference_filtered"),
    *("random_over", "random_middle", "random_under"),
    *("missing_from_set_random", "missing_from_reference_random"),
    *("missing_from_set_extreme", "missing_from_reference_extreme", "least_covered", "silent"),
)
"""Those that a reader meets first come first, in case the budget runs out."""


def _ids_or(word: str) -> BeforeValidator:
    def check(given: Any) -> Any:
        if given != word and not all(type(each) is int and each >= 0 for each in as_list(given)):
            raise ValueError(f"give a list of ids, such as [12, 305], or `{word}`")
        return given if given == word else as_list(given)

    return BeforeValidator(check)


class Naming(LanguageModel):
    """The model that writes names, and what it names."""

    scorer: str | LanguageModel | None = None
    """The model that takes the quizzes and codes themes second. A bare name shares the endpoint."""
    budget: Budget = Budget()
    """Where the stage stops."""
    sae: str | None = None
    """Only this dictionary's concepts are named. By default, every one's."""
    lists: Annotated[list[str], BeforeValidator(as_list)] = list(LISTS)
    """The lists whose entries are named."""
    list_length: PositiveInt = 80
    """How many entries of each are, at most."""
    concepts: Annotated[list[int] | Literal["all"], _ids_or("all")] = []
    """Further concepts by id, or the whole dictionary."""
    families: Annotated[list[int] | Literal["moved"], _ids_or("moved")] = []
    """Families by id, or those that moved most. Each is named from its members' names."""
    score: bool = True
    """Whether every name takes the detection quiz."""
    check_entries: NonNegativeInt = 100
    """List entries per kind of text that are named from both sides and compared."""
    agreement: bool = True
    """Whether the χ-mass movers and their controls are named and quizzed on both sides."""
    themes: bool = True
    """Whether the random lists' names are sorted into themes."""
    window_tokens: Annotated[int, Field(ge=2, le=256)] = 32
    """The length of a window."""
    windows: Annotated[int, Field(ge=1, le=200)] = 40
    """The windows from which a name is written."""
    mark_share: Annotated[float, Field(ge=0, lt=1)] = 0.3
    """A token is marked if its activation is above this share of the window's highest."""
    quiz_windows: Annotated[int, Field(ge=5, le=1000)] = 50
    """The firing windows of a quiz, and as many that do not fire."""
    check_windows: Annotated[int, Field(ge=5, le=1000)] = 30
    """The same for the name check."""

    @model_validator(mode="after")
    def _check_lists(self) -> Self:
        for name in self.lists:
            if name not in LISTS:
                raise ValueError(f"lists: there is no list {name!r}. {suggestion(name, LISTS)}")
        return self

    @property
    def namer(self) -> LanguageModel:
        return LanguageModel(**self.model_dump(include=set(LanguageModel.model_fields)))

    @property
    def second(self) -> LanguageModel:
        if isinstance(self.scorer, LanguageModel):
            return self.scorer
        return self.namer.model_copy(update={"model": self.scorer or self.model})
