import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from chiscope.capture.batches import group
from chiscope.capture.replica import LocalReplica
from chiscope.configs.errors import UserError
from chiscope.store.records import firings_of
from tests import tiny
from tests.capturing import CPU, Captured, assert_same_means, plan_of, with_mode
from tests.plain import Plain

TEXTS = tiny.texts(20)


@pytest.fixture(scope="module")
def plan(llama, sae):
    return plan_of(llama, sae)


def test_every_window_has_its_mean_peak_and_position(plan, llama, sae):
    firings = firings_of(Captured(plan, TEXTS).tables[0])
    windows = [
        latents[start : start + 16]
        for latents, _ in Plain(llama, sae, 2, 64).latents(TEXTS)
        for start in range(0, len(latents), 16)
    ]
    assert firings.window_tokens.tolist() == [len(window) for window in windows]
    assert_same_means(firings.by_window(128).toarray(), np.stack([w.mean(0) for w in windows]))
    rows = np.repeat(np.arange(len(windows)), firings.window_entries)
    peaks = np.stack([w.max(0) for w in windows])[rows, firings.concept]
    np.testing.assert_allclose(firings.peak, peaks, rtol=2**-8 + 1e-4)
    places = np.stack([w.argmax(0) for w in windows])[rows, firings.concept]
    assert (firings.position == places).mean() > 0.999


def test_blank_and_one_token_documents_keep_their_rows(plan):
    captured = Captured(plan, ["", "a", " \n", TEXTS[0]], nll=True)
    assert [sum(counts) for counts in captured.column("window_tokens")][:3] == [0, 1, 0]
    assert len(captured.nll) == 1
    assert Captured(plan, ["", ""]).column("concept") == [[], []]


def test_sinks_are_left_out_wherever_they_are(tmp_path, sae):
    """A token with a huge embedding is a sink. One with a small norm at position 0 is none."""
    words = tiny.tokenizer()
    sink = words.convert_tokens_to_ids("%")
    model = tiny.save_model(tmp_path, change=lambda m: m.model.embed_tokens.weight[sink].mul_(1000))
    texts = [f"%{TEXTS[0]}", f"so % far % {TEXTS[1]}", TEXTS[2].replace("%", "")]
    captured = Captured(plan_of(model, sae, sink_ratio=5), texts)
    assert captured.column("sinks") == [ids.count(sink) for ids in captured.column("tokens")]
    assert captured.column("sinks")[1:] == [2, 0]
    assert_same_means(captured.means(), Plain(model, sae, 2, 64, sink_ratio=5).means(texts))
    counting_all = Captured(plan_of(model, sae, sink_ratio=None), texts)
    assert_same_means(counting_all.means(), Plain(model, sae, 2, 64).means(texts))


def test_an_overflow_is_an_error_and_no_sink(tmp_path, sae):
    rare = tiny.tokenizer().convert_tokens_to_ids("~")
    model = tiny.save_model(tmp_path, change=lambda m: m.model.embed_tokens.weight[rare].fill_(1e6))
    with pytest.raises(UserError, match=r"overflowed torch\.float16"):
        Captured(plan_of(model, sae, precision="float16", sink_ratio=5), ["a ~ b"])


class Cramped(LocalReplica):
    room = 150

    def start(self, batch):
        if len(batch.ids) > self.room:
            raise torch.OutOfMemoryError
        return super().start(batch)


def test_running_out_of_memory_shrinks_the_batch(plan):
    replica = Cramped(plan, CPU)
    assert_same_means(Captured(plan, TEXTS, replica=replica).means(), Captured(plan, TEXTS).means())
    assert replica.batch_tokens == 128
    replica.room = 10
    with pytest.raises(UserError, match="One document does not fit"):
        Captured(plan, TEXTS, replica=replica)


def test_float8_stays_near_and_is_not_the_same(plan):
    exact, rounded = (
        Captured(each, TEXTS).means().sum(0) for each in (plan, with_mode(plan, float8=True))
    )
    assert 1e-3 < np.median(np.abs(np.log(rounded / exact))[exact > 0]) < 0.1


@given(
    st.lists(st.integers(1, 300), max_size=60),
    st.integers(1, 700),
    st.sampled_from(["packed", "padded", "single"]),
)
def test_batches_hold_every_document_once_within_the_budget(lengths, budget, layout):
    batches = list(group(lengths, budget, layout, window=64))
    assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
    for own in ([lengths[i] for i in batch] for batch in batches if len(batch) > 1):
        assert layout != "single"
        assert (max(own) * len(own) if layout == "padded" else sum(own)) <= budget
