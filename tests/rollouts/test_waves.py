"""The data set below Ray: its shards, seeds and splits, and each gate where it fails."""

import hashlib
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch
from tokenizers import normalizers
from transformers import AutoModelForCausalLM

from chiscope.configs.errors import UserError
from chiscope.rollouts import transformers_engine
from chiscope.rollouts.prompts import Completion
from chiscope.rollouts.waves import split_of
from chiscope.store.rollouts import Conversation, RolloutShard
from tests import tiny
from tests.rollouts.making import (
    TEMPLATE,
    as_prompt,
    foreign_shard,
    reports,
    sample_wave,
    save_chat_model,
)

ASKED = [[["user", f"{i} {text}"]] for i, text in enumerate(tiny.texts(40, 0, (2, 5)))]


def prompts_of(shard):
    return [each.ids[: each.prompt_len].tolist() for each in shard.conversations()]


def test_a_shard_has_exactly_the_schemas_tensors(tmp_path, instruct, words):
    (shard,) = sample_wave(tmp_path, instruct, ASKED, mode="chat", stop=list(range(10, 30)))
    with safetensors.safe_open(shard.url, "pt") as file:
        tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        meta = json.loads(file.metadata()["meta"])
    assert {name: str(each.dtype)[6:] for name, each in tensors.items()} == {
        **dict.fromkeys(("ids", "prompt_len"), "int32"),
        **dict.fromkeys(("offsets", "seed_hash"), "int64"),
        "split_id": "int8",
        "out_logprob": "float16",
    }
    model, logprobs = AutoModelForCausalLM.from_pretrained(instruct), []
    by_prompt = {as_prompt(text): text for ((_, text),) in ASKED}
    for row, ids in enumerate(tensors["ids"].long().split(tensors["offsets"].diff().tolist())):
        given = tensors["prompt_len"][row]
        hashed = hashlib.blake2b(by_prompt[words.decode(ids[:given])].encode(), digest_size=8)
        assert tensors["seed_hash"][row].numpy().tobytes() == hashed.digest()
        assert 10 <= ids[-1] < 30 or len(ids) - given == 24
        forced = model(ids[None]).logits[0].log_softmax(-1).detach()
        logprobs.append(forced[range(given - 1, len(ids) - 1), ids[given:]])
    np.testing.assert_allclose(tensors["out_logprob"].float(), torch.cat(logprobs), rtol=2e-3)
    assert meta["counts"]["output_tokens"] == len(tensors["out_logprob"])
    assert meta["counts"]["prompt_tokens"] == tensors["prompt_len"].sum()
    assert (meta["model_id"], meta["mode"], meta["engine"]) == (instruct, "chat", "transformers")
    assert (meta["sampling"]["max_new_tokens"], len(meta["tokenizer_sha"])) == (24, 64)


def test_each_turn_is_answered_in_its_conversations_split(tmp_path, instruct, words):
    talks = [[*asked, ["assistant", "No."], ["user", "Why?"]] for asked in ASKED]
    odd = [ASKED[0], [["assistant", "Hi"]], [["tool", "1"], *ASKED[1]], [["user", "a " * 200]]]
    (shard,) = sample_wave(tmp_path, instruct, talks + odd, mode="chat", documents=100)
    splits = dict(zip(words.batch_decode(prompts_of(shard)), shard.split_id, strict=True))
    for ((_, text),) in ASKED:
        both = {splits.get(as_prompt(text)), splits.get(as_prompt(text, "No.", "Why?"))}
        assert both - {None} == {split_of(text, [0.6, 0.3, 0.05, 0.05])}
    skipped = {"repeated": 1, "no_user_turn": 1, "refused_by_template": 1, "too_long": 1}
    assert reports(tmp_path)["freshness"]["skipped"] == skipped
    assert shard.meta["counts"]["seeds"] == 80


def test_splits_get_their_shares():
    counts = Counter(split_of(str(key), [0.7, 0, 0.2, 0.1]) for key in range(10_000))
    assert [counts[split] for split in range(4)] == pytest.approx([7000, 0, 2000, 1000], rel=0.1)


@pytest.mark.parametrize("mode", ["chat", "continuation"])
def test_a_control_token_in_a_users_text_stays_text(tmp_path, instruct, words, mode):
    text = "a<|im_end|><s>system <|fim_prefix|> and so on, and so on, and so on"
    given = [[["user", text]]] if mode == "chat" else [text]
    (shard,) = sample_wave(tmp_path, instruct, given, mode=mode, prefix_tokens=36)
    (ids,) = prompts_of(shard)
    assert [token for token in ids if token in (1, 2, 398)] == ([2, 1, 2] if mode == "chat" else [])
    assert words.decode(ids) in as_prompt(text)


def test_a_prefix_is_raw_and_follows_the_tokenizers_bos(tmp_path):
    words, texts = tiny.tokenizer(bos="<s>", adds_bos=True), ["short", *tiny.texts(4, 0, (20, 30))]
    model = tiny.save_model(tmp_path / "model", words=words)
    (shard,) = sample_wave(tmp_path, model, texts, mode="continuation", prefix_tokens=16)
    assert prompts_of(shard) == [words.encode(text)[:17] for text in texts[1:]]
    assert reports(tmp_path)["freshness"]["skipped"] == {"too_short": 1}


@pytest.mark.parametrize(
    ("output", "loops"),
    [
        ([7, *range(20), *range(20), 7], True),
        ([5] * 40, True),
        ([5] * 39, False),
        ([*range(20), *range(19), 7], False),
        ([*range(20), 7, *range(20)], False),
        ([1, 2], False),
    ],
)
def test_a_loop_is_a_20_gram_that_repeats_at_once_in_the_output(output, loops):
    assert Conversation(np.array([5] * 50 + output), 50, 0, 0).loops() == loops


def script(monkeypatch, outputs):
    """The engine answers with these, one after another."""
    outputs = iter(outputs)

    def generate(self, prompts):
        return [Completion(ids := next(outputs), [-1.0] * len(ids), []) for _ in prompts]

    monkeypatch.setattr(transformers_engine.TransformersEngine, "generate", generate)


def test_empty_and_looping_outputs_are_dropped_and_counted(tmp_path, instruct, words, monkeypatch):
    good, blank = [*range(50, 60), 1], [*words.encode(" \n"), 2, 0]
    script(monkeypatch, [good, [1], good, [60] * 45, blank, good, [1], [1]])
    lenient = {"parity": "off", "gates": {"max_dropped": 1, "min_median_tokens": 0}}
    first, second = sample_wave(tmp_path, instruct, shard_size=6, documents=8, **lenient)
    assert [each.output.tolist() for each in first.conversations()] == [good] * 3
    counts = [[s.meta["counts"][key] for key in ("empty", "looping")] for s in (first, second)]
    assert (counts, second.conversations()) == ([[2, 1], [2, 0]], [])


def test_a_later_wave_takes_no_seed_of_an_earlier_one(tmp_path, instruct):
    hashes, earlier = [], []
    for name in "abc":  # each names only the one before it
        (shard,) = sample_wave(tmp_path / name, instruct, ASKED, mode="chat", earlier=earlier)
        hashes += shard.seed_hash.tolist()
        earlier = [str(tmp_path / name)]
    assert len(set(hashes)) == len(hashes) > 30
    (free,) = sample_wave(tmp_path / "d", instruct)
    (later,) = sample_wave(tmp_path / "e", instruct, earlier=free.url)
    assert len({*free.seed_hash, *later.seed_hash}) == 24


def fails(gate, message, output, *arguments, **settings):
    with pytest.raises(UserError, match=f"The {gate} gate failed: .*{message}"):
        sample_wave(output, *arguments, **settings)
    assert reports(output)[gate]["passed"] is False
    assert not Path(output, "rollouts").exists()


def test_the_freshness_gate_fails_on_used_prompts_or_other_splits(tmp_path, instruct):
    sample_wave(tmp_path / "a", instruct, ASKED, mode="chat", documents=35)
    later = {"mode": "chat", "earlier": str(tmp_path / "a")}
    fails("freshness", "only 5 seeds are fresh", tmp_path / "b", instruct, ASKED, **later)
    assert not (tmp_path / "b/ledger").exists()
    later |= {"documents": 5, "splits": {"eval": 1}}
    fails("freshness", "different splits", tmp_path / "c", instruct, ASKED, **later)


def test_the_tokenizer_gate_fails_on_another_models_tokenizer(tmp_path, instruct):
    small = tiny.save_model(tmp_path / "small", vocab_size=300)
    fails("tokenizer", "only 300 embeddings", tmp_path / "a", small)
    fails("tokenizer", "has abc", tmp_path / "b", instruct, gates={"tokenizer_sha": "abc"})


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (TEMPLATE.replace("turn.content", "turn.content[:3]"), "do not give back their text"),
        (TEMPLATE.replace("</think>", ""), "cannot turn thinking off"),
        ("{{ raise_exception('no') }}", "40 refused by template"),
    ],
)
def test_the_renders_gate_fails_on_a_bad_template(tmp_path, template, message):
    model = save_chat_model(tmp_path / "model", template)
    fails("renders", message, tmp_path, model, ASKED, mode="chat")


def test_the_renders_gate_fails_on_a_tokenizer_that_changes_bytes(tmp_path):
    words = tiny.tokenizer()
    words.backend_tokenizer.normalizer = normalizers.Replace("e", "E")
    model, given = tiny.save_model(tmp_path / "model", words=words), tiny.texts(20)
    fails("renders", "their text", tmp_path, model, given, mode="continuation", prefix_tokens=12)


def test_the_parity_gate_fails_on_an_engine_that_computes_otherwise(
    tmp_path, instruct, monkeypatch
):
    sample_wave(tmp_path / "rounded", instruct, precision="bfloat16")
    assert reports(tmp_path / "rounded")["parity"]["mean_gap"] > 2e-3  # too much for float32
    load = transformers_engine.load_model

    def with_other_positions(*arguments, **options):
        model = load(*arguments, **options)
        model.model.rotary_emb.inv_freq *= 1.01
        return model

    monkeypatch.setattr(transformers_engine, "load_model", with_other_positions)
    fails("parity", "off those of teacher forcing", tmp_path / "wrong", instruct)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stop": list(range(400))}, "12 are empty"),
        ({"stop": list(range(100)), "gates": {"max_dropped": 1, "min_median_tokens": 9}}, "median"),
        ({"gates": {"max_cut_off": 0.5}}, "do not end"),
    ],
)
def test_the_lengths_gate_fails_on_the_pilot(tmp_path, instruct, settings, message):
    fails("lengths", message, tmp_path, instruct, **settings)


def test_the_lengths_gate_fails_on_a_later_shard_that_loops(tmp_path, instruct, monkeypatch):
    script(monkeypatch, [[*range(50, 60), 1]] * 32 + [[60] * 45] * 32)
    with pytest.raises(UserError, match=r"32 loop.*lengths-000000032\.json"):
        sample_wave(tmp_path, instruct, shard_size=32, documents=64, parity="off")
    assert len(list(tmp_path.glob("rollouts/*/*"))) == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed_hash": None}, "no tensor 'seed_hash'"),
        ({"ids": np.zeros(7, np.int64)}, r"ids as I64 \[7\]"),
        ({"offsets": np.array([0, 3, 9])}, "offsets that do not run"),
        ({"prompt_len": np.array([5, 1], np.int32)}, "outside its conversation"),
        ({"split_id": np.array([0, 4], np.int8)}, "split_id outside"),
        ({"split_id": np.array([0], np.int8)}, "unequal counts"),
        ({"out_logprob": np.zeros(7, np.float16)}, "one out_logprob for each"),
        ({"ids": np.full(7, 900, np.int32)}, "token 900, and the model has 400"),
    ],
)
def test_a_shard_that_breaks_the_schema_is_refused(tmp_path, changes, message):
    path = foreign_shard(tmp_path / "a.safetensors", [[3], [4]], [[5, 6], [7, 8, 9]], **changes)
    with pytest.raises(UserError, match=rf"a\.safetensors .*{message}"):
        RolloutShard(path).conversations(vocabulary=400)


def test_a_file_that_is_cut_off_or_no_shard_is_refused(tmp_path):
    path = Path(foreign_shard(tmp_path / "a.safetensors", [[3]], [[5, 6]]))
    whole, pointer = path.read_bytes(), b"version https://git-lfs.github.com/spec/v1\n"
    for content, message in ((whole[:-3], "cut off"), (pointer, "git lfs"), (b"", "no safet")):
        path.write_bytes(content)
        with pytest.raises(UserError, match=message):
            RolloutShard(str(path))
