"""Spans, pairs, whiteners and crop pools below Ray, against plain references."""

from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import stats
from transformers import AutoModelForCausalLM

from chiscope.capture.crops import audit_diversity, crop_pool
from chiscope.capture.pairs import PairCapture, calibrate_layers
from chiscope.capture.spans import Pairing, carve, crop, wave_rows
from chiscope.capture.whiteners import Whitener
from chiscope.configs.errors import UserError
from chiscope.configs.pairs import Crops
from chiscope.store.checkpoints import find_model
from chiscope.store.pairs import PairShard
from chiscope.store.rollouts import Conversation, RolloutShard
from chiscope.store.tensors import tensor_bytes
from tests import tiny
from tests.rollouts.making import foreign_shard

CPU = torch.device("cpu")


def random_ids(count, low, high, seed=0, vocabulary=398):
    random = np.random.default_rng(seed)
    return [
        random.integers(3, vocabulary, random.integers(low, high)).tolist() for _ in range(count)
    ]


def capture_of(folder, layers=None):
    model = find_model(folder)
    found = calibrate_layers(model, layers, "float32", CPU)
    settings = (found[key] for key in ("layers", "width", "layout", "precision"))
    return PairCapture(Pairing(model, *settings, batch_tokens=300, max_span=32, seed=0), CPU)


def test_spans_are_disjoint_inside_the_output_and_uniform_in_length():
    lengths, firsts = Counter(), set()
    for seed_hash in range(200):
        conversation = Conversation(np.zeros(2050, np.int32), 50, seed_hash, 0)
        starts, own = carve(conversation, 32, 0)
        assert (np.append(starts, 2050) >= np.append(50, starts + own)).all()
        assert own.sum() > 2000 - 32
        assert not np.array_equal(own, carve(conversation, 32, 1).lengths)
        lengths.update(own.tolist())
        firsts.add(starts[0])
    assert sorted(lengths) == list(range(1, 33))
    assert stats.chisquare(list(lengths.values())).pvalue > 1e-3
    assert min(firsts) == 50
    assert carve(Conversation(np.zeros(9, np.int32), 1, 0, 0), 1, 0).starts.tolist() == [
        *range(2, 9)
    ]


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "gpt2", "qwen3_next"])
def test_pairs_equal_output_hidden_states(tmp_path, architecture):
    folder = tiny.save_model(tmp_path / "model", architecture)
    prompts, outputs = random_ids(9, 2, 30), random_ids(9, 40, 120, 1)
    shard = RolloutShard(foreign_shard(tmp_path / "a.safetensors", prompts, outputs))
    content, described = capture_of(folder, [3, 0, 2])(shard, [1, 2, 4, 5, 8])
    pairs = safetensors.torch.load(content)
    assert pairs["activations"].dtype == torch.bfloat16
    assert pairs["activations"].shape == (described["counts"]["pairs"], 3, tiny.WIDTH)
    assert pairs["conversation"].unique().tolist() == [1, 2, 4, 5, 8]
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    # The last hidden state is otherwise the final norm's output, and not the block's.
    setattr(model.base_model, "ln_f" if architecture == "gpt2" else "norm", torch.nn.Identity())
    spans = pairs["span_ids"].split(pairs["span_offsets"].diff().tolist())
    columns = (pairs[name] for name in ("conversation", "prev_pos", "activations"))
    for span, row, before, stored in zip(spans, *columns, strict=True):
        ids = prompts[row] + outputs[row]
        assert before >= len(prompts[row]) - 1
        assert span.tolist() == ids[before + 1 :][: len(span)]
        states = model(torch.tensor([ids]), output_hidden_states=True).hidden_states
        expected = torch.stack([states[layer + 1][0, before] for layer in (0, 2, 3)])
        torch.testing.assert_close(stored.float(), expected, rtol=2**-8, atol=1e-4)


def test_loops_and_thinking_are_skipped_and_garbled_text_is_kept(tmp_path, llama, words):
    filler, capture = random_ids(1, 50, 51)[0], capture_of(llama)
    outputs = [words.encode(text) + filler for text in ("so <think> hm", "Ã©â€™ \ufffd")]
    outputs += [filler + [9] * 40, [], random_ids(1, 200, 201)[0]]
    for mode, kept in (("chat", [1]), ("pt", [0, 1])):
        prompts = [words.encode("<think></think>")] * 5
        path = foreign_shard(
            tmp_path / f"{mode}.safetensors", prompts, outputs, meta={"mode": mode}
        )
        content, described = capture(RolloutShard(path), range(5))
        assert safetensors.torch.load(content)["conversation"].unique().tolist() == kept
        skipped = [described["counts"][key] for key in ("looping", "too_short", "too_long")]
        assert (skipped, described["counts"]["thinking"]) == ([1, 1, 1], 2 - len(kept))
    assert capture.pairing.layers == [0, 3]
    assert safetensors.torch.load(capture(RolloutShard(path), [2])[0])["activations"].numel() == 0
    with pytest.raises(UserError, match="blocks 0 to 3, and no 4"):
        capture_of(llama, [4])


def test_waves_are_disjoint_and_together_take_the_split(tmp_path):
    path = foreign_shard(tmp_path / "a.safetensors", [[3]] * 4000, [[4]] * 4000, [0, 1] * 2000)
    cuts = ((0, 0.1), (0.1, 0.2), (0.3, 0.7))
    waves = [wave_rows(RolloutShard(path), "ar_train", *cut) for cut in cuts]
    assert sorted(np.concatenate(waves)) == list(range(0, 4000, 2))
    assert list(map(len, waves)) == pytest.approx([200, 400, 1400], rel=0.2)


@pytest.fixture(scope="module")
def vectors():
    """Correlated, of very unequal scales, and far from the origin, as residuals are."""
    random = np.random.default_rng(0)
    mixing = random.normal(size=(24, 24)) * np.geomspace(0.01, 100, 24)
    return random.normal(size=(6000, 24)) @ mixing + 1e6


def test_merged_fits_equal_one_fit_and_whiten_to_the_identity(vectors):
    first, *others = map(Whitener.fit, np.split(vectors, [0, 1, 700, 700, 5000]))
    merged = sum(others, first)
    np.testing.assert_allclose(merged.mean, vectors.mean(0), rtol=1e-13)
    np.testing.assert_allclose(merged.covariance, np.cov(vectors.T), rtol=1e-4)
    white = merged.whiten(vectors)
    np.testing.assert_allclose(np.cov(white.T), np.eye(24), atol=1e-4)
    np.testing.assert_allclose(merged.unwhiten(white), vectors, atol=1e-4, rtol=0)
    few = Whitener.fit(vectors[:9]).whiten(vectors[:9])
    assert np.linalg.eigvalsh(np.cov(few.T)) == pytest.approx([0] * 16 + [1] * 8, abs=1e-4)


def test_the_fraction_of_variance_explained(vectors):
    whitener = Whitener.fit(vectors)
    halved = (vectors + whitener.mean) / 2
    assert whitener.fve(halved, vectors) == pytest.approx(1)
    assert whitener.fve(halved, vectors, rescale=False) == pytest.approx(0.75)
    assert whitener.fve(whitener.mean, vectors) == pytest.approx(0)
    assert whitener.fve(np.roll(vectors, 1, 0), vectors) == pytest.approx(1 / 24, rel=0.1)


def test_a_pool_is_what_sets_of_tuples_give(tmp_path, words):
    """Five kinds of token, so that short crops often collide."""
    outputs, spans = random_ids(150, 5, 60, 0, 8), random_ids(60, 1, 13, 1, 8)
    conversations = [Conversation(np.array([3, 3, *ids]), 2, i, 1) for i, ids in enumerate(outputs)]
    stored = {"span_ids": np.concatenate(spans).astype(np.int32)}
    stored["span_offsets"] = np.cumsum([0, *map(len, spans)])
    (tmp_path / "pairs").write_bytes(tensor_bytes(stored, {}))
    training, settings = [PairShard(str(tmp_path / "pairs"))], Crops(window=8, validation=0.3)

    windows = []
    for each in conversations:
        starts, lengths = crop(each, 8, settings.seed)
        assert (len(starts), set(np.diff(starts)) <= {8}) == (len(each.output) // 8, True)
        assert all(2 <= start <= len(each.ids) - 8 for start in starts)
        windows += [
            tuple(each.ids[s : s + n].tolist()) for s, n in zip(starts, lengths, strict=True)
        ]
    clean = [ids for ids in windows if not any(tuple(span[: len(ids)]) == ids for span in spans)]
    earlier = {words.decode(ids) for ids in clean[:10]}
    fresh = [ids for ids in clean if words.decode(ids) not in earlier]

    pool, report = crop_pool(conversations, training, earlier, settings, words)
    counts, rows = report["counts"], pool.to_pylist()
    assert counts["span_prefix"] == len(windows) - len(clean) > 50
    assert counts["earlier"] == len(clean) - len(fresh)
    assert counts["repeated"] == len(fresh) - len(set(fresh)) > 0
    train, aside = ({tuple(r["ids"]) for r in rows if r["validation"] == v} for v in (False, True))
    prefixes = {ids[:length] for ids in train for length in range(1, len(ids))}
    assert not aside & prefixes
    assert set(fresh) - train - aside <= prefixes
    assert len(rows) == len(set(fresh)) - counts["validation_prefix"] < len(set(fresh))
    assert len({(r["seed_hash"], r["validation"]) for r in rows}) == len(pool["seed_hash"].unique())

    assert crop_pool(conversations, training, earlier, settings, words)[1] == report
    repeating = settings.model_copy(update={"deduplicate": False})
    other, other_report = crop_pool(conversations, [], (), repeating, words)
    assert other_report["fingerprint"] != report["fingerprint"]
    assert audit_diversity(pool["text"].to_pylist(), 4, 4) == 4
    with pytest.raises(UserError, match="times per epoch"):
        audit_diversity(other["text"].to_pylist(), 1)
    with pytest.raises(ValueError, match="a target 4 times per epoch"):
        Crops(uses_per_epoch=4)
