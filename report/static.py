"""Figures as PNG, SVG and GIF files, drawn by matplotlib so that no browser is needed."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib import figure, ticker
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from chiscope.report import charts
from chiscope.report.blocks import Figure
from chiscope.report.charts import Axis, Band, Bars, Chart, Concepts, Line, Mark, Points, floats
from chiscope.report.text import shortened, visible

_DPI, _FRAME_MILLISECONDS = 130, 1200
_WIDTH, _LEFT, _RIGHT, _TOP, _BOTTOM, _PER_LETTER = 5.4, 0.8, 0.25, 0.95, 0.55, 0.085
"""In inches. A fixed layout draws in half the time of a fitted one, and holds still in a GIF."""
_DASHES = {"solid": "-", "dash": "--", "dot": ":"}
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "svg.fonttype": "none",
    "svg.hashsalt": "chiscope",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": charts.GRID,
    **{f"axes.spines.{side}": False for side in ("left", "right", "top", "bottom")},
    **{"xtick.bottom": False, "ytick.left": False},
    **dict.fromkeys(("text.color", "axes.labelcolor", "xtick.color", "ytick.color"), charts.INK),
}


def image_files(described: Figure) -> Iterator[tuple[str, bytes]]:
    """By extension. The PNG and SVG show the first frame, and a GIF all of several."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the SVG still holds the text
        frames = [
            _drawn(f"{described.title}: {title.lower()}" if title else described.title, frame)
            for title, frame in described.frames.items()
        ]
        images, svg = [_image(frame) for frame in frames], io.BytesIO()
        frames[0].savefig(svg, format="svg", metadata={"Date": None})
    yield "svg", svg.getvalue()
    yield "png", _encoded(images[0], "png", compress_level=3)
    if len(images) > 1:
        first, *rest = (image.quantize(method=Image.Quantize.FASTOCTREE) for image in images)
        options = {"append_images": rest, "duration": _FRAME_MILLISECONDS, "loop": 0}
        yield "gif", _encoded(first, "gif", save_all=True, **options)


def _image(drawn: figure.Figure) -> Image.Image:
    pixels, size = FigureCanvasAgg(drawn).print_to_buffer()  # type: ignore[no-untyped-call]
    return Image.frombuffer("RGBA", size, pixels).convert("RGB")


def _encoded(image: Image.Image, kind: str, **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def _drawn(title: str, frame: Sequence[Chart]) -> figure.Figure:
    longest = max((len(shortened(name)) for chart in frame for name in chart.y.names), default=0)
    left = max(_LEFT, 0.3 + _PER_LETTER * longest)
    each = _WIDTH - _LEFT + left
    width, height = each * len(frame), max(chart.height for chart in frame) / 96 + _TOP
    drawn = figure.Figure((width, height), _DPI)
    heading = textwrap.shorten(visible(title), int(10 * width), placeholder="…")
    drawn.text(0.15 / width, 1 - 0.3 / height, heading, size=11, weight="bold")
    for place, chart in enumerate(frame):
        size = ((each - left - _RIGHT) / width, 1 - (_TOP + _BOTTOM) / height)
        _draw(drawn.add_axes(((place * each + left) / width, _BOTTOM / height, *size)), chart)
    return drawn


def _draw(axes: Axes, chart: Chart) -> None:
    handles = [(_mark(axes, mark), shortened(mark.name)) for mark in chart.marks]
    for rule in chart.rules:
        across = axes.axvline if rule.axis == "x" else axes.axhline
        across(rule.at, color=charts.GREY, linestyle="--", linewidth=0.8)
    _axis(axes, "x", chart.x)
    _axis(axes, "y", chart.y)
    if named := [(handle, name) for handle, name in handles if name]:
        place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0}
        spacing: dict[str, Any] = {"columnspacing": 1, "handletextpad": 0.4, "labelspacing": 0.2}
        columns = 4 if sum(len(name) for _, name in named) < 48 else 2
        axes.legend(
            *zip(*named, strict=True), ncols=columns, frameon=False, fontsize=8, **place, **spacing
        )
    axes.set_title(visible(chart.title), loc="left", size=9.5, y=1, pad=30)


def _axis(axes: Axes, which: str, described: Axis) -> None:
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_label_text(visible(described.title))
    if described.log:
        axes.set(**{f"{which}scale": "log"})
        axis.set_major_formatter("{x:g}")
        axis.set_minor_locator(ticker.NullLocator())
    else:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
    if described.percent:
        axis.set_major_formatter(ticker.PercentFormatter(1))
    if described.limits:
        axes.set(**{f"{which}lim": described.limits})
    if names := described.names:
        axis.set_ticks(range(len(names)), [shortened(name) for name in names])
        axis.grid(False)
        axes.set(**{f"{which}lim": (len(names) - 0.5, -0.5)})


def _mark(axes: Axes, mark: Mark) -> Any:
    """Returns what stands for it in the legend."""
    x, y, colour = floats(mark.x), floats(mark.y), mark.colour
    match mark:
        case Line():
            style = "steps-mid" if mark.steps else "default"
            return axes.plot(x, y, _DASHES[mark.dash], color=colour, drawstyle=style, lw=1.3)[0]
        case Band():
            return axes.fill_between(x, y, floats(mark.top), color=colour, alpha=0.16, lw=0)
        case Bars():
            start = 0 if mark.start is None else floats(mark.start)
            return axes.barh(y, x, 0.62, start, color=colour)
        case Points():
            if mark.low is not None and mark.high is not None:
                lines, at = (axes.hlines, y) if mark.along == "x" else (axes.vlines, x)
                lines(at, floats(mark.low), floats(mark.high), colour)
            return axes.plot(x, y, "o-" if mark.joined else "o", color=colour, ms=5)[0]
        case Concepts():
            size, opacity = mark.look
            look: dict[str, Any] = {"ms": 0.75 * size, "alpha": opacity, "mew": 0}
            return axes.plot(x, y, "o", color=colour, rasterized=len(x) > 1000, **look)[0]
    raise TypeError(mark)
