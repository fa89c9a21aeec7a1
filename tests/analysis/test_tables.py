"""The tables of a stored synthetic study, against its documents and against what was planted."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from chiscope.analysis.shifts import moments_of, shifts_of
from chiscope.analysis.tokens import text_type
from tests.synthetic import WORDS, Population, Results

WIDTH, FLOOR = 1024, np.exp(-5)
POPULATION = Population(WIDTH, l0=20)
ORDER = np.argsort(-POPULATION.rates)
RAISED, LOWERED, SILENCED = ORDER[100:300:20], ORDER[110:310:20], ORDER[[55, 405]]
FAMILY = np.arange(64, 96)


def chi(s):
    return s.sum(0, dtype=float) / s.sum(0, dtype=float).mean()


def fired(s):
    return (s > 0).sum(0)


@pytest.fixture(scope="module")
def samples():
    random, draw = np.random.default_rng(0), POPULATION.draw
    factors = np.ones(WIDTH)
    factors[FAMILY], factors[RAISED], factors[LOWERED], factors[SILENCED] = 1.5, 4, 1 / 4, 0
    samples = {
        "web": draw(2400, 0),
        "spare": draw(600, 1),
        "shifted": draw(900, 2, factors=factors),
        "steep": draw(600, 3, factors=(POPULATION.rates / POPULATION.rates.max()) ** 0.1 * 1.4),
        "spread": draw(600, 4, factors=random.lognormal(0, 0.5, WIDTH)),
        "short": draw(500, 5, length=0.3),
    }
    short = samples["short"]
    short.nll[:100] = 9
    short.means[:100, 0, 7] += 4
    looping = np.flatnonzero(short.window_tokens.sum(1) >= 64)[:30]
    for row in looping:
        short.tokens[row] = np.resize(short.tokens[row][:9], len(short.tokens[row]))
    for row, labels in enumerate(short.labels):
        labels.update(source="abbccc"[row % 6], score=None if row % 7 == 0 else row % 2)
    return samples


@pytest.fixture(scope="module")
def results(samples, tmp_path_factory):
    settings = {"held_out": "spare", "analysis": {"max_sources": 2, "curve_ranks": 100}}
    return Results(tmp_path_factory.mktemp("run"), POPULATION, samples, **settings)


def test_chi_of_documents_and_of_windows(samples, results):
    for name, sample in samples.items():
        for window, s in {
            "all": sample.s,
            "0-64": sample.means[:, 0],
            "64-128": sample.means[:, 1],
        }.items():
            rows = results("chi", set=name, window=window)
            assert rows["concept"].tolist() == list(range(WIDTH))
            assert rows["chi"] == pytest.approx(chi(s), rel=1e-4)
            assert rows["firing_documents"].tolist() == fired(s).tolist()


def test_per_concept_results_use_all_documents(samples, results):
    own, reference = samples["shifted"].s, samples["web"].s
    expected = shifts_of(moments_of(own, fired(own)), moments_of(reference, fired(reference)))
    rows = results("concepts", set="shifted", view="all")
    for column, values in zip(("r", "r_low", "r_high", "p", "q"), expected, strict=False):
        np.testing.assert_allclose(rows[column], values, rtol=5e-3, atol=1e-5)
    ranked = (chi(reference) >= FLOOR).sum()
    sizes = Counter(rows["class"])
    assert sizes["under"] == sizes["over"] == ranked // 10 == (ranked - sizes["middle"]) / 2


def test_planted_concepts_and_their_family_are_found(results):
    over = results("lists", set="shifted", list="moved_over")
    under = results("lists", set="shifted", list="moved_under")
    assert set(over["concept"][:10]) == set(RAISED)
    assert set(under["concept"][:12]) == {*LOWERED, *SILENCED}
    assert (np.diff(over["r_low"]) <= 0).all()
    assert set(SILENCED) <= set(results("lists", set="shifted", list="silent")["concept"])
    family = Counter(results("family_members")["family"][FAMILY]).most_common(1)[0][0]
    assert results.row("families", set="shifted", family=family)["moved"] == "over"
    assert set(results("families", set="spare")["moved"]) == {None}


def test_planted_slope_and_dispersion_are_recovered(results):
    steep, spread, spare = (
        results.row("summary", set=n, view="all") for n in ("steep", "spread", "spare")
    )
    assert 0.05 < steep["delta_low"] < 0.1 < steep["delta_high"] < 0.15
    assert spread["excess_sd"] == pytest.approx(0.5, abs=0.03)
    assert spread["excess_low"] < spread["excess_sd"] < spread["excess_high"] < 0.6
    assert spread["trend_share"] < 0.05 < 0.2 < steep["trend_share"]
    assert spare["delta_slope"] == 0
    assert spare["excess_sd"] == pytest.approx(0, abs=1e-6)


def test_summary_of_a_set_as_large_as_held_out(samples, results):
    own, reference, spare = (samples[name].s for name in ("spread", "web", "spare"))
    row = results.row("summary", set="spread", view="all")
    concepts = (chi(reference) >= FLOOR) & (fired(reference) >= 40 * 2400 / 600)
    x, y, z = (np.log(chi(s)[concepts]) for s in (reference, own, spare))
    assert row["slope_concepts"] == concepts.sum()
    assert row["delta_slope"] == pytest.approx(np.polyfit(x, y - z, 1)[0], abs=1e-6)
    assert row["missing_from_set"] == ((chi(own) < FLOOR) & (chi(reference) >= FLOOR)).sum() > 0
    lost = (chi(spare) < FLOOR) & (chi(reference) >= FLOOR)
    assert row["missing_from_set_held_out"] == lost.sum()
    assert row["missing_from_reference"] == ((chi(own) >= FLOOR) & (chi(reference) < FLOOR)).sum()


def test_each_view_is_matched_in_count(samples, results):
    short, spare = samples["short"], samples["spare"]
    limit = np.percentile(spare.nll.astype(float), 99)
    bins = [
        np.bincount(np.digitize(s.window_tokens.sum(1), [30, 100, 128])) for s in (short, spare)
    ]
    rows, clean = results("summary", set="short"), (short.nll <= limit).sum()
    assert dict(zip(rows["view"], rows["documents"], strict=True)) == {
        "all": 500,
        "length_matched": np.minimum(*bins).sum(),
        "garbled_removed": clean,
        "loops_removed": 470,
        "count_control": clean,
    }
    assert results.row("summary", set="shifted", view="all")["documents"] == 600
    late = results.row("windows", set="short", window="64-128")["documents"]
    assert late == (short.window_tokens[:, 1] > 0).sum()


def test_a_shift_that_garbled_documents_cause_leaves_with_them(samples, results):
    short = samples["short"]
    garbled = short.nll > results.row("sets", set="short")["garbled_nll"]
    whole, clean = (results("concepts", set="short", view=v) for v in ("all", "garbled_removed"))
    assert whole["q"][7] < 1e-6 < 0.05 < clean["q"][7]
    with np.errstate(invalid="ignore"):
        shares = short.s[garbled].sum(0) / short.s.sum(0)
    np.testing.assert_allclose(whole["garbled_share"], shares, rtol=1e-4)
    median = results.row("list_summary", set="short", list="all_firing")["median_garbled_share"]
    assert median == pytest.approx(np.nanmedian(shares), rel=1e-4)


def test_a_shift_that_shortness_causes_leaves_when_lengths_are_matched(tmp_path):
    samples = {"web": POPULATION.draw(2000, 0), "short": POPULATION.draw(500, 1, length=0.2)}
    for sample in samples.values():
        sample.means[sample.window_tokens.sum(1) < 30, 0, 7] += 1
    results = Results(tmp_path, POPULATION, samples)
    whole, matched = (
        results.row("concepts", set="short", view=v, concept=7) for v in ("all", "length_matched")
    )
    assert whole["r_low"] > 1
    assert matched["r_low"] < 0 < matched["r_high"]


def test_lists_follow_their_rules(samples, results):
    own, reference = samples["spread"].s, samples["web"].s
    rows = results("concepts", set="spread", view="all")
    r, a, b = rows["r"], rows["chi"], rows["chi_reference"]
    often, often_reference = fired(own) >= 50, fired(reference) >= 50
    lost, new = (a < FLOOR) & (b >= FLOOR), (a >= FLOOR) & (b < FLOOR)
    rules = {
        "extreme_over": (-r, b >= FLOOR, 50),
        "extreme_under_filtered": (r, (b >= FLOOR) & often & often_reference, 50),
        "missing_from_set_extreme": (r, lost, 50),
        "missing_from_set_filtered": (r, lost & often_reference, 50),
        "missing_from_reference_extreme": (-r, new, 50),
        "mass_gain": (b - a, a > b, 10),
        "mass_loss": (a - b, a < b, 10),
        "most_covered": (-a, a > 0, 10),
        "least_covered": (a, a >= FLOOR, 10),
    }
    for title, (key, eligible, length) in rules.items():
        expected = sorted(np.flatnonzero(eligible), key=lambda c: (key[c], c))[:length]
        assert results("lists", set="spread", list=title)["concept"].tolist() == expected, title
    for label in ("under", "middle", "over"):
        drawn = results("lists", set="spread", list=f"random_{label}")
        assert (len(set(drawn["concept"])), set(drawn["class"])) == (80, {label})
    controls, place = results("lists", set="spread", list="controls"), stats.rankdata(-b)
    assert len(controls["concept"]) == 4
    assert (np.abs(controls["r"]) <= 0.1).all()
    assert (np.abs(place[controls["concept"]] - place[controls["control_of"]]) <= 500).all()
    gained = results("lists", set="shifted", list="mass_gain", concept=int(RAISED[0]))
    assert gained["moved_most_in"].tolist() == ["shifted"]


def test_noise_rerun_gives_half_a_standard_error(results):
    rows = results("concepts", set="shifted", view="all")
    common = rows["firing_documents"] > 200
    error = (rows["r_high"] - rows["r_low"])[common] / (2 * 1.96)
    assert np.median(rows["rerun_sd"][common] / error) == pytest.approx(0.5, abs=0.06)
    assert (
        rows["stays"][RAISED].min() == 1 > 0.9 > np.nanmean(rows["stays"][rows["class"] == "over"])
    )
    stays = {
        t: results.row("list_summary", set="web", list=f"{t}_covered") for t in ("most", "least")
    }
    assert stays["most"]["mean_stays"] > 0.9 > stays["least"]["mean_stays"]


def test_sources_and_performance(samples, results):
    s, labels = samples["short"].s, samples["short"].labels
    source = np.array([each["source"] for each in labels])
    assert results("sources", set="short")["source"].tolist() == ["c", "b", "(others)"]
    for name, value in {"c": "c", "(others)": "a"}.items():
        assert results("source_chi", source=name)["chi"] == pytest.approx(
            chi(s[source == value]), 1e-5
        )
    score = np.array([each["score"] for each in labels], float)
    known = ~np.isnan(score)
    with np.errstate(invalid="ignore"):
        expected = score[known] @ s[known] / s[known].sum(0)
    np.testing.assert_allclose(results("performance")["performance"], expected, rtol=1e-4)


def test_curves_and_histograms(samples, results):
    own, reference = chi(samples["spread"].s), chi(samples["web"].s)
    keys = {"set": "spread", "window": "all", "series": "set"}
    curve, order = results("rank_curves", **keys), np.argsort(-reference)
    assert (curve["first_rank"][2], curve["last_rank"][-1]) == (201, WIDTH)
    assert curve["chi_p90"][2] == pytest.approx(np.percentile(own[order[200:300]], 90), 1e-5)
    ratios = results("ratio_curves", **keys | {"set": "steep"})["r"]
    assert len(ratios) == 20
    assert ratios[0] > 0 > ratios[-1]
    bars = results("histograms", **keys, quantity="log10_chi")
    counts = np.histogram(np.log10(own[own > 0]), [*bars["low"] - 1e-6, np.inf])[0]
    assert bars["concepts"].tolist() == counts.tolist()


def peak_tokens(sample, concept):
    for means, counted, ids in zip(sample.means, sample.window_tokens, sample.tokens, strict=True):
        if means[:, concept].any():
            # Peaks keep seven bits of mantissa, and the first of equal ones counts.
            window = ((means[:, concept].view(np.uint32) + (1 << 15)) >> 16).argmax()
            yield WORDS[ids[64 * window + concept % counted[window]]]


def test_two_corpus(samples, results):
    own, reference = samples["spread"].s, samples["web"].s
    rows, summary = (
        results("two_corpus", set="spread"),
        results.row("two_corpus_summary", set="spread"),
    )
    compared = (fired(own) >= 40) & (fired(reference) / 2400 >= 40 / 600)
    r = np.log(chi(own)[compared] / chi(reference)[compared])
    assert (rows["status"] == "compared").tolist() == compared.tolist()
    assert (rows["class"][compared] == "over").tolist() == (r >= np.percentile(r, 90)).tolist()
    assert (
        sum(summary[key] for key in ("compared", "too_rare", "only_set", "only_reference")) == WIDTH
    )
    assert summary["halves_spearman"] > 0.6
    assert abs(results.row("two_corpus_summary", set="spare")["halves_spearman"]) < 0.15
    shares = results("peak_types", set="spread", **{"class": "over"})
    assert shares["concepts"].sum() == summary["over"]
    assert (shares["share_low"] <= shares["share"]).all()


def test_peak_tokens_and_their_types(tmp_path):
    samples = {name: POPULATION.draw(100, seed) for seed, name in enumerate("abc")}
    for name, sample in samples.items():
        samples[name] = replace(sample, tokens=[ids % 8 for ids in sample.tokens])
    results = Results(tmp_path, POPULATION, samples, held_out="c")
    for concept in ORDER[:600:30].tolist():
        counts = [Counter(peak_tokens(samples[name], concept)) for name in "ab"]
        expected = sorted(counts[1].items(), key=lambda item: (-item[1], WORDS.index(item[0])))[:5]
        rows = results("peak_tokens", set="b", concept=concept)
        assert rows["token"].tolist() == [token for token, _ in expected]
        assert rows["share"] == pytest.approx([n / counts[1].total() for _, n in expected])
        types = Counter()
        for side in counts:
            types.update({text_type(token): n / side.total() for token, n in side.items()})
        ours = results.row("two_corpus", set="b", concept=concept)["peak_type"]
        assert types[ours] == pytest.approx(max(types.values()))
