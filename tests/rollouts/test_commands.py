"""`chiscope rollouts` and `chiscope pairs` on an embedded Ray: results, resumes and reruns."""

import csv
import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from chiscope.capture.whiteners import Whitener
from chiscope.cli import rollouts as commands
from chiscope.cluster import rollouts
from chiscope.cluster.pairs import run_pairs
from chiscope.configs.bundled import configs_of
from chiscope.configs.errors import UserError
from chiscope.configs.loading import load
from chiscope.configs.pairs import Crops, PairsConfig
from chiscope.configs.rollouts import Gates, RolloutsConfig
from chiscope.configs.sets import Conversations
from chiscope.store.corpus.sets import CorpusDraw
from chiscope.store.rollouts import RolloutShard, find_shards
from tests import tiny
from tests.rollouts.making import chats
from tests.studies import ROOT, Work, write_study


def sample(settings, **changes):
    work = Work()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rollouts, "_FIRST_ROUND", 30)  # so that a larger wave reads twice
        return rollouts.run_rollouts(RolloutsConfig(**settings | changes), work), work.done


def derive(settings, **changes):
    work = Work()
    return run_pairs(PairsConfig(**settings | changes), work), work.done


def conversations_in(output):
    shards = [RolloutShard(file.url) for file in find_shards([output])]
    return {each.seed_hash: each.ids.tolist() for shard in shards for each in shard.conversations()}


def contents(pairs):
    files = [each["file"] for each in pairs.manifest["shards"]]
    return [pairs.folder.read(name) for name in (*files, *pairs.manifest["whiteners"].values())]


@pytest.fixture(scope="module")
def wave(tmp_path_factory, instruct, warm_actors):
    folder = tmp_path_factory.mktemp("wave")
    settings = {"output": str(folder / "run"), "model": instruct, "mode": "chat", "documents": 50}
    settings |= {"prompts": chats(folder / "chats.jsonl", 70)[0], "max_new_tokens": 64}
    settings["cluster"] = {"shard_documents": 20}
    return settings, sample(settings)[0]


@pytest.fixture(scope="module")
def derived(tmp_path_factory, wave):
    settings = {"output": str(tmp_path_factory.mktemp("pairs")), "rollouts": wave[0]["output"]}
    settings |= {"max_span": 4, "precision": "float32", "crops": {"window": 8}}
    return settings, derive(settings)[0]


def test_the_manifest_sums_the_shards_and_a_finished_wave_does_nothing(wave, tmp_path, capsys):
    settings, manifest = wave
    counts, stored = manifest["counts"], conversations_in(settings["output"])
    assert counts["seeds"] == len(stored) + counts["empty"] + counts["looping"] == 50
    assert counts["prompt_tokens"] + counts["output_tokens"] == sum(map(len, stored.values()))
    assert sum(manifest["splits"].values()) == len(stored)
    assert sample(settings) == (manifest, {})
    commands.rollouts(write_study(tmp_path / "wave.yaml", settings))
    assert f"{len(stored)} conversations with" in capsys.readouterr().out


def test_a_wave_resumes_grows_and_shrinks_with_the_same_rollouts(wave, tmp_path):
    settings = wave[0] | {"output": str(shutil.copytree(wave[0]["output"], tmp_path / "run"))}
    before, (first, second, _) = conversations_in(settings["output"]), wave[1]["shards"]
    Path(tmp_path, "run", first["file"]).unlink()
    for damaged in (tmp_path / "run" / second["file"], min(tmp_path.glob("run/seeds/*/*"))):
        damaged.write_bytes(damaged.read_bytes()[:-9])
    assert sample(settings)[1]["Sampling"] == 40
    assert conversations_in(settings["output"]) == before
    assert sample(settings, documents=90, cluster={"shard_documents": 33})[1]["Sampling"] == 40
    grown = conversations_in(settings["output"])
    assert before.items() <= grown.items()
    assert len(grown) > 85
    assert sample(settings, documents=25)[0]["counts"]["seeds"] == 25
    assert (
        list(conversations_in(settings["output"]))
        == list(before)[: len(conversations_in(settings["output"]))]
    )
    assert sample(settings, documents=5, max_new_tokens=6)[0]["counts"]["output_tokens"] <= 30


def test_a_gate_that_fails_in_a_worker_stops_the_run(wave, tmp_path):
    settings = {"output": str(tmp_path), "model": wave[0]["model"], "documents": 9}
    with pytest.raises(UserError, match="lengths gate failed"):
        sample(settings, stop=list(range(400)))
    assert not list(tmp_path.glob("rollouts*"))
    with pytest.raises(UserError, match="holds no finished run"):
        derive({"output": str(tmp_path / "pairs"), "rollouts": str(tmp_path)})
    with pytest.raises(UserError, match="cannot follow itself"):
        sample(settings, earlier=str(tmp_path))


def test_whitened_pairs_have_identity_covariance(derived):
    pairs = derived[1]
    activations = np.concatenate([shard.activations() for shard in pairs.shards()])
    assert len(activations) == pairs.manifest["counts"]["pairs"] > 400
    assert (pairs.layers, len(pairs.manifest["shards"])) == ([0, 1], 3)
    for index, layer in enumerate(pairs.layers):
        white = Whitener.read(pairs.whitener_url(layer)).whiten(activations[:, index])
        np.testing.assert_allclose(np.cov(white.T), np.eye(128), atol=1e-8)
        np.testing.assert_allclose(white.mean(0), 0, atol=1e-8)


def test_no_crop_begins_a_span_or_shares_its_conversation(derived, tmp_path, capsys):
    settings, pairs = derived
    spans = [span.tolist() for shard in pairs.shards() for span in shard.spans()]
    seeds = {seed for shard in pairs.shards() for seed in shard.read("seed_hash").tolist()}
    for row in pairs.crops().to_pylist():
        assert row["seed_hash"] not in seeds
        assert all(span[: len(row["ids"])] != row["ids"] for span in spans)
    assert pairs.manifest["crops"]["counts"]["span_prefix"] > 0
    commands.pairs(write_study(tmp_path / "pairs.yaml", settings))
    assert f"{len(pairs.crops())} crops" in capsys.readouterr().out


def test_the_same_settings_give_the_same_bytes_also_after_a_resume(derived, tmp_path):
    settings, first = derived[0] | {"output": str(tmp_path)}, derived[1]
    expected = contents(first)
    assert contents(derive(settings)[0]) == expected
    assert hashlib.sha256(expected[0]).hexdigest() == first.manifest["shards"][0]["sha256"]
    assert not derive(settings)[1]
    one, other, _ = (tmp_path / each["file"] for each in first.manifest["shards"])
    one.with_suffix(".json").unlink()
    other.write_bytes(other.read_bytes()[:-2])
    shutil.rmtree(tmp_path / "whiteners")
    resumed, done = derive(settings)
    assert 0 < done["Capturing"] < first.manifest["counts"]["conversations"]
    assert contents(resumed) == expected
    assert resumed.crops() == first.crops()
    assert contents(derive(settings, seed=1, whiten=False, crops=None)[0])[0] != expected[0]


def test_a_later_wave_of_pairs_extends_the_pool(derived, tmp_path):
    settings, first = derived
    crops = {"window": 8, "seed": 1, "spans_of": settings["output"], "earlier": settings["output"]}
    later, _ = derive(settings, output=str(tmp_path), skip=0.8, fraction=0.2, crops=crops)
    texts, spans = later.crops()["text"].to_pylist(), [s for p in first.shards() for s in p.spans()]
    assert texts
    assert not set(texts) & set(first.crops()["text"].to_pylist())
    for ids in later.crops()["ids"].to_pylist():
        assert all(span[: len(ids)].tolist() != ids for span in spans)


def test_pairs_can_make_their_rollouts_first(llama, tmp_path, warm_actors):
    given = {"model": llama, "documents": 10, "max_new_tokens": 60}
    pairs, done = derive({"output": str(tmp_path / "a"), "rollouts": given, "whiten": False})
    assert (done["Sampling"], pairs.manifest["counts"]["pairs"] > 10) == (10, True)
    other = tiny.save_model(tmp_path / "other", words=tiny.tokenizer(vocabulary=390))
    with pytest.raises(UserError, match="written with another tokenizer"):
        derive({"output": str(tmp_path / "b"), "rollouts": str(tmp_path / "a"), "model": other})


def test_conversations_read_alike_from_each_kind_of_file(tmp_path):
    turns = [["system", "Be brief."], ["user", 'Say "é",\nplease'], ["assistant", "é"]]
    usual = [{"role": role, "content": text} for role, text in turns]
    names = ("system", " Human", "gpt")
    shared = [{"from": name, "value": text} for name, (_, text) in zip(names, turns, strict=True)]
    with open(tmp_path / "a.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["text"], [json.dumps(usual)], [shared], ["Only a question"]])
    tiny.write_jsonl(tmp_path / "b.jsonl", [{"text": usual}, {"text": shared}, "Only a question"])

    def read(name):
        draw = CorpusDraw("a", Conversations(files=str(tmp_path / name)), 1000, 0)
        return [json.loads(text) for text in draw.samplers[None].peek().excerpts]

    assert read("a.csv") == [turns, turns, [["user", "Only a question"]]]
    assert read("b.jsonl") == read("a.csv")
    (tmp_path / "c.csv").write_text(f'text\n"{np.array(shared[::2])}"\n')  # it has no commas
    with pytest.raises(UserError, match=r"line 2: text begins as a conversation"):
        read("c.csv")


@pytest.mark.parametrize(
    ("command", "kind", "sections"),
    [("rollouts", RolloutsConfig, [Gates]), ("pairs", PairsConfig, [Crops])],
)
def test_the_demo_loads_and_the_docs_name_every_setting(command, kind, sections):
    for name in configs_of(command):
        assert load(kind, command, name).output == f"runs/{name}"
    page = (ROOT / f"docs/{command}.md").read_text()
    assert not [n for each in (kind, *sections) for n in each.model_fields if f"`{n}`" not in page]
