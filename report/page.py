"""The HTML report, built from a stored run alone."""

from functools import cache, partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from chiscope.configs.report import Report
from chiscope.report import blocks, health, moved, position, shape
from chiscope.report.blocks import Explorer, Section
from chiscope.report.explorer import concept_data
from chiscope.report.interactive import plotly_frames
from chiscope.report.labels import labels_of
from chiscope.report.libraries import page_libraries
from chiscope.report.payload import Payload
from chiscope.report.results import Results
from chiscope.store import Run
from chiscope.store.results import REPORT


def write_report(run: Run, settings: Report | None = None) -> str:
    """Writes the page and figures/, by default with the study's settings. Returns the page's URL."""
    settings = settings or Report.model_validate(run.manifest.study.get("report", {}))
    payload = Payload()
    views = [_view(Results(run, name), settings, payload) for name in run.dictionaries]
    page = _templates().get_template("page.html")
    html = page.render(views=views, pieces=payload.pieces, reference=run.manifest.reference)
    run.folder.write(REPORT, html.encode())
    return run.folder.url(REPORT)


def sections_of(results: Results) -> list[Section]:
    explorer = Section([Explorer()], "concepts", "All concepts")
    sections = [moved.section(results), shape.section(results), position.section(results)]
    return [section for section in (*sections, explorer, health.section(results)) if section]


def _view(results: Results, settings: Report, payload: Payload) -> str:
    """One dictionary's part of the page."""
    labels, sections = labels_of(results, {}), sections_of(results)
    return (
        _templates()
        .get_template("view.html")
        .render(
            results=results,
            sections=sections,
            labels=labels,
            data=concept_data(results, labels, payload),
            frames=partial(plotly_frames, payload=payload),
        )
    )


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    functions: dict[str, Any] = {"libraries": page_libraries(), "signed": blocks.signed, "span": blocks.span}
    environment.globals |= functions | {"kind": lambda block: type(block).__name__}
    return environment
