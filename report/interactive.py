"""Charts as Plotly's JSON."""

import html
from typing import Any

import numpy as np

from chiscope.report import charts
from chiscope.report.blocks import Figure
from chiscope.report.charts import Axis, Band, Bars, Chart, Concepts, Line, Mark, Points, floats
from chiscope.report.payload import Payload, Reference
from chiscope.report.text import shortened

Json = dict[str, Any]


def plotly_frames(figure: Figure, payload: Payload) -> Reference:
    return payload.json([[_chart(c, payload) for c in frame] for frame in figure.frames.values()])


def _chart(chart: Chart, payload: Payload) -> Json:
    layout = {
        "height": chart.height,
        "xaxis": _axis(chart.x, [mark.x for mark in chart.marks]),
        "yaxis": _axis(chart.y, [mark.y for mark in chart.marks]),
        "shapes": [_rule(rule) for rule in chart.rules],
        "showlegend": any(mark.name for mark in chart.marks),
    }
    traces = [_trace(mark, chart, payload) for mark in chart.marks]
    if any(isinstance(mark, Concepts) for mark in chart.marks):
        # WebGL is drawn over SVG, so lines would lie hidden under the dots.
        traces = [trace | {"type": "scattergl"} for trace in traces]
    return {"data": traces, "layout": layout}


def _text(text: str) -> str:
    """Plotly reads a subset of HTML in every label."""
    return html.escape(text, quote=False)


def _axis(axis: Axis, values: list[charts.Values]) -> Json:
    json: Json = {"title": {"text": _text(axis.title)}, "type": "log" if axis.log else "linear"}
    if limits := axis.limits or (axis.log and charts.limits_of(values, log=True)):
        json["range"] = np.log10(limits) if axis.log else limits
    if axis.percent:
        json["tickformat"] = "~%"
    if axis.log:
        json["tickformat"] = ",~g"
    if axis.names:
        json |= {
            "tickvals": list(range(len(axis.names))),
            "ticktext": [_text(shortened(name)) for name in axis.names],
            "range": [len(axis.names) - 0.5, -0.5],
            "showgrid": False,
            "fixedrange": True,
        }
    return json


def _rule(rule: charts.Rule) -> Json:
    own, across = rule.axis, "y" if rule.axis == "x" else "x"
    ends = {f"{own}0": rule.at, f"{own}1": rule.at, f"{across}0": 0, f"{across}1": 1}
    line = {"color": charts.GREY, "width": 1, "dash": "dash"}
    return ends | {"type": "line", f"{across}ref": "paper", "line": line}


def _trace(mark: Mark, chart: Chart, payload: Payload) -> Json:
    x, y, colour = floats(mark.x), floats(mark.y), mark.colour
    value = "%{x:.3~g}" if chart.y.names else "%{x:.3~g}, %{y:.3~g}"
    trace: Json = {"type": "scatter", "x": x, "y": y, "marker": {"color": colour}}
    trace |= {"name": _text(shortened(mark.name)), "showlegend": bool(mark.name)}
    trace |= {"hovertemplate": value + "<extra></extra>"}
    match mark:
        case Line():
            shape = "hvh" if mark.steps else "linear"
            line = {"color": colour, "dash": mark.dash, "shape": shape, "width": 1.8}
            return trace | {"mode": "lines", "line": line}
        case Band():
            outline = {"x": np.r_[x, x[::-1]], "y": np.r_[y, floats(mark.top)[::-1]]}
            fill = {"fill": "toself", "fillcolor": colour, "opacity": 0.16}
            return (
                trace | outline | fill | {"mode": "none", "hoverinfo": "skip", "hovertemplate": ""}
            )
        case Bars():
            start = 0 if mark.start is None else floats(mark.start)
            return trace | {"type": "bar", "orientation": "h", "base": start, "width": 0.62}
        case Points():
            trace["marker"]["size"] = 8
            trace["mode"] = "lines+markers" if mark.joined else "markers"
            if mark.low is not None and mark.high is not None:
                middle = x if mark.along == "x" else y
                arms = {
                    "array": floats(mark.high) - middle,
                    "arrayminus": middle - floats(mark.low),
                }
                trace[f"error_{mark.along}"] = arms | {"color": colour, "width": 0}
            return trace
        case Concepts():
            size, opacity = mark.look
            trace["marker"] |= {"size": size, "opacity": opacity}
            ids = np.arange(len(x)) if mark.ids is None else mark.ids
            arrays = {"x": x, "y": y, "customdata": ids}
            trace |= {key: payload.array(values) for key, values in arrays.items()}
            # The page shows a concept's label itself, so that no label is stored twice.
            quiet = {"hoverinfo": "none", "hovertemplate": ""}
            return trace | quiet | {"mode": "markers"}
    raise TypeError(mark)
