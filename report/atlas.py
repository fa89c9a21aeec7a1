"""An atlas's page: its map, its taxonomy, example chunks, and how each stage did."""

from collections import Counter
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chiscope.concepts.atlas.stored import PAGE, STAGES, SUCCESS, StoredAtlas, judged
from chiscope.report import charts
from chiscope.report.blocks import (
    Beside,
    Figure,
    Folded,
    Formats,
    Section,
    Table,
    figures_of,
    number,
    still,
)
from chiscope.report.charts import Axis, Bars, Chart, Concepts, Line, Points, Rule
from chiscope.report.interactive import plotly_frames
from chiscope.report.page import render
from chiscope.report.payload import Payload
from chiscope.report.text import visible

_COLOURS = (*charts.PALETTE, "#4d7c0f", "#0891b2", "#7c4a21")
_QUOTED_CHARACTERS = 700
_LISTED = 12

_TAGGING: Formats = {
    name.replace("_", " "): (name, ",.0f")
    for name in ("chunks", "tags", "refused", "cut_off", "malformed", "rejected")
}
_SWEEP: Formats = {
    "silhouette": ("silhouette", ".3f"),
    "Davies-Bouldin": ("davies_bouldin", ".2f"),
    "coherence": ("coherence", ".2f"),
}
_METRICS: Formats = {
    "chunks": ("chunks", ",.0f"),
    "PR-AUC": ("pr_auc", ".3f"),
    "P@1": ("precision_at_1", ".3f"),
    "P@5": ("precision_at_5", ".3f"),
    "R@10": ("recall_at_10", ".3f"),
}
_JUDGED: Formats = {
    "labels": ("pairs", ",.0f"),
    "mean": ("mean", ".2f"),
    f"{SUCCESS} or more": ("success", ".0%"),
    "controls' mean": ("control_mean", ".2f"),
    f"controls {SUCCESS} or more": ("control_success", ".0%"),
    "failed": ("failed", ",.0f"),
}


class _MapChart(Chart):
    @property
    def height(self) -> int:
        return 560


def write_page(atlas: StoredAtlas) -> None:
    payload, library, validation = Payload(), atlas.table("library"), atlas.table("validation")
    examples = atlas.table("examples")
    examples = examples.set_column(
        examples.column_names.index("text"),
        "text",
        pc.utf8_slice_codeunits(examples["text"], 0, _QUOTED_CHARACTERS),
    )
    data = {
        "library": payload.json(library.drop_columns(["labelled_by"]).to_pydict()),
        "examples": payload.json(examples.to_pydict()),
    }
    by_domain = _metrics(atlas, "By domain", by_domain=True)
    checks = [
        _judged(validation),
        *(Folded([_ratings(validation, stage)], f"Ratings of the {stage}") for stage in STAGES),
        _metrics(atlas, "The annotator on held-out chunks"),
        Folded([by_domain], "The annotator by domain"),
        Beside([_tagging(atlas), _sweep(atlas)]),
        *_coherence(atlas),
    ]
    page = render(
        "atlas.html",
        headline=_headline(atlas),
        model=library["labelled_by"][0].as_py(),
        map=[_map(library, atlas.table("map"))],
        classes=[_classes(library)],
        checks=Section(checks, "checks", "Checks"),
        data=data,
        pieces=payload.pieces,
        frames=partial(plotly_frames, payload=payload),
    )
    atlas.folder.write(PAGE, page.encode())


def summary(atlas: StoredAtlas) -> tuple[str, list[Table | None]]:
    """What the command prints last."""
    rows = [
        [str(row["concept"]), row["name"], number(row["uses"]), row["taxonomy"][-1][:40]]
        for row in atlas.table("library")[:_LISTED].to_pylist()
    ]
    commonest = Table("The commonest concepts", "", ["id", "name", "uses", "class"], rows, (1, 3))
    metrics = _metrics(atlas, "The annotator on held-out chunks", head="content")
    return _headline(atlas), [commonest, metrics, _judged(atlas.table("validation"))]


def _headline(atlas: StoredAtlas) -> str:
    tagging, clusters = atlas.table("tagging").to_pydict(), atlas.table("clusters")
    failed = sum(sum(tagging[why]) for why in ("refused", "cut_off", "malformed", "rejected"))
    return (
        f"{sum(tagging['chunks']):,} chunks ({failed:,} failed) gave "
        f"{pc.sum(clusters['tags']).as_py():,} distinct tags in {len(clusters):,} clusters. "
        f"{pc.sum(clusters['kept']).as_py():,} were coherent, and merged into "
        f"{len(atlas.table('library')):,} concepts."
    )


def _top_classes(library: pa.Table) -> list[str]:
    return [path[0] for path in library["taxonomy"].to_pylist()]


def _map(library: pa.Table, places: pa.Table) -> Figure:
    tops, x, y = _top_classes(library), np.asarray(places["x"]), np.asarray(places["y"])
    common = (name for name, _ in Counter(tops).most_common())
    colours = dict(zip(common, _COLOURS, strict=False))
    shown = np.array([top if top in colours else "Others" for top in tops])
    marks = [
        Concepts(x[ids], y[ids], colour, name, ids, strong=len(x) < 1000)
        for name, colour in (colours | {"Others": charts.LIGHT}).items()
        if len(ids := np.flatnonzero(shown == name))
    ]
    reading = (
        "A UMAP of the concepts' names and descriptions, by top class. Click a dot to open it."
    )
    return Figure("", reading, still(_MapChart("", Axis(), Axis(), marks)), "map")


def _classes(library: pa.Table) -> Figure:
    names, counts = zip(*Counter(_top_classes(library)).most_common(24), strict=True)
    bars = Bars(counts, np.arange(len(names)))
    return Figure("", "", still(Chart("", Axis("concepts"), Axis(names=names), [bars])), "classes")


def _judged(validation: pa.Table) -> Table:
    reading = (
        "A model rated how present each label is in its chunk. A control is another chunk's label: "
        "where controls score as well as labels, the judge is too weak to tell anything."
    )
    rows = [[row["stage"], *figures_of(row, _JUDGED)] for row in judged(validation)]
    return Table("Ratings from 1 to 5 (model-labelled)", reading, ["stage", *_JUDGED], rows)


def _ratings(validation: pa.Table, stage: str) -> Figure | None:
    rated = validation.filter((pc.field("stage") == stage) & pc.field("score").is_valid())
    real, controls = (rated.filter(pc.field("control") == flag) for flag in (False, True))
    if not len(real):
        return None
    edges = np.linspace(0.875, 5.125, 18)

    def histogram(scores: Any, colour: str, name: str = "") -> Line:
        shares = np.histogram(scores, edges)[0] / max(len(scores), 1)
        return Line((edges[1:] + edges[:-1]) / 2, shares, colour, name, steps=True)

    lines = {"Each rating": [histogram(controls["score"], charts.GREY, "controls")]}
    lines["Each rating"].append(histogram(real["score"], charts.SET, "labels"))
    for key in ("label", "chunk"):
        means = real.group_by(key).aggregate([("score", "mean")])["score_mean"]
        lines[f"Mean per {key}"] = [histogram(means, charts.SET)]
    axes = Axis("rating"), Axis("share", percent=True)
    drawn = (Chart(title, *axes, own, [Rule("x", SUCCESS)]) for title, own in lines.items())
    return Figure("", "", still(*drawn), f"ratings_{stage}")


def _metrics(
    atlas: StoredAtlas, title: str, by_domain: bool = False, head: str | None = None
) -> Table | None:
    if "metrics" not in atlas.manifest["tables"]:
        return None
    key = "domain" if by_domain else "head"
    rows = [
        [visible(row[key]), row["method"].replace("_", " "), *figures_of(row, _METRICS)]
        for row in atlas.table("metrics").to_pylist()
        if (row["domain"] is not None) == by_domain and head in (None, row["head"])
    ]
    reading = (
        "Against the tagger's labels, which miss concepts, so all figures are too low. Nearest "
        "neighbour is the untrained encoder's cosine, and frequency ignores the text."
    )
    return Table(title, reading, [key, "method", *_METRICS], rows, (0, 1))


def _tagging(atlas: StoredAtlas) -> Table:
    rows = [
        [row["domain"], *figures_of(row, _TAGGING)] for row in atlas.table("tagging").to_pylist()
    ]
    reading = "The last four columns count chunks without a valid answer."
    return Table("Tagging", reading, ["domain", *_TAGGING], rows)


def _sweep(atlas: StoredAtlas) -> Table:
    rows = [
        [number(row["k"]) + " (chosen)" * row["chosen"], *figures_of(row, _SWEEP)]
        for row in atlas.table("sweep").to_pylist()
    ]
    reading = "A lower Davies-Bouldin index is better. Coherence is model-labelled, from 1 to 10."
    return Table("The sweep over k", reading, ["k", *_SWEEP], rows)


def _coherence(atlas: StoredAtlas) -> list[Figure | Table]:
    clusters = atlas.table("clusters")
    some = clusters[:: len(clusters) // 2000 + 1]
    marks = [
        Points(own["core"].to_pylist(), own["edge"].to_pylist(), colour, name)
        for kept, colour, name in ((True, charts.SET, "kept"), (False, charts.OVER, "dropped"))
        if len(own := some.filter(pc.field("kept") == kept))
    ]
    chart = Chart("", Axis("core tags"), Axis("edge tags"), marks)
    strata = {name: (name, ".2f") for name in ("core", "random", "edge")}
    dropped = clusters.filter(~pc.field("kept")).sort_by([("uses", "descending")])[:_LISTED]
    rows = [[", ".join(row["top_tags"]), *figures_of(row, strata)] for row in dropped.to_pylist()]
    return [
        Figure("Coherence of clusters (model-labelled)", "", still(chart), "coherence"),
        Table("The most used clusters that were dropped", "", ["tags", *strata], rows),
    ]
