"""Charts as data. `interactive` turns them into Plotly's, and `static` into image files."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Values = Sequence[float | None] | NDArray[Any]
Dash = Literal["solid", "dash", "dot"]

INK, GREY, LIGHT, GRID = "#1c2330", "#7b8494", "#b9c0cc", "#e8ebf0"
SET, OVER, UNDER, SECOND = "#6344c4", "#c8491a", "#1c6db5", "#0e8a7d"
OF_CLASS = {"under": UNDER, "middle": GREY, "over": OVER}
PALETTE = (SET, SECOND, OVER, UNDER, "#b07d00", "#b83280")


@dataclass(frozen=True)
class Axis:
    title: str = ""
    _: KW_ONLY
    log: bool = False
    percent: bool = False
    names: Sequence[str] = ()
    """Categories, which stand at 0, 1, 2 and so on, from the top down."""
    limits: tuple[float, float] | None = None


@dataclass(frozen=True)
class Mark:
    """Marks with a name are in the legend. A point that is not finite is not drawn."""

    x: Values
    y: Values
    colour: str = SET
    name: str = ""


@dataclass(frozen=True)
class Line(Mark):
    dash: Dash = "solid"
    steps: bool = False


@dataclass(frozen=True, kw_only=True)
class Band(Mark):
    """From `y` up to `top`."""

    top: Values


@dataclass(frozen=True)
class Points(Mark):
    """Estimates, with intervals along one axis."""

    low: Values | None = None
    high: Values | None = None
    along: Literal["x", "y"] = "x"
    joined: bool = False


@dataclass(frozen=True)
class Bars(Mark):
    """Horizontal bars of length `x`."""

    start: Values | None = None


@dataclass(frozen=True)
class Concepts(Mark):
    """A dot per concept, which opens it on a click. Without `ids`, there is one for each."""

    ids: NDArray[Any] | None = None
    strong: bool = False

    @property
    def look(self) -> tuple[float, float]:
        """A dot's diameter in pixels and its opacity, both less in a crowd."""
        if self.strong:
            return 6, 0.9
        if len(self.x) < 1000:
            return 5, 0.6
        return (4, 0.4) if len(self.x) < 10_000 else (2.5, 0.25)


@dataclass(frozen=True)
class Rule:
    """A dashed line across the chart."""

    axis: Literal["x", "y"]
    at: float


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    marks: Sequence[Mark]
    rules: Sequence[Rule] = ()

    @property
    def height(self) -> int:
        """In CSS pixels."""
        if not self.y.names:
            return 340
        return 100 + 32 * len(self.y.names)


def floats(values: Values) -> NDArray[np.float64]:
    """With NaN for whatever is null or infinite."""
    array = np.array(values, np.float64)
    return np.where(np.isfinite(array), array, np.nan)


def limits_of(series: Iterable[Values], log: bool = False) -> tuple[float, float] | None:
    """A range that holds every value that can be drawn, with a margin."""
    values = np.concatenate([np.empty(0), *map(floats, series)])
    values = np.log10(values[values > 0]) if log else values[~np.isnan(values)]
    if not len(values):
        return None
    margin = 0.04 * np.ptp(values) or 0.5
    low, high = float(values.min() - margin), float(values.max() + margin)
    return (10**low, 10**high) if log else (low, high)


def on_shared_axes(charts: Sequence[Chart]) -> list[Chart]:
    """The charts with the same limits, so that the eye can compare them."""
    marks = [mark for chart in charts for mark in chart.marks]
    tops = [mark.top for mark in marks if isinstance(mark, Band)]
    x = limits_of([mark.x for mark in marks], charts[0].x.log)
    y = limits_of([*(mark.y for mark in marks), *tops], charts[0].y.log)
    return [replace(c, x=replace(c.x, limits=x), y=replace(c.y, limits=y)) for c in charts]


def dodged(count: int, place: int, among: int) -> NDArray[Any]:
    """The positions of one of several marks that share each category."""
    return np.arange(count) + 0.7 * ((place + 0.5) / among - 0.5)
