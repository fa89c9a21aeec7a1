"""Prompted rollouts, true continuations and stored shards as the sets of a study."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch

from chiscope.cluster.outlook import outlook
from chiscope.cluster.plan import Plan
from chiscope.configs.errors import UserError
from chiscope.configs.sets import RolloutSet
from chiscope.configs.study import Study
from chiscope.rollouts.prompts import Prompt
from chiscope.rollouts.settings import Rollouts
from chiscope.rollouts.transformers_engine import TransformersEngine
from chiscope.store.checkpoints import ModelRef, find_model
from tests import tiny
from tests.rollouts.making import as_prompt, chats, foreign_shard
from tests.studies import run, settings_of

PREFIX = 12


@pytest.fixture(scope="module")
def study(tmp_path_factory, instruct, words, sae, warm_actors):
    folder = tmp_path_factory.mktemp("study")
    documents = {f"doc-{i}": text for i, text in enumerate([*tiny.texts(23, 1, (12, 40)), "a b"])}
    rows = [{"id": name, "text": text} for name, text in documents.items()]
    web = tiny.write_jsonl(folder / "web.jsonl", rows)
    prompts, conversations = chats(folder / "chats.jsonl", 30)
    outputs = tiny.texts(12, 2, (4, 9))
    encoded = [[*words.encode(text), 1] for text in outputs]
    meta = {"model": instruct, "engine": "sglang"}
    foreign_shard(folder / "theirs/0.safetensors", [[9] * 7] * 12, encoded, [0, 3, 1] * 4, meta)
    continuing = {"mode": "continuation", "prompts": web, "prefix_tokens": PREFIX}
    sets = {
        "true": {"continuations_of": "continued"},
        "continued": {"model": instruct, "documents": 24} | continuing,
        "chat": {"model": instruct, "documents": 14, "mode": "chat", "prompts": prompts},
        "theirs": {"shards": str(folder / "theirs"), "splits": ["ar_train", "eval"]},
    }
    settings = settings_of(folder / "run", sae, sets, held_out="theirs", min_tokens=1)
    settings["cluster"] = {"shard_documents": 10}
    return settings, run(settings)[0], documents, conversations, outputs


def stored(settings, name):
    plan = Plan(Study.model_validate(settings))
    files = [plan.folder.url(shard.file("texts")) for shard, _ in plan.slices(name)]
    return plan.rollouts(name), pq.read_table(files).to_pylist()


def test_only_what_the_model_wrote_after_each_prompt_counts(study, instruct, words):
    settings, result, documents, conversations, _ = study
    engine = TransformersEngine(find_model(instruct), 160, torch.device("cpu"))
    prompts = {name: words.encode(text)[:PREFIX] for name, text in documents.items()}
    prompts |= {
        row["id"]: words.encode(as_prompt(row["conversation"][0]["content"]))
        for row in conversations
    }
    for name in ("continued", "chat"):
        rollouts, rows = stored(settings, name)
        rows = [row for row in rows if row["id"] != "doc-23"]
        seeds = [rollouts.seed_of(row["index"], row["id"]) for row in rows]
        asked = [Prompt(prompts[r["id"]], 48, s, [0, 1]) for r, s in zip(rows, seeds, strict=True)]
        counted = {row["id"]: row["text"] for row in result.documents(name).to_pylist()}
        assert len(counted) > 12
        for row, (ids, _, _) in zip(rows, engine.generate(asked), strict=True):
            assert row["generated"] == [token for token in ids if token > 1]
            text = words.decode([token for token in ids if token not in (0, 1, 2, 398)])
            assert counted.get(row["id"], text) == text


def test_true_continuations_are_the_rest_of_the_same_documents(study, words):
    _, result, documents, _, _ = study
    rows = result.documents("true").to_pylist()
    assert {row["id"] for row in rows} == documents.keys() - {"doc-23"}
    for row in rows:
        assert row["text"] == words.decode(words.encode(documents[row["id"]])[PREFIX:][:48])
    sets = {row["set"]: row for row in result.table("sets").to_pylist()}
    assert (sets["true"]["kind"], sets["true"]["empty"]) == ("corpus", 1)
    assert (sets["continued"]["kind"], sets["continued"]["drawn"]) == ("rollouts", 24)


def test_shards_that_others_made_give_their_outputs(study):
    _, result, _, _, outputs = study
    expected = [text for i, text in enumerate(outputs) if i % 3 < 2]
    assert sorted(result.documents("theirs")["text"].to_pylist()) == sorted(expected)
    described = [(row["mode"], row["engine"][:6]) for row in result.table("rollouts").to_pylist()]
    assert described == [("continuation", "transf"), ("chat", "transf"), ("shards", "sglang")]


def test_a_rerun_samples_only_new_prompts_and_never_keeps_those_of_another_prefix(study):
    settings, sets = study[0], study[0]["sets"]

    def left(name, **changes):
        changed = settings | {"sets": sets | {name: sets[name] | changes}}
        ahead = outlook(Plan(Study.model_validate(changed)))
        return {
            name: each.documents - each.texts for name, each in ahead.items() if each.tokens_left
        }

    assert left("chat") == {}
    assert left("chat", documents=20) == {"chat": 6}
    assert left("continued", prefix_tokens=8) == {"true": 24, "continued": 24}
    assert left("theirs", splits="eval", documents=3) == {"theirs": 3}


def test_the_parity_gate_guards_a_studys_rollouts(study, instruct):
    settings = study[0]
    (passed,) = Path(settings["output"]).glob("calibrations/parity-*")
    assert json.loads(passed.read_text())["mean_gap"] < 1e-4
    strict = {"model": instruct, "documents": 4, "precision": "bfloat16", "parity": 1e-4}
    settings = settings | {"sets": settings["sets"] | {"rough": strict}}
    with pytest.raises(UserError, match=r"parity gate failed.*bfloat16"):
        run(settings)
    assert Plan(Study.model_validate(settings)).unsampled("rough")


def test_unprompted_streams_keep_their_names():
    spec = RolloutSet(model="m", documents=1)
    assert Rollouts("a", ModelRef("m", None, "x"), spec, 0, 64, 900).stream == "fb045e5e9586d95a"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"model": "m", "documents": 1, "mode": "chat"}, "needs `prompts`"),
        ({"model": "m", "documents": 1, "prompts": "a.jsonl"}, "needs `mode: chat` or"),
        ({"continuations_of": "a"}, "is no set with `mode: continuation`"),
        ({"shards": "/no/such/folder"}, r"matches no \.safetensors file"),
    ],
)
def test_a_mistake_in_a_set_is_named(tmp_path, sae, spec, message):
    with pytest.raises((UserError, ValueError), match=message):
        Plan(Study.model_validate(settings_of(tmp_path, sae, {"a": spec})))
