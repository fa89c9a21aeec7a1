"""Whole studies on an embedded Ray: their results, and what a rerun computes."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from chiscope.cluster.outlook import outlook
from chiscope.cluster.plan import Plan
from chiscope.configs.errors import UserError
from chiscope.configs.study import Study
from chiscope.store.status import read_status
from tests import plain, tiny
from tests.studies import Work, assert_same_chi, chi_of, corpus, run, settings_of

pytestmark = pytest.mark.usefixtures("warm_actors")


@pytest.fixture(scope="module")
def first(tmp_path_factory, llama, sae, warm_actors):
    folder = tmp_path_factory.mktemp("first")
    corpus(folder / "web/a.jsonl", 320)
    tiny.write_jsonl(folder / "web/odd.jsonl", ["", " \n", "a", {"text": None}])
    sets = {
        "web": {"files": str(folder / "web/*.jsonl")},
        "news": corpus(folder / "news.jsonl", 200, 1, documents=60),
        "model": {"model": llama, "documents": 70},
    }
    settings = settings_of(folder / "run", sae, sets, cluster={"shard_documents": 50})
    return settings, *run(settings)


@pytest.fixture
def finished(first, tmp_path):
    """The settings of a copy of the first run."""
    shutil.copytree(first[0]["output"], tmp_path / "run")
    return first[0] | {"output": str(tmp_path / "run")}


def test_chi_is_that_of_the_plain_reference(first, llama, sae):
    _, result, done = first
    assert (done["Capturing"], done["Sampling model"]) == (324 + 60 + 70, 70)
    assert result.sets == ["web", "held_out", "news", "model"]
    reference = plain.Plain(llama, sae, 2, 48)
    for name in result.sets:
        documents = result.documents(name)
        means = reference.means(documents["text"].to_pylist())
        assert np.quantile(plain.log_errors(chi_of(result, name), plain.chi(means)), 0.99) < 0.002
        np.testing.assert_allclose(result.firings(name).toarray(), means, rtol=2e-3, atol=0.05)
        if name != "web":
            assert documents["nll"].to_numpy() == pytest.approx(
                reference.nll(documents["text"].to_pylist()), 1e-4
            )


def test_empty_and_short_documents_are_counted(first):
    counts = first[1].table("sets").slice(0, 2).to_pydict()
    assert [sum(counts[key]) for key in ("drawn", "documents", "empty", "too_short")] == [
        324,
        320,
        3,
        1,
    ]
    assert read_status(first[1].folder)[1]["web"] == (324, 324, 324, 4, 324)


def test_the_fit_of_each_set_is_measured(first, llama, sae):
    fit = first[1].table("fit").to_pylist()
    assert [row["set"] for row in fit] == ["web", "news", "model"]
    latents = plain.Plain(llama, sae, 2, 48).latents(first[1].documents("news")["text"].to_pylist())
    l0 = np.concatenate([(own > 0).sum(1) for own, _ in latents]).mean()
    assert fit[1]["l0"] == pytest.approx(l0, rel=0.05)


def test_every_stored_file_carries_a_format(first):
    files = [path for path in Path(first[0]["output"]).rglob("*.*") if "tokenizer" not in path.name]
    for path in (path for path in files if path.suffix != ".html"):
        metadata = pq.read_schema(path).metadata if path.suffix == ".parquet" else path.read_bytes()
        assert b"chiscope_format" in metadata, path


def test_a_finished_study_does_nothing(first):
    finished = first[0]
    assert not run(finished)[1]
    assert {
        each.tokens_left for each in outlook(Plan(Study.model_validate(finished))).values()
    } == {0}


def test_an_analysis_setting_recaptures_nothing(finished):
    result, done = run(finished, min_tokens=20, match="all")
    assert set(done) == {"Analysing", "Writing the report"}
    assert result.table("sets")["too_short"][0].as_py() > 10


def test_a_new_set_file_or_count_computes_only_the_new_part(finished, tmp_path):
    sets = finished["sets"] | {"more": corpus(tmp_path / "more.jsonl", 30, 2)}
    assert run(finished, sets=sets)[1]["Capturing"] == 30
    sets["web"] = {
        "files": [
            sets["web"]["files"],
            corpus(Path(sets["web"]["files"]).parent / "b.ndjson", 25, 3)["files"],
        ]
    }
    assert run(finished, sets=sets)[1]["Capturing"] == 25
    sets |= {
        name: sets[name] | {"documents": 2 * sets[name]["documents"]} for name in ("news", "model")
    }
    ahead = outlook(Plan(Study.model_validate(finished | {"sets": sets})))
    assert (ahead["news"].documents, ahead["news"].captured, ahead["model"].texts) == (120, 60, 70)
    grown, done = run(finished, sets=sets)
    assert (done["Capturing"], done["Sampling model"]) == (60 + 70, 70)
    at_once, _ = run(
        finished, sets=sets, output=str(tmp_path / "at-once"), cluster={"max_replicas": 2}
    )
    assert_same_chi(grown, at_once, 2e-3)


def test_a_new_sae_takes_one_pass_and_no_new_rollouts(finished, first, llama, tmp_path):
    second = tiny.save_sae(tmp_path / "second", llama, "model.layers.0", "topk", seed=1)
    result, done = run(finished, sae=[finished["sae"], second])
    assert (done["Calibrating"], done["Capturing"], done["Sampling model"]) == (1, 454, 0)
    assert chi_of(result, "news").tolist() == chi_of(first[1], "news").tolist()
    texts = result.documents("news", "second")["text"].to_pylist()
    expected = plain.chi(plain.Plain(llama, second, 1, 48).means(texts))
    assert np.quantile(plain.log_errors(chi_of(result, "news", "second"), expected), 0.99) < 0.002


def test_a_changed_file_model_or_sae_is_noticed(llama, tmp_path):
    model = shutil.copytree(llama, tmp_path / "model")
    sae = tiny.save_sae(tmp_path / "sae", str(model))
    settings = settings_of(tmp_path / "run", sae, {"web": corpus(tmp_path / "web.jsonl", 20)})
    results = [chi_of(run(settings)[0], "web")]
    for change in (
        lambda: corpus(tmp_path / "web.jsonl", 20, seed=1),
        lambda: tiny.save_model(model, seed=1),
        lambda: tiny.save_sae(tmp_path / "sae", str(model), seed=1),
    ):
        change()
        result, done = run(settings)
        results.append(chi_of(result, "web"))
        assert done["Capturing"] == 20
        assert not np.allclose(*results[-2:], rtol=0.01)


def test_another_shard_size_resumes_with_the_same_chi(finished, first):
    for path in sorted(Path(finished["output"]).glob("records/*/*/*"))[::2]:
        path.unlink()
    result, done = run(finished, cluster={"shard_documents": 17})
    assert 0 < done["Capturing"] < 454
    assert_same_chi(result, first[1])


@pytest.mark.parametrize("kind", ["records", "nll"])
def test_a_file_that_is_cut_short_is_made_again(finished, first, kind):
    path, work = sorted(Path(finished["output"]).glob(f"{kind}/*/*/*"))[0], Work()
    path.write_bytes(path.read_bytes()[:-100])
    result, done = run(finished, work)
    assert 0 < done["Capturing"] <= 50
    assert any(f"{path} is damaged" in note for note in work.notes)
    assert_same_chi(result, first[1])


def test_records_do_not_outlive_their_rollouts(finished):
    shutil.rmtree(Path(finished["output"], "texts"))
    done = run(finished)[1]
    assert done["Sampling model"] == done["Capturing"] == 70


def test_a_second_study_reuses_the_first(first, tmp_path):
    settings, earlier, _ = first
    sets = settings["sets"] | {"more": corpus(tmp_path / "more.jsonl", 30, 2)}
    result, done = run(settings, output=str(tmp_path / "run"), sets=sets, reuse=settings["output"])
    assert (done["Calibrating"], done["Sampling model"], done["Capturing"]) == (0, 0, 30)
    assert chi_of(result, "model").tolist() == chi_of(earlier, "model").tolist()
    with pytest.raises(UserError, match=r"reuse: .* holds no run"):
        run(settings, reuse=str(tmp_path))


def test_keep_stores_a_sample_and_gives_the_results_of_all(sae, tmp_path):
    for index, count in enumerate((500, 300)):
        corpus(tmp_path / f"web/source-{index}/a.jsonl", count, index)
    tiny.write_jsonl(tmp_path / "web/source-0/odd.jsonl", ["", "a", "b", "c"])
    sets = {"web": {"files": str(tmp_path / "web"), "documents": 700}}
    sets |= {
        name: corpus(tmp_path / f"{name}.jsonl", 80, seed)
        for seed, name in ((5, "spare"), (6, "news"))
    }
    settings = settings_of(
        tmp_path / "whole", sae, sets, held_out="spare", cluster={"shard_documents": 64}
    )
    whole, _ = run(settings)
    sets["web"]["keep"] = 100
    kept, _ = run(settings, output=str(tmp_path / "kept"))
    assert 70 < len(kept.documents("web")) < 130
    assert_same_chi(kept, whole)
    for table, columns in {
        "chi": ["firing_documents"],
        "sets": ["documents", "too_short", "empty", "tokens"],
        "sources": ["documents", "tokens"],
        "source_chi": ["chi"],
        "concepts": ["r", "r_low", "q"],
        "summary": ["delta_slope", "excess_sd"],
        "two_corpus": ["r"],
    }.items():
        for column in columns:
            ours, expected = (each.table(table)[column].to_numpy() for each in (kept, whole))
            np.testing.assert_allclose(ours, expected, rtol=0.02, atol=2e-3, err_msg=column)
    records = pq.read_table(
        [str(p) for p in (tmp_path / "whole").glob("records/*/*/*")]
    ).to_pylist()
    by_id = {row["id"]: row for row in records if row["source"]}
    for top in kept.top_peaks().to_pylist()[:20]:
        peaks = [
            (p, id)
            for id, row in by_id.items()
            for c, p in zip(row["concept"], row["peak"], strict=True)
            if c == top["concept"]
        ]
        assert max(peaks)[0] == top["peak"]
        assert (top["peak"], top["id"]) in peaks
    split, _ = run(settings, output=str(tmp_path / "kept"), held_out=0.5)
    counts = split.table("sets")["drawn"].to_pylist()
    assert (counts[0] + counts[1], counts[1] < 80) == (700, True)


@pytest.mark.slow
def test_a_sharded_replica_gives_the_same_records(llama, tmp_path):
    from ray.util import placement_group_table

    hooks = {"jumprelu": "model.layers.0", "topk": "model.layers.2"}
    saes = [tiny.save_sae(tmp_path / kind, llama, hook, kind) for kind, hook in hooks.items()]
    settings = settings_of(tmp_path / "one", saes, {"web": corpus(tmp_path / "web.jsonl", 150)})
    run(settings)
    run(settings, output=str(tmp_path / "many"), cluster={"model_shards": 2, "sae_shards": 2})
    files = [
        path for stored in ("records", "nll") for path in (tmp_path / "one").glob(f"{stored}/*/*/*")
    ]
    assert len(files) == 3
    for path in files:
        ours, expected = (
            pq.read_table(p) for p in (tmp_path / "many" / path.relative_to(tmp_path / "one"), path)
        )
        for name in expected.column_names:
            if name in ("mean", "peak", "nll"):
                flat = [np.hstack(table[name].to_pylist()) for table in (ours, expected)]
                np.testing.assert_allclose(*flat, rtol=1e-2 if name == "peak" else 2e-3, atol=1e-5)
            elif name == "position":  # rounding decides between equal peaks
                assert (
                    np.equal(*(np.hstack(t[name].to_pylist()) for t in (ours, expected))).mean()
                    > 0.99
                )
            else:
                assert ours[name] == expected[name], name
    assert {group["state"] for group in placement_group_table().values()} == {"REMOVED"}


def test_float8_measures_its_drift_beside_the_noise(sae, tmp_path):
    sets = {name: corpus(tmp_path / f"{name}.jsonl", 120, seed) for seed, name in enumerate("ab")}
    result, done = run(settings_of(tmp_path / "run", sae, sets), precision="float8")
    drift = result.table("drift").to_pylist()[-1]
    assert done["Capturing"] == 2 * 240
    assert 0.001 < drift["median_abs_change"] < 0.2
    assert 0 < drift["r_change_sd"] < drift["r_noise_sd"]


def test_an_sae_that_does_not_fit_stops_the_run_before_any_corpus_is_read(sae, tmp_path):
    settings = settings_of(tmp_path / "run", sae, {"web": corpus(tmp_path / "web.jsonl", 5)})
    with pytest.raises(UserError, match=r"does not fit .* explained variance is .* L0 is"):
        run(settings, check_fit=True)
    assert not (tmp_path / "run/texts").exists()


def test_a_corrupt_file_publishes_nothing_and_harms_nothing(finished, first, tmp_path):
    corpus(tmp_path / "bad/a.jsonl", 5)
    (tmp_path / "bad/b.jsonl").write_text('{"text": "fine"}\n{"text": "cut of')
    with pytest.raises(UserError, match=r"b\.jsonl, line 2"):
        run(finished, sets=finished["sets"] | {"bad": {"files": str(tmp_path / "bad")}})
    assert_same_chi(finished["output"], first[1])
    activity, _ = read_status(Plan(Study.model_validate(finished)).folder)
    assert (activity.state, activity.errors[0][0]) == ("failed", "bad")


@pytest.mark.parametrize(
    ("cluster", "named"), [({"device": "cuda"}, "1 GPU"), ({"accelerator_type": "B999"}, "B999")]
)
def test_a_request_that_cannot_be_met_names_the_resource(sae, tmp_path, cluster, named):
    settings = settings_of(tmp_path / "run", sae, {"web": corpus(tmp_path / "web.jsonl", 5)})
    with pytest.raises(UserError, match=f"needs .*{named}.* cannot start"):
        run(settings, cluster=cluster)
