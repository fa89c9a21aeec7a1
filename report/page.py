"""The HTML report, built from a stored run alone."""

from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from chiscope.configs.report import Report
from chiscope.report import (
    blocks,
    corpora,
    health,
    matches,
    missing,
    moved,
    names,
    noise,
    position,
    scores,
    series,
    shape,
    themes,
)
from chiscope.report.blocks import Explorer, Figure, Section, figures_in
from chiscope.report.examples import examples_of
from chiscope.report.explorer import concept_data
from chiscope.report.interactive import plotly_frames
from chiscope.report.label_files import LabelFile, label_urls, neuronpedia_id, read_labels
from chiscope.report.labels import Labels, labels_of
from chiscope.report.libraries import page_libraries
from chiscope.report.payload import Payload
from chiscope.report.text import file_name
from chiscope.store import Run
from chiscope.store.folder import Folder
from chiscope.store.results import REPORT
from chiscope.store.tables import Results

FIGURES = "figures"


def write_report(run: Run, settings: Report | None = None) -> str:
    """Writes the page and figures/, by default as the study says. Returns the page's URL."""
    settings = settings or Report.model_validate(run.manifest.study.get("report", {}))
    urls, payload = label_urls(settings, run.dictionaries), Payload()
    views: list[str] = []
    figures: dict[str, Figure] = {}
    for name in run.dictionaries:
        results = Results(run, name)
        given = read_labels(urls[name], results.width) if name in urls else LabelFile({})
        labels = labels_of(results, given.labels)
        sections = sections_of(results, labels)
        data = concept_data(results, labels, payload)
        data["neuronpedia"] = _link(results, given)
        if settings.examples:
            data["details"]["examples"] = payload.json(examples_of(results))
        parts = {"results": results, "labels": labels, "sections": sections, "data": data}
        views.append(render("view.html", **parts, frames=partial(plotly_frames, payload=payload)))
        subfolder = f"/{file_name(name)}" if len(run.dictionaries) > 1 else ""
        figures |= _by_file(sections, FIGURES + subfolder)
    _write_figures(run.folder, figures if settings.figures else {})
    # The page comes last, since a run that finds it takes the report to be done.
    page = render("page.html", views=views, pieces=payload.pieces, reference=run.manifest.reference)
    run.folder.write(REPORT, page.encode())
    return run.folder.url(REPORT)


def sections_of(results: Results, labels: Labels) -> list[Section]:
    """Those that have something to show. A study of corpora alone leads with their comparison."""
    sections = [
        moved.section(results),
        series.section(results, labels),
        shape.section(results),
        position.section(results),
        missing.section(results),
        scores.section(results),
        matches.section(results),
        themes.section(results),
        names.section(results),
        noise.section(results),
        Section([Explorer()], "concepts", "All concepts"),
        health.section(results),
    ]
    corpora_alone = all(row["kind"] == "corpus" for row in results.rows("sets"))
    any_compared = any(row["compared"] for row in results.rows("two_corpus_summary"))
    sections.insert(0 if corpora_alone and any_compared else 5, corpora.section(results))
    return [section for section in sections if section]


def _link(results: Results, given: LabelFile) -> str | None:
    """The SAE's address on Neuronpedia."""
    sae = results.run.manifest.provenance.get("dictionaries", {}).get(results.name, {}).get("sae")
    known = (sae and not sae["folder"] and neuronpedia_id(sae["name"])) or given.neuronpedia_id
    return f"https://neuronpedia.org/{quote(known)}" if known else None


def _by_file(sections: list[Section], folder: str) -> dict[str, Figure]:
    return {
        f"{folder}/{figure.file}" + ("" if name is None else f"_{file_name(name)}"): figure
        for section in sections
        for figure, name in figures_in(section)
        if figure.file
    }


def _write_figures(folder: Folder, figures: dict[str, Figure]) -> None:
    """Images of an earlier report go, or they would pass for this one's. A user's own stay."""
    index, written = f"{FIGURES}/index.json", []
    earlier = folder.read_json(index)["files"] if folder.exists(index) else []
    for name, figure in figures.items():
        from chiscope.report.static import image_files  # matplotlib takes a second to import

        for extension, content in image_files(figure):
            written.append(f"{name}.{extension}")
            folder.write(written[-1], content)
    for name in folder.names(FIGURES).intersection(earlier).difference(written):
        folder.remove(name)
    folder.write_json(index, {"files": written})


def render(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        libraries=page_libraries(),
        signed=blocks.signed,
        span=blocks.span,
        kind=lambda block: type(block).__name__,
    )
    return environment
