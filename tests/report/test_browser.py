"""The page in headless Chromium. Every test fails on a console error or a request."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from chiscope.configs.report import Report
from chiscope.report.page import write_report
from chiscope.report.text import shortened
from chiscope.store.tables import Results
from tests import synthetic
from tests.report.runs import HOSTILE, RAISED, SILENCED, chromium, published

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)
ROWS = "#explorer tbody tr[data-concept]"


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    page, faults = browser.new_page(), []
    page.set_default_timeout(60_000)
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("request", lambda r: r.url.startswith(("file:", "blob:")) or faults.append(r.url))

    def opened(run, anchor="", **settings):
        page.goto(Path(write_report(run, Report(figures=False, **settings))).as_uri() + anchor)
        page.wait_for_selector("body.ready")
        return page

    yield opened
    page.close()
    assert faults == []


def expect_rows(page, concepts):
    expect(page.locator(f"{ROWS} .id")).to_have_text([str(concept) for concept in concepts[:15]])


def drawn(page, name):
    figure = page.locator(f'figure[data-name="{name}"]:visible')
    figure.scroll_into_view_if_needed()
    expect(figure).to_have_class("drawn")
    return figure


def draw_everything(page):
    page.evaluate("document.querySelectorAll('details').forEach((each) => (each.open = true))")
    figures = page.locator("figure[data-frames]:visible").all()
    for figure in figures:
        figure.scroll_into_view_if_needed()
        expect(figure).to_have_class("drawn")
    return len(figures)


def test_search_by_id_token_and_label(visit, study, tmp_path):
    (tmp_path / "labels.json").write_text(json.dumps({7: "Rivers of Europe"}))
    page = visit(study, labels=str(tmp_path / "labels.json"))
    page.fill("[name=search]", "europe RIVER")
    expect_rows(page, [7])
    page.fill("[name=search]", f"#{RAISED}")
    expect_rows(page, [RAISED])
    page.fill("[name=search]", " ".join(page.locator(f"{ROWS} bdi").all_text_contents()))
    expect(page.locator(f'{ROWS}[data-concept="{RAISED}"]')).to_be_visible()
    page.fill("[name=search]", "(no such [token")
    expect(page.locator("#explorer tbody")).to_have_text("No concept matches.")


def test_sort_and_filter(visit, study):
    page, results = visit(study), Results(study, "sae")
    rows = results.rows("concepts", set="model", view="all")
    by_firing = sorted(rows, key=lambda row: -row["firing_documents"])
    page.click("#explorer th:has-text('Documents')")
    expect_rows(page, [row["concept"] for row in by_firing])
    page.select_option("[name=class]", label="under")
    expect_rows(page, [row["concept"] for row in by_firing if row["class"] == "under"])
    for _ in range(2):
        page.locator("#explorer th").nth(1).click()
    expect(page.locator(ROWS).first).to_contain_text("−∞")
    page.select_option("[name=class]", label="Any")
    page.select_option("[name=set]", label="web")
    page.select_option("[name=list]", label="Most covered")
    listed = results.columns("lists", set="web", list="most_covered")["concept"]
    expect_rows(page, listed[::-1])


def test_a_list_and_a_family_lead_to_the_table(visit, study):
    page, results = visit(study), Results(study, "sae")
    page.click("#moved summary:visible")
    page.locator("#moved .more:visible").first.click()
    which = page.input_value("[name=list]")
    expect_rows(page, results.columns("lists", set="model", list=which)["concept"])
    page.locator(ROWS).first.click()
    page.click("dialog [data-family]")
    members = results.rows("family_members", family=int(page.input_value("[name=family]")))
    expect(page.locator("#explorer")).to_contain_text(f"of {len(members)} concepts")


def test_a_row_opens_its_concept(visit, study):
    page = visit(study, examples=True)
    page.click(f'{ROWS}[data-concept="{RAISED}"]')
    dialog = page.locator("dialog")
    expect(dialog.locator("h2")).to_have_text(f"Concept {RAISED}")
    stored = Results(study, "sae").row("concepts", set="model", view="all", concept=RAISED)
    cells = dialog.locator("tr:has-text('model')").first.locator("td").all_text_contents()
    assert [float(cell) for cell in cells[2:4]] == pytest.approx(
        [stored["chi"], stored["r"]], 0.005
    )
    assert cells[4] == f"{stored['r_low']:+.2f} to {stored['r_high']:+.2f}"
    expect(dialog.locator("mark")).to_have_count(12)
    neighbour = dialog.locator("[data-concept]").first
    title = f"Concept {neighbour.get_attribute('data-concept')}"
    neighbour.click()
    expect(dialog.locator("h2")).to_have_text(title)
    page.keyboard.press("Escape")
    expect(dialog).to_be_hidden()


def test_a_dot_opens_its_concept(visit, study):
    page = visit(study)
    chart = drawn(page, "scatter").locator(".chart").last
    stored = Results(study, "sae").row("concepts", set="model", view="all", concept=RAISED)
    place = """(chart, [x, y]) => {
        const [{ xaxis, yaxis }, box] = [chart._fullLayout, chart.getBoundingClientRect()];
        return [box.left + xaxis._offset + xaxis.d2p(x), box.top + yaxis._offset + yaxis.d2p(y)];
    }"""
    x, y = chart.evaluate(place, [stored["chi_reference"], stored["chi"]])
    page.mouse.move(x, y)
    expect(page.locator("#tip .id")).to_have_text(str(RAISED))
    page.mouse.click(x, y)
    expect(page.locator("dialog h2")).to_have_text(f"Concept {RAISED}")


def test_the_slider_moves_through_the_windows(visit, study):
    page = visit(study)
    figure = drawn(page, "rank-curves")
    figure.locator("input").press("End")
    expect(figure.locator("output")).to_have_text("Tokens 64–128")
    stored = Results(study, "sae").row("rank_curves", set="model", window="64-128", series="set")
    arguments = [figure.locator(".chart").first.element_handle(), stored["chi_median"]]
    assert page.wait_for_function("([chart, χ]) => chart.data.at(-1).y[0] === χ", arg=arguments)


def test_markup_in_names_and_labels_stays_text(visit, study, tmp_path):
    row = {"index": SILENCED, "description": HOSTILE, "modelId": "m", "layer": '1"><x'}
    (tmp_path / "export.json").write_text(json.dumps([row]))
    page = visit(study, f"#concept-{SILENCED}", labels=str(tmp_path / "export.json"))
    expect(page.locator("dialog .given")).to_have_text(HOSTILE)
    link = f"https://neuronpedia.org/m/1%22%3E%3Cx/{SILENCED}"
    expect(page.locator("dialog a")).to_have_attribute("href", link)
    page.click("dialog .close")
    page.fill("[name=search]", "onerror")
    expect(page.locator(f"{ROWS} .given")).to_have_text(HOSTILE)
    page.locator("#moved .tabs button").last.click()
    assert draw_everything(page) >= 13
    expect(drawn(page, "dispersion").locator(".ytick").last).to_have_text(shortened(HOSTILE))
    assert page.locator("img").count() == 0


def test_a_concept_is_drawn_along_twelve_checkpoints(visit, training):
    page = visit(training)
    expect(drawn(page, "series").locator(".point")).to_have_count(3 * 12)
    page.locator("#moved [data-concept]").first.click()
    expect(page.locator("dialog .point")).to_have_count(12)


def test_a_phone_never_scrolls_sideways(visit, study):
    page = visit(study)
    page.set_viewport_size({"width": 375, "height": 700})
    assert draw_everything(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_a_tiny_study_with_two_saes(visit, tmp_path):
    population = synthetic.Population(16)
    run = published(tmp_path, population, {"a": population.draw(20, 0)}, saes=("early", "late"))
    page = visit(run)
    with page.expect_navigation():
        page.select_option("#dictionary", "late")
    expect(page.locator("#health")).to_contain_text("late16 concepts")
    assert draw_everything(page)
    page.locator(ROWS).first.click()
    expect(page.locator("dialog tbody").first.locator("tr")).to_have_count(2)
