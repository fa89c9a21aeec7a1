"""Rollouts are pure samples, on both engines."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, GenerationConfig

from chiscope.configs.errors import UserError
from chiscope.configs.sets import RolloutSet
from chiscope.rollouts import generation, prefill
from chiscope.rollouts.engine import open_engine
from chiscope.rollouts.prompts import Prompt
from chiscope.rollouts.settings import Prompted, Rollouts
from chiscope.rollouts.shards import RolloutSampler, rollout_length
from chiscope.rollouts.vocabulary import Vocabulary
from chiscope.store.checkpoints import find_model
from chiscope.store.folder import Folder
from chiscope.store.shards import Shard
from tests import tiny
from tests.rollouts.making import SIZES, chats, reports, sample_wave

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def picky(tmp_path_factory):
    """An instruct model whose generation config asks for everything that bends a distribution."""
    folder = tmp_path_factory.mktemp("picky")
    words = tiny.tokenizer(eos=tiny.TURN)
    tiny.save_model(folder, words=words, eos_token_id=1, initializer_range=0.12, **SIZES)
    asked = {"top_k": 5, "top_p": 0.5, "temperature": 0.3, "repetition_penalty": 2.0}
    GenerationConfig(do_sample=True, eos_token_id=1, **asked).save_pretrained(folder)
    return str(folder)


@pytest.fixture(
    scope="module", params=["transformers", pytest.param("vllm", marks=pytest.mark.vllm)]
)
def engine(request, picky):
    engine = open_engine(request.param, find_model(picky), 40, DEVICE)
    assert engine.name.startswith(request.param)
    return engine


def sample(engine, stop, seeds):
    return [each.ids for each in engine.generate([Prompt([0], 8, seed, stop) for seed in seeds])]


def test_tokens_follow_the_softmax(engine, picky):
    rollouts = torch.tensor([[0, *ids] for ids in sample(engine, [], range(1500))])
    with torch.no_grad():
        chances = AutoModelForCausalLM.from_pretrained(picky)(rollouts[:, :-1]).logits.softmax(-1)
    # Each token's rank given its own context, which shows truncation and temperature at any step.
    ranked, order = chances.flatten(0, 1).double().sort(descending=True)
    ranks = (order == rollouts[:, 1:].reshape(-1, 1)).nonzero()[:, 1]
    edges = [0, 1, 2, 5, 10, 30, 100, 200, 300]
    observed = np.add.reduceat(np.bincount(ranks, minlength=400), edges)
    expected = np.add.reduceat(ranked.sum(0).numpy(), edges)
    assert expected.min() > 50
    assert stats.chisquare(observed, expected * observed.sum() / expected.sum()).pvalue > 1e-3
    first = np.bincount(rollouts[:, 1], minlength=400) / 1500
    assert np.corrcoef(first, chances[0, 0])[0, 1] > 0.9


def test_a_rollout_depends_on_its_seed_alone(engine):
    together = sample(engine, [], range(20))
    assert len(set(map(tuple, together))) == 20
    assert sample(engine, [], [13, 2]) == [together[13], together[2]]


def test_a_rollout_ends_at_its_first_stop_token_and_at_no_other(engine):
    free, stop = sample(engine, [], range(300)), list(range(100, 140))
    assert any(1 in ids[:-1] for ids in free)
    for ids, cut in zip(free, sample(engine, stop, range(300)), strict=True):
        assert cut == ids[: next((i + 1 for i, token in enumerate(ids) if token in stop), 8)]


def branching_prompts():
    """A shared head, groups that differ in their last tokens, repeats, and prefixes of others."""
    random = np.random.default_rng(0)

    def tokens(most):
        return random.integers(3, 400, random.integers(1, most)).tolist()

    head = tokens(12)
    stems = [head + tokens(12) for _ in range(4)] + [tokens(20), [5]]
    ids = [stem + tokens(4) for stem in stems for _ in range(3)] + stems + stems[:2] + [head]
    lengths = random.integers(1, 12, len(ids)).tolist()
    return [
        Prompt(each, length, i) for i, (each, length) in enumerate(zip(ids, lengths, strict=True))
    ]


@torch.no_grad()
def teacher_forced(model, prompt, ids):
    logits = model(torch.tensor([[*prompt.ids, *ids[:-1]]], device=model.device)).logits
    return logits[0, len(prompt.ids) - 1 :].log_softmax(-1).cpu()


def check_logprobs(model, prompts, completions):
    for prompt, (ids, logprobs, _) in zip(prompts, completions, strict=True):
        assert len(ids) == prompt.length
        plain = teacher_forced(model, prompt, ids)[range(len(ids)), ids]
        np.testing.assert_allclose(logprobs, plain, atol=2e-3)


def test_prompts_of_mixed_length_get_the_logprobs_of_the_plain_forward_pass(engine, picky):
    prompts = branching_prompts()
    check_logprobs(AutoModelForCausalLM.from_pretrained(picky), prompts, engine.generate(prompts))


def test_seeded_prompts_that_overfill_one_step_are_all_answered(engine):
    ids = np.random.default_rng(0).integers(3, 400, (200, 29)).tolist()
    prompts = [Prompt(each, 3, seed) for seed, each in enumerate(ids)]
    assert [each.ids for each in engine.generate(prompts)[140:143]] == [
        each.ids for each in engine.generate(prompts[140:143])
    ]


def test_greedy_prompts_choices_and_samples_share_a_call_from_any_thread(engine, picky):
    model = AutoModelForCausalLM.from_pretrained(picky)
    greedy, free = Prompt([7, 8, 9], 6, temperature=0), Prompt([7, 8], 5, seed=3)
    choice, cold = Prompt([7, 8, 9, 10], 1, choices=[50, 7, 300]), replace(greedy, temperature=0.02)
    with ThreadPoolExecutor(2) as threads:
        mixed, (alone,) = threads.map(engine.generate, [[greedy, choice, free, cold], [free]])
    assert teacher_forced(model, greedy, mixed[0].ids).argmax(1).tolist() == mixed[0].ids
    chances = teacher_forced(model, choice, [0])[0, choice.choices].softmax(0)
    np.testing.assert_allclose(mixed[1].chances, chances, atol=1e-4)
    assert mixed[1].ids == [choice.choices[chances.argmax()]]
    assert mixed[2].ids == alone.ids
    assert mixed[3].ids[0] == mixed[0].ids[0]
    check_logprobs(model, [greedy, choice, free, cold], mixed)
    with pytest.raises(UserError, match="context of 40"):
        engine.generate([Prompt([1] * 30, 11)])


def test_a_schema_is_obeyed_or_refused(engine, picky):
    schema = {"type": "object", "properties": {"a": {"enum": ["x", "y"]}}, "required": ["a"]}
    prompts = [Prompt([7], 30, seed, schema=schema) for seed in range(6)]
    if not engine.constrains:
        with pytest.raises(ValueError, match="schema"):
            engine.generate(prompts)
        return
    words = vocabulary_of(picky).tokenizer
    for ids, _, _ in engine.generate(prompts):
        assert json.loads(words.decode(ids, skip_special_tokens=True))["a"] in "xy"


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_each_architecture_gets_its_own_distribution(tmp_path, monkeypatch, architecture):
    monkeypatch.setitem(prefill._ROW_TOKENS, "cpu", 24)
    folder = tiny.save_model(tmp_path, architecture)
    engine = open_engine("transformers", find_model(folder), 60, torch.device("cpu"))
    assert engine.shares_prefixes == (architecture not in ("qwen3_next", "bloom", "mamba"))
    engine.cache_tokens = 400  # several batches
    prompts = [*branching_prompts()[:: 1 if engine.shares_prefixes else 3], Prompt([5], 40)]
    check_logprobs(engine.model, prompts, engine.generate(prompts))


def test_a_shared_prefix_is_computed_once(llama):
    engine = open_engine("transformers", find_model(llama), 160, torch.device("cpu"))
    seen, projected = [], []
    model = engine.model
    model.model.embed_tokens.register_forward_hook(lambda *call: seen.append(call[2].shape[1]))
    model.lm_head.register_forward_hook(lambda *call: projected.append(call[2].shape[1]))
    head = list(range(100))
    ids = [head + [stem] * 20 + [end] for stem in range(100, 180) for end in range(4)]
    engine.generate([Prompt(each, 1) for each in ids])
    assert (sum(seen), sum(projected)) == (100 + 80 * (20 + 4), 320)


def rollouts_of(folder, name="a", text_tokens=None, **spec):
    generator, spec = find_model(folder), RolloutSet(model=folder, documents=1, **spec)
    return Rollouts(name, generator, spec, 0, 24, text_tokens or 1)


def vocabulary_of(folder, **spec):
    rollouts = rollouts_of(folder, **spec)
    return Vocabulary(rollouts.generator, rollouts.spec)


def test_an_instruct_model_starts_from_end_of_text_and_stops_at_either_end(picky):
    vocabulary = vocabulary_of(picky)
    assert (vocabulary.start, vocabulary.stop) == (0, [0, 1])
    chosen = vocabulary_of(picky, start="<s>", stop=tiny.TURN)
    assert (chosen.start, chosen.stop) == (2, [1])
    with pytest.raises(UserError, match="'<nope>' is no token"):
        vocabulary_of(picky, start="<nope>")


def test_a_model_whose_documents_start_with_bos_is_sampled_from_it(tmp_path):
    folder = tiny.save_model(tmp_path, words=tiny.tokenizer(bos="<s>", adds_bos=True))
    assert vocabulary_of(folder).start == 2


def test_control_tokens_go_and_indentation_stays(picky):
    vocabulary = vocabulary_of(picky, remove_tokens="z")
    ids = vocabulary.tokenizer.encode("<s>if<|fim_prefix|>:\n    xz", add_special_tokens=False)
    assert vocabulary.text(ids) == ("if:\n    x", False)
    assert vocabulary.text(vocabulary.tokenizer.convert_tokens_to_ids(list("the"))) == ("the", True)


def test_every_rollout_of_every_set_has_its_own_seed(picky, tmp_path):
    texts = Counter()
    for name in "ab":
        sampler = RolloutSampler(rollouts_of(picky, name, 10_000), "transformers", DEVICE)
        for shard in (Shard(name, 0, 10), Shard(name, 10, 20)):
            sampler.store(Folder(tmp_path), Prompted(shard))
            texts.update(Folder(tmp_path).read_parquet(shard.file("texts"))["text"].to_pylist())
    assert len(texts) >= 39


def test_a_finer_tokenizer_writes_enough_to_fill_the_encoder(picky):
    vocabulary = vocabulary_of(picky)
    own = len(vocabulary.tokenizer.encode(" ".join(tiny.calibration_texts())))
    assert rollout_length(rollouts_of(picky, text_tokens=own), vocabulary) == 24
    assert 48 <= rollout_length(rollouts_of(picky, text_tokens=own // 2), vocabulary) < 160


def test_a_wave_passes_its_gates_on_either_engine(engine, picky, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "open_engine", lambda *settings: engine)
    given = {"mode": "continuation", "prefix_tokens": 8, "max_new_tokens": 20, "documents": 40}
    (shard,) = sample_wave(tmp_path, picky, tiny.texts(50), **given)
    assert (shard.meta["engine"], shard.meta["counts"]["seeds"]) == (engine.name.split()[0], 40)
    assert [report["passed"] for report in reports(tmp_path).values()] == [True] * 5


@pytest.mark.vllm
@pytest.mark.usefixtures("ray_session")
def test_vllm_has_ended_before_capture_begins(instruct, sae, tmp_path):
    """So they never share a GPU, of which vLLM takes nearly all."""
    from ray._private.state import actors

    from tests.studies import Work, run, settings_of

    def workers():
        own = (each for each in actors().values() if each["ActorClassName"] == "Worker")
        return {each["Pid"] for each in own if each["State"] == "ALIVE"}

    class Watching(Work):
        @contextmanager
        def stage(self, title, total=None, unit=""):
            with super().stage(title) as advance:
                yield advance
                alive[title] = workers()

    alive, prompts = {}, chats(tmp_path / "chats.jsonl", 40)[0]
    sets = {"a": {"model": instruct, "documents": 40, "mode": "chat", "prompts": prompts}}
    settings = settings_of(tmp_path / "run", sae, sets, cluster={"shard_documents": 10})
    result, done = run(settings, Watching())
    assert result.table("rollouts")["engine"][0].as_py().startswith("vllm")
    assert done["Capturing"] == 40
    assert alive["Sampling a"]
    assert not alive["Sampling a"] & alive["Capturing"]
