"""What a page is made of. templates/blocks.html has a macro for each class."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from chiscope.report.charts import Chart, limits_of

ABSENT = "–"


@dataclass(frozen=True)
class Concept:
    """A concept's label, which opens it."""

    id: int
    set: str
    fades: bool = False
    """Whether its shift goes away once lengths are matched."""
    brief: bool = False
    own: bool = False
    """Whether its tokens come from the set even if the reference holds more of it."""
    tokens: bool = False
    """Whether it goes by its tokens even if it has a label."""


@dataclass(frozen=True)
class Family:
    """A family's label, which shows its members in the table of all concepts."""

    id: int
    set: str
    fades: bool = False


@dataclass(frozen=True)
class Interval:
    """An estimate and its interval, in figures and as a bar on `scale`."""

    value: float | None
    low: float | None
    high: float | None
    scale: tuple[float, float]
    tone: str
    fades: bool = False

    def at(self, value: float) -> float:
        """Where a value lies on the scale, in percent."""
        start, end = self.scale
        return round(100 * min(max((value - start) / (end - start), 0), 1), 1)


@dataclass(frozen=True)
class Noted:
    """A figure or name, with small print under it."""

    text: str
    note: str


@dataclass(frozen=True)
class Listed:
    """A link to a whole list in the table of all concepts."""

    set: str
    list: str
    count: int


Formats = Mapping[str, tuple[str, str]]
"""By heading: a stored column, and its format."""
Cell = str | Concept | Family | Interval | Noted | list[Concept]


@dataclass(frozen=True)
class Table:
    title: str
    reading: str
    head: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    words: Sequence[int] = (0,)
    """The columns that hold words, not figures."""
    if_empty: str = ""
    """What stands in for no rows. Without it, an empty table is left out."""
    more: Listed | None = None

    def __bool__(self) -> bool:
        return bool(self.rows or self.if_empty)


@dataclass(frozen=True)
class Figure:
    title: str
    reading: str
    frames: Mapping[str, Sequence[Chart]]
    """Charts side by side. With several frames, a slider moves through them."""
    file: str = ""
    """Its name under figures/, if it is saved there."""

    def __bool__(self) -> bool:
        return any(self.frames.values())


@dataclass(frozen=True)
class Group:
    """Blocks, of which those with nothing to show are left out."""

    given: Sequence["Block | None"]

    def __iter__(self) -> Iterator["Block"]:
        return (block for block in self.given if block)

    def __bool__(self) -> bool:
        return any(self.given)


class Beside(Group):
    """Side by side, where the screen is wide enough."""


@dataclass(frozen=True)
class Folded(Group):
    title: str


@dataclass(frozen=True)
class Section(Group):
    anchor: str
    title: str
    lead: str = ""


class PerSet:
    """The blocks of several sets, of which the reader sees one set's at a time."""

    def __init__(self, names: Iterable[str], build: Callable[[str], Sequence["Block | None"]]):
        self.groups = {name: group for name in names if (group := Group(build(name)))}

    def __bool__(self) -> bool:
        return bool(self.groups)


class Explorer:
    """The table of all concepts, which the browser fills."""


Block = Table | Figure | Group | PerSet | Explorer


def figures_in(block: Block, name: str | None = None) -> Iterator[tuple[Figure, str | None]]:
    """Each figure, with the set that it belongs to."""
    if isinstance(block, Figure):
        yield block, name
    elif isinstance(block, Group):
        for inner in block:
            yield from figures_in(inner, name)
    elif isinstance(block, PerSet):
        for own, group in block.groups.items():
            yield from figures_in(group, own)


def still(*charts: Chart) -> dict[str, Sequence[Chart]]:
    """The frames of a figure that has no slider."""
    return {"": charts}


def scale_of(rows: Iterable[Mapping[str, Any]], *columns: str) -> tuple[float, float]:
    """A scale that holds 0 and these columns' finite values."""
    return limits_of([[0], [row.get(column) for row in rows for column in columns]]) or (-1, 1)


def number(value: float | None, form: str = ",.0f") -> str:
    if value is None or math.isnan(value):
        return ABSENT
    if form == ".3g" and abs(value) >= 999.5:
        form = ",.0f"
    sign, rest = ("+", form[1:]) if form.startswith("+") else ("", form)
    text = format(value, f"{sign}z{rest}").replace("inf", "∞")
    if value == 0:
        return text.lstrip("+")
    return "−" + text[1:] if text.startswith("-") else text


def signed(value: float | None, digits: int = 2) -> str:
    return number(value, f"+.{digits}f")


def percent(value: float | None, digits: int = 0) -> str:
    return number(value, f".{digits}%")


def span(low: float | None, high: float | None, digits: int = 2) -> str:
    return "" if low is None or high is None else f"{signed(low, digits)} to {signed(high, digits)}"


def figures_of(row: Mapping[str, Any], columns: Formats) -> list[Cell]:
    return [number(row.get(column), form) for column, form in columns.values()]
