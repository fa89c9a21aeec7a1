"""Each statistic beside its definition, written out slowly."""

import numpy as np
import pytest
from scipy import special, stats
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from chiscope.analysis.coverage import OVER, UNCLASSED, UNDER, chi_of, classes_of, log_ratio
from chiscope.analysis.families import families_of
from chiscope.analysis.loops import repeated_share
from chiscope.analysis.resampling import (
    bootstrap_weights,
    delta_slope,
    excess_dispersion,
    resample,
    subset_weights,
)
from chiscope.analysis.shape import logs_of, shape_of
from chiscope.analysis.shifts import moments_of, shifts_of, weighted_moments
from chiscope.analysis.tokens import TOKEN_TYPES, Vocabulary, text_type
from chiscope.analysis.units import Units
from tests.synthetic import Population

POPULATION = Population(300, l0=2)
A, B, REFERENCE = (POPULATION.draw(n, seed).s for seed, n in enumerate((60, 60, 400)))
CHI = chi_of(REFERENCE.sum(0, dtype=float))
CONCEPTS = (REFERENCE > 0).sum(0) >= 20


def moments(s):
    return moments_of(s, (s > 0).sum(0))


def test_r_is_infinite_where_one_side_is_silent_and_unknown_where_both_are():
    r = log_ratio(np.array([0, 2, 0, 2.0]), np.array([1, 0, 0, 1.0]))
    np.testing.assert_array_equal(r, [-np.inf, np.inf, np.nan, np.log(2)])


def test_classes_take_a_tenth_at_each_end_with_ties_by_id():
    r = np.array([9.0, *[-np.inf] * 3, *range(19), 50, 50, 50])
    classes = classes_of(r, np.arange(len(r)) > 0)
    assert classes[0] == UNCLASSED
    assert np.flatnonzero(classes == UNDER).tolist() == [1, 2]
    assert np.flatnonzero(classes == OVER).tolist() == [23, 24]


def test_shape():
    chi = chi_of(A.sum(0, dtype=float))
    assert (chi[CONCEPTS] == 0).any()
    x, y = np.log(CHI[CONCEPTS]), np.log(np.where(chi > 0, chi, chi[chi > 0].min() / 2))[CONCEPTS]
    shape, slope = shape_of(*logs_of(chi, CHI, CONCEPTS)), stats.linregress(x, y).slope
    d_pair, d_marg = np.mean((y - x) ** 2), np.mean((np.array(sorted(y)) - sorted(x)) ** 2)
    assert shape[:8] == pytest.approx(
        (
            *(slope, d_pair, d_marg, d_marg / d_pair, 1 - d_marg / d_pair),
            *(stats.spearmanr(x, y)[0], np.var(y - x), (slope - 1) ** 2 * x.var() / np.var(y - x)),
        )
    )


def slow_fit(weights, s):
    totals, whole = weights.astype(float) @ s, s.sum(0)
    x = np.log(CHI[CONCEPTS])
    y = np.log(np.maximum(totals, whole[whole > 0].min() / 2) / totals.mean())[CONCEPTS]
    return np.polyfit(x, y, 1)[0], np.var(y - x)


def slow_noise(s):
    noises = []
    for half in subset_weights(len(s), 0.5, 10, 0).astype(bool):
        first, second = (chi_of(part.sum(0))[CONCEPTS] for part in (s[half], s[~half]))
        both = (first > 0) & (second > 0)
        noises.append(np.var(np.log(first[both] / second[both])) / 4)
    return np.mean(noises)


def test_delta_slope_and_excess_dispersion():
    shapes = [shape_of(*logs_of(chi_of(s.sum(0)), CHI, CONCEPTS)) for s in (A, B)]
    fast = [resample(CHI, CONCEPTS, 200, 10, 0, s) for s in (A, B)]
    (a, var_a), (b, var_b) = (slow_fit(np.ones(60), s) for s in (A, B))
    boot = [np.array([slow_fit(w, s) for w in bootstrap_weights(60, 200, 0)]) for s in (A, B)]
    resampled = boot[0] - np.roll(boot[1], 1, axis=0)
    jackknife = [[slow_fit(w, s)[0] for w in 1 - np.eye(60)] for s in (A, B)]
    margin = stats.t.ppf(0.975, 118) * np.sqrt(59 * np.var(jackknife, axis=1).sum())
    delta, corrected = a - b, 2 * (a - b) - resampled[:, 0].mean()
    ends = (min(delta, corrected) - margin, max(delta, corrected) + margin)
    basic = 2 * delta - np.quantile(resampled[:, 0], [0.975, 0.025])
    assert delta_slope(*shapes, *fast) == pytest.approx((delta, corrected, *ends, *basic), abs=1e-4)

    noise, noise_reference = slow_noise(A), var_b - slow_noise(B)
    sd = np.sqrt(boot[0][:, 1].var() + boot[1][:, 1].var())
    e = var_a - noise - noise_reference + np.array([0, -1.96, 1.96]) * sd
    expected = (*np.sign(e) * np.sqrt(np.abs(e)), noise, noise_reference)
    assert excess_dispersion(*shapes, *fast) == pytest.approx(expected, abs=1e-3)


def test_effective_count_test():
    sides = []
    for s in (A.astype(float), REFERENCE.astype(float)):
        total, t = s.sum(0), s.sum(1)
        v = ((s - np.outer(t, total / t.sum())) ** 2).sum(0) * len(s) / (len(s) - 1)
        sides.append((total, t.sum(), v / np.where(total > 0, total, np.inf), (s > 0).sum(0)))
    (s_a, t_a, w_a, f_a), (s_b, t_b, w_b, f_b) = sides
    anchors = (f_a >= 10) & (f_b >= 10)
    scale = np.median(w_a[anchors] / w_b[anchors])
    median_r = np.median(np.log(s_a[anchors] / t_a / (s_b[anchors] / t_b)))
    shifts = shifts_of(moments(A), moments(REFERENCE))
    assert shifts.median_r == pytest.approx(median_r, abs=1e-6)

    def counts(high, low):
        return high[0] / high[2] + 0.5, low[0] / low[3] + 0.5, high[1] / high[2], low[1] / low[3]

    def bound(high, low):
        if not high[0]:
            return -np.inf
        k_high, k_low, e_high, e_low = counts(high, low)
        return special.logit(stats.beta.ppf(0.025, k_high, k_low)) - np.log(e_high / e_low)

    tested, p = np.flatnonzero(f_a + f_b >= 10), []
    assert (s_a[tested] == 0).any()
    for c in tested:
        a = (s_a[c], t_a, w_a[c], max(w_a[c], scale * w_b[c]))
        b = (s_b[c], t_b, w_b[c], max(w_b[c], w_a[c] / scale))
        assert (shifts.low[c], shifts.high[c]) == pytest.approx(
            (bound(a, b), -bound(b, a)), abs=1e-4
        )
        a = (a[0], t_a * np.exp(median_r), *a[2:])
        k_high, k_low, e_high, e_low = counts(*sorted([a, b], key=lambda x: -x[0] / x[1]))
        p.append(min(1, 2 * stats.beta.cdf(e_high / (e_high + e_low), k_high, k_low)))
    assert shifts.p[tested] == pytest.approx(p, rel=1e-3)
    assert shifts.q[tested] == pytest.approx(stats.false_discovery_control(p), rel=1e-3)
    assert np.isnan(np.delete(shifts.q, tested)).all()


def test_weighted_moments_are_those_of_weighted_documents():
    joined = weighted_moments([moments(A), moments(B), moments(REFERENCE)], [2, 0.5, 0])
    for ours, expected in zip(joined, moments(np.concatenate([2 * A, B / 2])), strict=True):
        assert ours == pytest.approx(expected, rel=1e-5)


def test_repeated_share():
    random = np.random.default_rng(0)
    documents = [random.integers(4, size=n) for n in (63, 64, 100, 256, 700)]
    lengths = np.array([len(ids) for ids in documents])
    shares = repeated_share(np.concatenate(documents), lengths.cumsum(), lengths)
    assert np.isnan(shares[0])
    for ids, share in zip(documents[1:], shares[1:], strict=True):
        grams = [tuple(ids[-256:][i : i + 4]) for i in range(len(ids[-256:]) - 3)]
        assert share == pytest.approx(1 - len(set(grams)) / len(grams))


@pytest.mark.parametrize(
    ("text", "kind"),
    {
        "\n  ": "whitespace",
        " 42": "digits",
        "٣": "mixed",
        " —…": "punctuation",
        "){": "symbols",
        " язык": "non_latin",
        " Émile": "capitalised_word_start",
        " the": "lower_case_word_start",
        "ing": "word_piece",
        "  the": "mixed",
        "x2": "mixed",
    }.items(),
)
def test_token_types(text, kind):
    assert text_type(text) == kind


def test_special_tokens_are_mixed_and_lone_bytes_are_partial_characters():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["END"])
    types = [TOKEN_TYPES[i] for i in Vocabulary(tokenizer).types[tokenizer.encode("é7END").ids]]
    assert types == ["partial_character", "partial_character", "digits", "mixed"]


def test_copies_and_clusters_link_into_units():
    text, cluster = np.array([[1, 1, 2, 3, 4, 5], [7, 0, 7, 0, 8, 8]], np.uint64)
    units = Units(text, cluster, np.arange(6, dtype=np.uint64), seed=0)
    group = units.groups(np.ones(6, bool), 256)
    assert units.count == len(set(group)) == 3
    assert group[0] == group[1] == group[2] != group[4] == group[5]


@pytest.mark.parametrize("model_width", [24, 1000])
def test_families_hold_alike_directions(model_width):
    random = np.random.default_rng(0)
    truth = random.permutation(np.arange(1024) // 32)
    directions = random.standard_normal((32, model_width))[truth]
    family = families_of(directions + 0.2 * random.standard_normal(directions.shape), 32, 0).family
    largest = [np.bincount(truth[family == each]).max() for each in range(family.max() + 1)]
    assert sum(largest) > 0.7 * 1024
    assert np.bincount(family).max() <= 64
    assert 24 <= family.max() <= 48
