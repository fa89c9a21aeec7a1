"""An experiment's two plots."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from chiscope.configs.steering import Unit
from chiscope.report.blocks import Figure
from chiscope.report.charts import (
    GREY,
    LIGHT,
    PALETTE,
    SET,
    Axis,
    Band,
    Chart,
    Line,
    Mark,
    Points,
    Rule,
    dodged,
)
from chiscope.report.static import image_files
from chiscope.report.text import token_label

_ABLATIONS = 32
_UNITS = {"norm": "median norms", "row": "decoder rows"}
_CHANGE = "change in preference (nats)"

Row = dict[str, Any]


def figure_files(tables: Mapping[str, pa.Table], unit: Unit) -> Iterator[tuple[str, bytes]]:
    concepts = tables["concepts"].to_pylist()
    names = {row["concept"]: _name(row) for row in concepts}
    nll = float(tables["pairs"]["nll"].to_numpy().mean())
    figures = {
        "ablation": _ablation([row for row in concepts if row["effect"] is not None][:_ABLATIONS]),
        "response": _response(tables["response"].to_pylist(), names, nll, unit),
    }
    for name, figure in figures.items():
        for extension, content in image_files(figure) if figure else ():
            yield f"{name}.{extension}", content


def _name(row: Row) -> str:
    return f"{row['concept']} {token_label(row['token']) if row['token'] else ''}".strip()


def _ablation(rows: list[Row]) -> Figure | None:
    if not rows:
        return None
    estimate, effect, low, high = (
        [row[key] for row in rows] for key in ("estimate", "effect", "effect_low", "effect_high")
    )
    marks = [
        Points(estimate, dodged(len(rows), 0, 2), GREY, "estimated"),
        Points(effect, dodged(len(rows), 1, 2), SET, "ablated", low, high),
    ]
    chart = Chart("", Axis(_CHANGE), Axis(names=[*map(_name, rows)]), marks, [Rule("x", 0)])
    return Figure("What ablating a concept does", "", {"": [chart]})


def _response(rows: list[Row], names: dict[int, str], nll: float, unit: Unit) -> Figure | None:
    """The controls, and as many concepts as there are colours."""
    if not rows:
        return None
    unedited = {"strength": 0, "effect": 0, "effect_low": 0, "effect_high": 0, "nll": nll}
    steered, controls = (
        list(dict.fromkeys(row["concept"] for row in rows if row["control"] == is_control))
        for is_control in (False, True)
    )
    looks = [(c, LIGHT, "random concepts" * (c == controls[0])) for c in controls]
    looks += [(c, colour, names[c]) for c, colour in zip(steered, PALETTE, strict=False)]
    preference: list[Mark] = []
    harm: list[Mark] = []
    for concept, colour, name in looks:
        own = [unedited, *(row for row in rows if row["concept"] == concept)]
        own.sort(key=lambda row: row["strength"])
        x, y, low, high, loss = (np.array([row[key] for row in own], float) for key in unedited)
        if concept in steered:
            preference.append(Band(x, low, colour, top=high))
        preference.append(Line(x, y, colour, name))
        harm.append(Line(x, loss, colour))
    strength = Axis(f"strength ({_UNITS[unit]})")
    charts = [
        Chart("Preference", strength, Axis(_CHANGE), preference, [Rule("y", 0)]),
        Chart("Harm to the model", strength, Axis("NLL per token (nats)"), harm),
    ]
    return Figure("The response to steering", "", {"": charts})
