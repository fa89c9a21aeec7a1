import io
import re
from xml.etree import ElementTree

import pytest
from PIL import Image

from chiscope.configs.report import Report
from chiscope.report.page import write_report
from chiscope.report.text import file_name
from tests.report.runs import HOSTILE


@pytest.fixture(scope="module")
def files(study):
    for name in ("scatter_renamed.png", "my-own.png"):
        study.folder.write(f"figures/{name}", b"")
    study.folder.write_json("figures/index.json", {"files": ["figures/scatter_renamed.png"]})
    write_report(study, Report())
    return {n.removeprefix("figures/"): study.folder.read(n) for n in study.folder.names("figures")}


def test_each_main_figure_is_a_png_and_an_svg(files):
    per_set = ("scatter_model", "rank-curves_model", f"two-corpus_{file_name(HOSTILE)}")
    for name in ("dispersion", "delta-slope", "shuffle-and-shape", "missing", *per_set):
        colours = Image.open(io.BytesIO(files[f"{name}.png"])).getcolors(1 << 24)
        assert len(colours) > 100
        assert ElementTree.fromstring(files[f"{name}.svg"]).tag.endswith("svg")


def test_a_gif_has_the_whole_document_and_each_window(files):
    for name in ("rank-curves_model.gif", "histograms_model.gif"):
        assert Image.open(io.BytesIO(files[name])).n_frames == 3


def test_a_name_is_drawn_as_it_is(files):
    svg = ElementTree.fromstring(files[f"scatter_{file_name(HOSTILE)}.svg"])
    assert HOSTILE in svg.itertext()


def test_old_images_go_and_other_files_stay(files):
    assert "scatter_renamed.png" not in files
    assert "my-own.png" in files


def test_file_names_are_safe_and_distinct():
    names = ["web", "Web", "a/b", "a b", "a-b", "..", "", "язык", "x" * 300, "x" * 301, HOSTILE]
    safe = [file_name(name) for name in names if name]
    assert len(set(safe)) == len(safe)
    assert all(re.fullmatch(r"[a-z0-9_-]{1,60}", name) for name in safe)
    assert safe[0] == "web"
