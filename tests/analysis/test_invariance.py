"""What must not change a result, and what small or odd studies give."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chiscope.analysis import passes
from chiscope.analysis.passes import Workers
from chiscope.analysis.shifts import moments_of, shifts_of
from chiscope.analysis.study import analyse
from chiscope.configs.analysis import Analysis
from chiscope.configs.errors import UserError
from tests.synthetic import Population, Results, stored_study

POPULATION = Population(128, l0=6)
QUICK = {"resamples": 40, "reruns": 4, "count_control_draws": 2, "splits": 4}


def with_copies(count, seed):
    return POPULATION.draw(count, seed)[np.random.default_rng(seed).integers(count, size=count)]


def in_clusters(count, seed):
    sample = POPULATION.draw(count, seed)
    sample.labels = [{"cluster": f"{seed}-{row % 90}"} for row in range(count)]
    return sample


SAMPLES = {"web": with_copies(700, 0), "a": in_clusters(300, 1), "b": POPULATION.draw(70, 2)}


def assert_same(ours, expected, sets=None):
    for name, table in expected.items():
        other = ours[name]
        if sets and "set" in table.column_names:
            table, other = (t.filter(np.isin(t["set"].to_numpy(), sets)) for t in (table, other))
        for column in set(table.column_names) - {"moved_most_in"}:
            a, b = table[column].to_numpy(), other[column].to_numpy()
            if a.dtype == object:
                assert a.tolist() == b.tolist(), (name, column)
            elif (name, column) != ("histograms", "concepts"):  # a value may lie on an edge
                np.testing.assert_allclose(b, a, rtol=2e-3, atol=2e-4, err_msg=f"{name}.{column}")


@pytest.fixture(scope="module")
def baseline(tmp_path_factory):
    return analyse(
        *stored_study(tmp_path_factory.mktemp("run"), POPULATION, SAMPLES, analysis=QUICK)
    )


@settings(max_examples=4, derandomize=True, deadline=None, database=None)
@given(shard=st.integers(40, 400), workers=st.integers(2, 9), memory=st.integers(1, 400_000))
def test_shards_workers_and_order_change_nothing(
    baseline, tmp_path_factory, shard, workers, memory
):
    stored = stored_study(
        tmp_path_factory.mktemp("run"), POPULATION, SAMPLES, shard, analysis=QUICK
    )
    backwards = Workers(lambda function, work: map(function, work[::-1]), workers, memory)
    assert_same(analyse(*stored, backwards), baseline)


def test_another_set_changes_nothing(baseline, tmp_path):
    fewer = Results(tmp_path, POPULATION, {n: SAMPLES[n] for n in ("web", "a")}, analysis=QUICK)
    assert_same(fewer.tables, baseline, ["web", "held_out", "a"])


def test_match_all_cuts_every_set_to_the_smallest(tmp_path):
    results = Results(tmp_path, POPULATION, SAMPLES, match="all", analysis=QUICK)
    assert results("summary", view="all")["documents"].tolist() == [70] * 3
    rows, whole = results("concepts", set="a", view="all"), results("chi", set="a", window="all")
    assert np.abs(rows["chi"] - whole["chi"]).max() > 0.1
    assert rows["firing_documents"].tolist() == whole["firing_documents"].tolist()


@pytest.mark.parametrize("draw", [with_copies, in_clusters])
def test_copies_and_clusters_count_as_one_unit(tmp_path, draw):
    samples = {name: draw(300, seed) for seed, name in enumerate(("web", "a", "spare"))}
    results = Results(tmp_path, POPULATION, samples, 50, held_out="spare", analysis=QUICK)
    sides = []
    for sample in (samples["a"], samples["web"]):
        keys = [
            each.get("cluster", str(ids))
            for each, ids in zip(sample.labels, sample.tokens, strict=True)
        ]
        units = np.stack([sample.s[np.array(keys) == key].sum(0) for key in set(keys)])
        sides.append(moments_of(units, None))
    assert results.row("sets", set="a")["units"] == sides[0].units < 250
    ours = results("concepts", set="a", view="all")["r_low"]
    np.testing.assert_allclose(ours, shifts_of(*sides).low, atol=1e-3)


def test_a_rerun_reads_only_the_records_that_it_must(tmp_path, monkeypatch):
    read, plain = set(), passes.read_rows

    def spy(folder, records, *others):
        read.add(records.split("/")[1])
        return plain(folder, records, *others)

    def sets_read(samples, **changes):
        read.clear()
        stored = stored_study(tmp_path, POPULATION, samples, held_out="a", analysis=QUICK | changes)
        return analyse(*stored), set(read)

    monkeypatch.setattr(passes, "read_rows", spy)
    first, everything = sets_read(SAMPLES)
    again, nothing = sets_read(SAMPLES)
    assert (everything, nothing) == ({"web", "a", "b"}, set())
    assert all(again[name].equals(table) for name, table in first.items())
    assert sets_read(SAMPLES, false_discovery_rate=0.01, top_concepts=3)[1] == set()
    assert sets_read(SAMPLES | {"c": POPULATION.draw(90, 3)})[1] == {"a", "c"}


@pytest.mark.parametrize("counts", [(2, 1), (3, 2), (12, 60), (400, 20)])
def test_a_small_study_finishes_and_says_what_it_lacks(tmp_path, counts):
    samples = {"web": POPULATION.draw(counts[0], 0), "a": POPULATION.draw(counts[1], 1)}
    results = Results(tmp_path, POPULATION, samples, analysis=QUICK)
    assert results("chi", set="a", window="all")["chi"].sum() == pytest.approx(128)
    assert np.isnan(results("summary", set="a")["delta_slope"]).all()
    gap = results.row("omissions", set="a", statistic="Δ slope and dispersion in view all")
    assert gap["reason"].startswith(f"It needs {Analysis().min_documents} documents")


def test_short_documents_are_skipped_and_counted(tmp_path):
    samples = {"web": POPULATION.draw(200, 0), "a": POPULATION.draw(30, 1, length=0.05)}
    results = Results(tmp_path, POPULATION, samples, min_tokens=64, analysis=QUICK)
    assert (
        results("sets")["too_short"].sum() == 30 + (samples["web"].window_tokens.sum(1) < 64).sum()
    )
    assert results.row("omissions", set="a")["reason"] == "It has no document of 64 tokens."
    with pytest.raises(UserError, match="The reference, a, has no document"):
        Results(tmp_path, POPULATION, samples, min_tokens=64, reference="a")
