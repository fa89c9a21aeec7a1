"""The atlas's page in headless Chromium, and the manual."""

import re
from pathlib import Path

import pyarrow as pa
import pytest
from playwright.sync_api import expect

from chiscope.concepts.atlas import annotations
from chiscope.configs import atlas as settings
from chiscope.configs.section import Section
from chiscope.configs.sets import Corpus
from chiscope.report.atlas import write_page
from tests.report.runs import chromium
from tests.studies import ROOT

HOSTILE = "</script><img src=x onerror=alert(1)>"


@pytest.mark.slow
def test_the_page_shows_the_map_taxonomy_and_examples_as_text(rebuild):
    atlas = rebuild()
    for table, column in (("library", "description"), ("examples", "text")):
        rows = [row | {column: HOSTILE} for row in atlas.table(table).to_pylist()]
        atlas.folder.write_parquet(atlas.manifest["tables"][table], pa.Table.from_pylist(rows))
    write_page(atlas)
    with chromium() as browser:
        page, faults = browser.new_page(), []
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(error))
        page.goto(Path(atlas.folder.url("atlas.html")).as_uri())
        page.wait_for_selector('figure[data-name="map"].drawn', timeout=60_000)
        dots = "document.querySelector('#map .chart').data.flatMap((t) => [...t.customdata])"
        assert sorted(page.evaluate(dots)) == list(range(7))
        page.click("#tree summary:has-text('T Technology')")
        expect(page.locator("#tree .pill")).to_have_count(2)
        page.fill("#search", "AUTOMOBILES")
        expect(page.locator("#tree .pill")).to_have_text(["Cars"])
        page.click("#tree .pill")
        expect(page.locator("dialog p").first).to_have_text(HOSTILE)
        expect(page.locator("dialog .chunk").first).to_contain_text("Cars")
        expect(page.locator("#chunks blockquote").first).to_have_text(HOSTILE)
        assert (faults, page.locator("img").count()) == ([], 0)


def test_the_manual_names_every_setting_table_and_column(atlas):
    text = (ROOT / "docs/atlas.md").read_text()
    words = {word for code in re.findall("`[^`\n]+`", text) for word in re.findall(r"\w+", code)}
    own = ("chiscope.configs.atlas", "chiscope.configs.tag_schemas")
    sections = [s for s in Section.__subclasses__() if s.__module__ in own] + [settings.Domain]
    names = {name for each in sections for name in each.model_fields} - set(Corpus.model_fields)
    for table in atlas.manifest["tables"]:
        names |= {table, *atlas.table(table).column_names}
    assert not (names | set(annotations.COLUMNS.names)) - words
