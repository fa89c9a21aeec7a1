"""Against planted concepts, right names score 1, and every table follows from its formula."""

import json
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import balanced_accuracy_score, cohen_kappa_score

from chiscope.analysis.agreement import balanced_accuracy, mean_over_concepts
from chiscope.analysis.passes import Workers
from chiscope.concepts.language.limits import BudgetSpent
from chiscope.concepts.naming import samples
from chiscope.concepts.naming.costs import most_work, selected_work
from chiscope.concepts.naming.draws import draw
from chiscope.concepts.naming.selection import Name, Selection
from chiscope.configs.errors import UserError
from chiscope.configs.naming import Naming
from chiscope.configs.report import Report
from chiscope.report.labels import best_names
from chiscope.report.page import write_report
from chiscope.store import Run
from chiscope.store.tables import Results
from tests.endpoints import Server
from tests.naming import planted
from tests.naming.planted import EVERYWHERE, RARE, SILENT, TWO_FACED, oracle

SMALL = {"quiz_windows": 15, "check_windows": 10, "check_entries": 7, "windows": 20}
SMALL |= {"lists": ["random_over", "random_middle", "random_under"], "families": [1]}
SMALL |= {"concepts": [EVERYWHERE, RARE, SILENT], "list_length": 6}
ONLY_IDS = {"lists": [], "check_entries": 0, "agreement": False, "themes": False}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    sizes = {"web": 700, "base": 200, "tuned": 200}
    return planted.planted_run(tmp_path_factory.mktemp("planted"), sizes)


@pytest.fixture
def run(stored, tmp_path):
    return Run(shutil.copytree(stored.folder.url(), tmp_path / "run"))


@pytest.fixture(scope="module")
def named(stored, tmp_path_factory):
    copy = Run(shutil.copytree(stored.folder.url(), tmp_path_factory.mktemp("named") / "run"))
    with Server(oracle) as server:
        results = Results(planted.name(copy, server.url, **SMALL), "sae")
    results.server = server
    return results


def test_right_names_score_one_and_the_rest_say_why_not(named):
    rows = {row["concept"]: row for row in named.rows("names", source="web")}
    assert rows[EVERYWHERE]["unscored"].startswith("It fires nearly everywhere: 0 documents")
    assert rows[SILENT]["failure"] == "It never fires there."
    (rare,) = named.rows("names", concept=RARE)
    assert (rare["name"], rare["unscored"][:14]) == ("the word w2", "It is too rare")
    scored = [row for row in named.rows("names") if row["score"] is not None]
    assert len(scored) > 30
    assert {(row["score"], row["labelled_by"]) for row in scored} == {(1, "namer")}
    assert all(row["name"] == f"the word w{row['concept']}" for row in scored if row["concept"] > 1)
    members = set(named.columns("family_members", family=1)["concept"]) - {SILENT}
    assert named.row("family_names", labelled_by="namer")["concepts"] == len(members)


@pytest.mark.parametrize("api", ["openai", "anthropic"])
def test_shuffled_names_score_a_half_and_label_nothing(run, api):
    settings = ONLY_IDS | {"concepts": [RARE, *range(10, 22)], "quiz_windows": 25, "api": api}
    with Server(partial(oracle, shift=30)) as server:
        wrong = Results(planted.name(run, server.url, **settings), "sae")
    with Server(oracle) as server:
        right = Results(planted.name(run, server.url, **settings, model="better"), "sae")
    assert wrong.columns("names")["score"][1:].mean() == pytest.approx(0.5, abs=0.05)
    assert right.columns("names")["score"][1:].tolist() == [1] * 12
    assert len(best_names(wrong)) <= 2
    assert len(best_names(right)) == 13
    assert (RARE in best_names(right), RARE in best_names(wrong)) == (True, False)


def test_a_concept_that_changed_its_meaning_is_the_one_that_disagrees(named):
    rows = named.columns("name_agreement")
    assert {row["concept"] for row in named.rows("name_agreement", agree=False)} == {TWO_FACED}
    assert len(named.rows("name_agreement", agree=True)) > 10
    np.testing.assert_equal(rows["gap_on_set"], rows["set_on_set"] - rows["reference_on_set"])
    gaps = rows["reference_on_reference"] - rows["set_on_reference"]
    np.testing.assert_equal(rows["gap_on_reference"], gaps)
    assert np.nanmax(gaps) > 0.3


def test_gaps_intervals_and_the_threshold_follow_their_formulas(run):
    def sloppy(text, schema):
        """It gets about a fifth of the excerpts wrong, and other ones for each name."""
        answer, random = oracle(text, schema), np.random.default_rng(list(text.encode()))
        if "name" in answer:
            return answer | {"description": str(random.random())}
        return {key: said if random.random() < 0.6 else "no" for key, said in answer.items()}

    settings = SMALL | {"themes": False, "score": False, "check_entries": 14}
    with Server(sloppy) as server:
        results = Results(planted.name(run, server.url, **settings), "sae")
    naming = Naming(model="m", **settings)
    estimate = selected_work(Selection(results, naming)).cost(naming)
    assert estimate.requests == pytest.approx(len(server.requests), rel=0.1)
    assert estimate.tokens == pytest.approx(server.tokens, rel=0.5)
    assert most_work(naming, results.settings, 2, 96).cost(naming).requests > len(server.requests)
    checks = results.columns("name_check")
    assert len(set(checks["concept"])) == 14
    assert set(Counter(checks["list"]).values()) == {2}
    quizzes = results.rows("quizzes", quiz_set="held_out", windows=10)
    scores = {(row["concept"], row["source"]): row["score"] for row in quizzes}
    rows = [row for row in results.rows("name_check") if not row["unscored"]]
    own, other = np.array([[scores[r["concept"], s] for s in ("web", r["set"])] for r in rows]).T
    summary = results.row("name_check_summary", cell="all")
    assert summary["gap"] == pytest.approx(np.mean(own - other))
    assert summary["weak_set"] == np.mean(other < 0.6)
    assert summary["gap_low"] < summary["gap"] < summary["gap_high"]
    baseline = results.columns("name_agreement", list="baseline")
    threshold = np.nanpercentile([baseline["gap_on_reference"], baseline["gap_on_set"]], 95)
    assert threshold > 0
    for row in (row for row in results.rows("name_agreement") if not row["unscored"]):
        assert row["threshold"] == threshold
        assert row["agree"] == (max(row["gap_on_reference"], row["gap_on_set"]) < threshold + 1e-6)


def test_scores_and_intervals_equal_those_of_scikit_learn_and_scipy():
    random = np.random.default_rng(0)
    fires, guessed = random.random((2, 80)) < [[0.2], [0.6]]
    assert balanced_accuracy(fires, guessed) == pytest.approx(
        balanced_accuracy_score(fires, guessed)
    )
    gaps = random.exponential(size=40)
    expected = stats.bootstrap([gaps], np.mean, n_resamples=40_000, method="percentile", rng=0)
    ours = mean_over_concepts(np.append(gaps, np.nan), 40_000, 0)
    assert ours == pytest.approx((gaps.mean(), *expected.confidence_interval), abs=0.01)


def test_themes_are_counted_by_the_first_coder_and_compared_with_the_second(named):
    codes, summary = named.columns("theme_codes"), named.row("theme_summary", scheme="classes")
    assert 0.3 < summary["kappa"] < 0.9
    assert summary["kappa"] == pytest.approx(
        cohen_kappa_score(codes["theme"], codes["second_theme"])
    )
    listed = named.rows("list_names", set="base", list="random_middle")
    words = np.array([int(row["name"].removeprefix("the word w")) for row in listed])
    shares = named.columns("theme_shares", set="base", list="random_middle")
    np.testing.assert_allclose(shares["share"], np.bincount(words % 8, minlength=9) / len(words))
    agreed = words[words % 3 > 0] % 8
    np.testing.assert_allclose(
        shares["share_agreed"], np.bincount(agreed, minlength=9) / len(agreed)
    )
    assert "0 names" in named.row("theme_summary", scheme="missing")["omitted"]


def test_each_model_has_its_own_tasks_and_sees_no_set_or_class(named):
    tasks = Counter()
    for _, _, body in named.server.requests:
        tasks[body["model"], *body["response_format"]["json_schema"]["schema"]["required"][:1]] += 1
        assert not any(word in json.dumps(body) for word in ("random_", "tuned", "held_out"))
    assert {task for model, task in tasks if model == "scorer"} == {"excerpt_1", "theme"}
    assert named.columns("naming_costs")["requests"].sum() == tasks.total()
    assert named.columns("naming_costs")["tokens"].sum() == named.server.tokens


def test_a_name_is_reused_within_a_kind_of_text(stored):
    settings = Naming(model="m", **ONLY_IDS | {"lists": ["most_covered"]})
    results = Results(stored, "sae")
    sources = {
        e.set: n.source for e, n in Selection(results, settings).listed.items() if not e.concept
    }
    assert sources == {"web": "web", "base": "base", "tuned": "base"}
    results.study = results.study | {"sets": results.study["sets"] | {"tuned": {"group": "chat"}}}
    assert Name(EVERYWHERE, "tuned") in Selection(results, settings).names


def test_windows_span_the_peaks_and_quizzes_see_other_texts(stored, monkeypatch):
    reads, row_groups = Counter(), samples.row_groups
    monkeypatch.setattr(
        samples,
        "row_groups",
        lambda *a: reads.update([(a[1].name, a[2].records)]) or row_groups(*a),
    )
    settings = Naming(model="m", concepts="all", windows=10, quiz_windows=5, check_windows=5)
    selection = Selection(Results(stored, "sae"), settings)
    drawn = draw(selection, Workers())
    assert set(reads.values()) == {1}
    for (concept, side, _), quiz in drawn.quizzed.items():
        seen = [
            text for name, own in drawn.named.items() if name[0] == concept for text in own.text
        ]
        assert len({*quiz.text} - {*seen}) == len(quiz.text), (concept, side)
    divided = draw(selection, Workers(count=3))
    np.testing.assert_equal(divided, drawn)
    peaks = np.sort([drawn.named[Name(concept, "web")].peak for concept in range(10, 96)])
    tokens = np.array(stored.documents("web")["tokens"].to_pylist())
    every = planted.activations(tokens, "web", 96).max(1)[:, 10:]
    deciles = [tenth.mean() for tenth in np.array_split(np.sort(every[every > 0]), 10)]
    np.testing.assert_allclose(peaks.mean(0), deciles, atol=0.04)


def test_a_rerun_and_a_wider_choice_pay_only_for_what_is_new(run):
    encoder = planted.Encoder(run)
    with Server(oracle) as server:
        for concepts in ([10], [10], [11, 10]):
            result = planted.name(run, server.url, encoder, **ONLY_IDS, concepts=concepts)
    assert (set(server.asked.values()), len(server.asked), encoder.windows) == ({1}, 42, 80)
    assert result.folder.read_parquet("tables/names.parquet") == result.table("names")
    with Server(oracle, lambda *_: 404) as server, pytest.raises(UserError, match="404"):
        planted.name(run, server.url, encoder, **ONLY_IDS, concepts=[10], model="another")
    assert "names" not in Run(run.folder.url()).tables
    assert not run.folder.exists("tables/names.parquet")


def test_a_spent_budget_publishes_what_there_is_and_a_larger_one_goes_on(run):
    settings = ONLY_IDS | {"concepts": [10, 11, 12], "concurrency": 1}
    with Server(oracle) as server:
        with pytest.raises(BudgetSpent):
            planted.name(run, server.url, **settings, budget={"requests": 30})
        names = Run(run.folder.url()).table("names")
        assert names["unscored"].to_pylist() == [None, "The budget ran out.", "The budget ran out."]
        assert server.asked.total() == 30
        names = planted.name(run, server.url, **settings).table("names")
    assert (names["score"].to_pylist(), server.asked.total()) == ([1, 1, 1], 63)


def test_failed_answers_are_counted_and_leave_a_quiz_unscored(run):
    def fault(text, earlier):
        if "⟦ w10⟧" in text:
            return "refused"
        return "malformed" if 'word w11"' in text and len(text) % 2 else None

    with Server(oracle, fault) as server:
        results = Results(planted.name(run, server.url, **ONLY_IDS, concepts=[10, 11]), "sae")
    refused, halved = results.rows("names")
    assert (refused["name"], refused["failure"]) == (None, "The answer was refused.")
    assert (halved["score"], halved["unscored"][-26:]) == (None, "100 windows were answered.")
    names, quizzes = results.rows("naming_costs")
    assert (names["refused"], quizzes["malformed"]) == (3, 3 * (20 - quizzes["answered"]))


def test_an_unknown_id_is_refused(stored):
    with pytest.raises(UserError, match="no concept 96"):
        Selection(Results(stored, "sae"), Naming(model="m", concepts=96))


def test_the_report_has_the_names_and_says_who_wrote_them(named):
    write_report(named.run, Report(figures=False))
    page = named.run.folder.read("report.html").decode()
    for words in (
        *("model-labelled, by namer", 'by-model">the word w', "Do names carry over", "differs"),
        *("Themes by class, in tuned", "Cohen&#39;s κ", "&lt;b&gt;Wherever"),
    ):
        assert words in page
    assert "<b>Wherever" not in page
