"""What the page holds, read without a browser."""

import base64
import json
import re
import subprocess
import sys
import zlib

import numpy as np
import pytest

from chiscope.configs.report import Report
from chiscope.report import moved
from chiscope.report.blocks import number, signed
from chiscope.report.explorer import neighbours_of
from chiscope.report.labels import labels_of
from chiscope.report.page import write_report
from chiscope.report.series import steps_of
from chiscope.report.text import token_label
from chiscope.store.tables import Results
from tests import synthetic
from tests.report.runs import HOSTILE, RAISED, SILENCED, published


def page_of(run, **settings):
    write_report(run, Report(figures=False, **settings))
    return run.folder.read("report.html").decode()


def sections_in(page):
    return re.findall(r'<section id="(\w+)"', page)


def stored_json(page):
    pieces = re.findall(r'class="piece" data-kind="json">([^<]*)', page)
    return "".join(zlib.decompress(base64.b64decode(piece)).decode() for piece in pieces)


def test_the_first_screen_leads_with_the_planted_shifts(study):
    page = page_of(study)
    assert sections_in(page) == [
        *("moved", "shape", "position", "missing", "corpora", "scores", "noise"),
        *("concepts", "health"),
    ]
    for direction, concept in (("Over", RAISED), ("Under", SILENCED)):
        table = page.partition(f"{direction}-represented in model")[2]
        assert re.search(r'data-concept="(\d+)"', table)[1] == str(concept)
    assert "<b>−∞</b>" in page


def test_names_stay_text(study):
    page = page_of(study)
    assert "<img" not in page
    assert "&lt;img src=x" in page
    data = json.loads(re.search(r'id="data">(.*?)</script>', page)[1])
    assert data["sets"][-1]["name"] == HOSTILE


def test_corpus_text_is_on_the_page_only_on_request(study):
    phrase = re.compile(r"( w\d+){6}")
    plain = page_of(study)
    assert not phrase.search(plain + stored_json(plain))
    assert phrase.search(stored_json(page_of(study, examples=True)))


def test_corpora_alone_lead_with_their_comparison(tmp_path):
    population = synthetic.Population(64)
    samples = {"a": population.draw(300, 0), "b": population.draw(200, 1)}
    assert sections_in(page_of(published(tmp_path, population, samples)))[:2] == [
        "corpora",
        "moved",
    ]


@pytest.mark.parametrize(
    "sizes",
    [{"a": 1}, {"a": 3, "b": 1}, {"a": 30}, {"a": 300}, {"a": 300, "b": 4}, {"a": 20, "b": 80}],
)
def test_small_studies_have_a_page_that_says_what_is_left_out(tmp_path, sizes):
    population = synthetic.Population(16, l0=1)
    samples = {name: population.draw(size, size) for name, size in sizes.items()}
    run = published(tmp_path, population, samples, held_out=0.2 if sizes["a"] > 3 else 1e-9)
    write_report(run, Report(examples=True))
    page = run.folder.read("report.html").decode()
    assert {"moved", "concepts", "health"} <= set(sections_in(page))
    assert all(reason in page for reason in run.table("omissions")["reason"].to_pylist())
    assert not re.search(
        r">\s*[+−]?(nan|None|inf)\b(?! moved| fires)", page.partition("Settings")[0]
    )


def test_a_shift_that_only_length_causes_is_marked(tmp_path):
    """Concept 0 fires late in any document, and concept 1 is raised in the set throughout."""
    population = synthetic.Population(64)
    population.rates[:2] = 0.3
    factors = np.r_[1, 5, np.ones(62)]
    samples = {
        "a": population.draw(1500, 0, length=0.3),
        "b": population.draw(600, 1, length=1, factors=factors),
    }
    for sample in samples.values():
        sample.means[:, 0, 0] = 0
    run = published(
        tmp_path,
        population,
        samples,
        analysis={"length_bins": [64, 80, 100], "reruns": 2, "resamples": 40},
    )
    assert np.flatnonzero(moved.fades(Results(run, "sae"), "b")).tolist() == [0]
    assert re.search(r'data-concept="0">(?:(?!</button>).)*class="fades"', page_of(run))


def test_checkpoints_form_a_series_in_the_order_of_their_steps(training):
    steps = steps_of(Results(training, "sae"))
    assert list(steps.series["pretraining"].values()) == [0.5, *(2**i for i in range(11))]
    assert steps.axis.log
    assert sections_in(page_of(training))[:2] == ["moved", "series"]


def test_health_shows_the_fit_and_what_float8_changed(tmp_path):
    population = synthetic.Population(16)
    more = {
        "fit": [{"set": "a", "documents": 9, "tokens": 99, "l0": 31.4, "explained_variance": 0.77}],
        "drift": [{"set": "held_out", "r_change_sd": 0.0123, "r_noise_sd": 0.0456}],
    }
    page = page_of(published(tmp_path, population, {"a": population.draw(30, 0)}, more=more))
    health = page.partition('id="health"')[2]
    assert all(f">{figure}<" in health for figure in ("31.4", "0.77", "0.0123", "0.0456"))


def test_a_label_is_the_peak_tokens_of_the_side_that_holds_more(study):
    results = Results(study, "sae")
    labels = labels_of(results, {})
    for concept, side in ((RAISED, "model"), (SILENCED, "web")):
        rows = results.rows("peak_tokens", set=side, concept=concept)
        shares = {token_label(row["token"]): row["share"] for row in rows}
        assert [shares[t] for t in labels.of_concept(concept, "model")] == list(shares.values())
    assert labels.of_concept(SILENCED, "model", own=True) == []


def test_tokens_that_would_not_show_get_signs():
    tokens = (" word", "\n\n", "  ", "\x1b[0m", "\u202eabc", "")
    labels = ["word", "↵↵", "␣␣", "\\x1b[0m", "\\u202eabc", "∅"]
    assert [token_label(token) for token in tokens] == labels


def test_neighbours_are_the_nearest_directions_of_the_family(study):
    results = Results(study, "sae")
    directions = results.dictionary.directions(study.folder).astype(float)
    family = results.columns("family_members")["family"]
    others = [c for c in np.flatnonzero(family == family[RAISED]) if c != RAISED]
    expected = sorted(others, key=lambda c: -directions[c] @ directions[RAISED])[:5]
    assert neighbours_of(results)[0][RAISED].tolist() == expected


def test_concepts_link_to_neuronpedia_where_saelens_knows_the_id(tmp_path, study):
    population = synthetic.Population(16)
    sae = {"name": "gpt2-small-res-jb:blocks.6.hook_resid_pre", "folder": None}
    provenance = {"dictionaries": {"sae": {"sae": sae}}}
    run = published(tmp_path, population, {"a": population.draw(30, 0)}, provenance=provenance)
    assert '"neuronpedia": "https://neuronpedia.org/gpt2-small/6-res-jb"' in page_of(run)
    assert '"neuronpedia": null' in page_of(study)


def test_the_report_is_written_to_any_url(tmp_path):
    population = synthetic.Population(16)
    run = published(f"memory://{tmp_path.name}", population, {"a": population.draw(30, 0)})
    assert write_report(run) == f"memory:///{tmp_path.name}/report.html"
    assert "figures/scatter_held_out.png" in run.folder.names("figures")


def test_the_report_needs_no_ray_and_no_model():
    code = (
        "import sys, chiscope.report.page, chiscope.report.static, chiscope.cli.show;"
        "print({'ray', 'torch', 'transformers', 'sae_lens'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_figures_are_written_as_people_read_them():
    values = (None, np.nan, -np.inf, np.inf, -0.001, 0, -1.234)
    assert [signed(value) for value in values] == ["–", "–", "−∞", "+∞", "+0.00", "0.00", "−1.23"]
    assert [number(value, ".3g") for value in (0.012345, 12345.6)] == ["0.0123", "12,346"]


def test_a_family_that_only_length_moves_is_marked(tmp_path):
    population = synthetic.Population(256, l0=20)
    factors = np.where(np.arange(256) // 32 == 1, 3, 1)
    samples = {
        "a": population.draw(1500, 0),
        "b": population.draw(600, 1, length=0.2, factors=factors),
    }
    for sample in samples.values():
        sample.means[sample.window_tokens.sum(1) < 30, :, :32] *= 4
    results = Results(published(tmp_path, population, samples), "sae")
    faded = moved.family_fades(results, "b")[results.columns("family_members")["family"]]
    assert faded[:32].mean() > 0.9 > 0.1 > faded[32:64].mean()
