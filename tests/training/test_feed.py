from itertools import islice

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from chiscope.capture.calibration import calibrate_hook
from chiscope.capture.settings import Mode
from chiscope.concepts.training import feed as feeds
from chiscope.concepts.training.contexts import Contexts, split_corpus
from chiscope.concepts.training.feed import Feed, HeldOut, Source
from chiscope.configs.errors import UserError
from chiscope.store.checkpoints import find_model
from chiscope.store.folder import Folder
from chiscope.store.texts import Document
from tests import tiny
from tests.training.plans import CPU, TEXTS, plan_of

MODE = Mode(4096, False, "packed", "float32")
SINK = 7
DOCUMENTS = [np.random.default_rng(n).integers(5, 60, n, np.int32) for n in (1, 9, 15, 16, 70, 131)]


def source_of(folder, bos=False):
    ref = find_model(folder)
    return Source(
        ref, calibrate_hook(ref, "blocks.2.hook_resid_pre", 16, bos, "float32", CPU), 5, CPU
    )


@pytest.fixture(scope="module")
def source(llama):
    return source_of(llama)


def test_contexts_cover_each_document_in_order():
    pieces = list(Contexts.of(DOCUMENTS, 16, [2]))
    expected = [[2, *ids[i : i + 15]] for ids in DOCUMENTS for i in range(0, len(ids), 15)]
    assert [piece.tolist() for piece in pieces] == expected


@pytest.mark.parametrize(("architecture", "buffer"), [("gpt_neox", 50), ("bloom", 1000)])
def test_an_epoch_is_every_plain_activation_once_but_for_sinks_and_bos(
    tmp_path, architecture, buffer
):
    def sink(model):
        model.get_input_embeddings().weight[SINK] *= 1000

    change = sink if architecture == "gpt_neox" else None  # BLOOM normalizes its embeddings
    folder = tiny.save_model(tmp_path, architecture, words=tiny.tokenizer(bos="<s>"), change=change)
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    contexts, plain = Contexts.of(DOCUMENTS, 16, [2]), []
    for ids in (torch.tensor(piece).long() for piece in contexts):
        states = model(ids[None], output_hidden_states=True).hidden_states[2][0]
        plain.append(states[1:][(ids[1:] != SINK) | (change is None)])
    plain = torch.cat(plain)
    assert (len(plain) < contexts.tokens) == bool(change)

    feed = Feed(source_of(folder, bos=True), contexts, len(plain), buffer, seed=0)
    epochs = [next(feed), next(feed)]
    for epoch in epochs:
        same = torch.cdist(epoch.double(), plain.double()) < 1e-3
        twins = (torch.cdist(plain.double(), plain.double()) < 1e-3).sum(0)
        assert same.any(1).all()
        assert torch.equal(same.sum(0), twins)
        assert (same.int().argmax(1).diff() == 1).float().mean() < 0.1
    assert not torch.allclose(*epochs, atol=0.1)


@pytest.mark.parametrize("buffer", [60, 1000])
def test_a_feed_goes_on_from_its_position_with_the_same_batches(source, buffer):
    first, second = (Feed(source, Contexts.of(DOCUMENTS, 16, []), 32, buffer, 3) for _ in range(2))
    list(islice(first, 11))
    second.fill, second.served = first.fill, first.served
    assert torch.equal(torch.cat(list(islice(first, 9))), torch.cat(list(islice(second, 9))))


def test_held_out_activations_are_the_same_when_they_are_not_kept(source, monkeypatch):
    contexts = Contexts.of(DOCUMENTS, 16, [])
    kept = torch.cat(list(HeldOut(source, contexts, 32)))
    monkeypatch.setattr(feeds, "_KEPT_BYTES", 0)
    assert len(kept) == contexts.tokens
    assert torch.equal(torch.cat(list(HeldOut(source, contexts, 32))), kept)


def split_of(tmp_path, llama, texts, **settings):
    folder, decode = Folder(tmp_path), AutoTokenizer.from_pretrained(llama).decode
    split = split_corpus(folder, plan_of(folder, llama, texts, **settings), MODE)
    return (
        [decode(ids) for ids in split.training],
        [decode(ids) for ids in split.validation],
        split.facts,
    )


def test_duplicates_and_clusters_are_never_on_both_sides(tmp_path, llama):
    training, held_out, _ = split_of(tmp_path / "a", llama, TEXTS * 2, cap_tokens=10**6)
    assert held_out
    assert not set(training) & set(held_out)
    clustered = [Document("", text, cluster=str(i % 10)) for i, text in enumerate(TEXTS)]
    sides = split_of(tmp_path / "b", llama, clustered)[:2]
    training, held_out = ({int(text.split()[0]) % 10 for text in side} for side in sides)
    assert held_out
    assert not training & held_out


def test_the_hashes_follow_the_texts_and_not_their_order_or_shards(tmp_path, llama):
    facts = split_of(tmp_path / "a", llama, TEXTS)[2]
    assert split_of(tmp_path / "b", llama, TEXTS[::-1], shard_size=7)[2] == facts
    assert split_of(tmp_path / "c", llama, [*TEXTS[1:], "another"])[2] != facts


def test_a_corpus_beyond_the_cap_is_sampled_from_every_shard(tmp_path, llama):
    texts = [f"{i} {text}" for i, text in enumerate(tiny.texts(2000))]
    training = split_of(tmp_path, llama, texts, shard_size=500)[0]
    assert 200 < len(training) < 1000
    assert {int(text.split()[0]) // 500 for text in training} == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (TEXTS[:3], "too few to hold out 400"),
        ([" "], "has 0 tokens"),
        ([" ".join(TEXTS)], "never split"),
    ],
)
def test_a_corpus_that_cannot_be_split_is_refused(tmp_path, llama, texts, message):
    with pytest.raises(UserError, match=message):
        split_of(tmp_path, llama, texts)
