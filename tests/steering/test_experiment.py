import numpy as np
import pytest
import torch
from sae_lens import SAE
from transformers import AutoModelForCausalLM, AutoTokenizer

from chiscope.concepts.steering import experiment as experiments
from chiscope.concepts.steering.experiment import Experiment
from chiscope.configs.errors import UserError
from chiscope.configs.steering import Edit
from tests import tiny

PAIRS = list(zip(tiny.texts(7, 1, (1, 6)), tiny.texts(7, 2, (1, 6)), strict=True))
PREFIX = "So: "


@pytest.fixture(scope="module")
def experiment(sae):
    return Experiment.of(sae, PAIRS, prefix=PREFIX, check_fit=False, sink_ratio=None)


@pytest.fixture(autouse=True)
def several_batches(monkeypatch):
    monkeypatch.setitem(experiments._BATCH_TOKENS, "cpu", 100)


@pytest.fixture(scope="module")
def plain(llama, sae):
    """Each pair's preference in float64, with a share of one latent's contribution taken out."""
    model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float64)
    words, loaded = AutoTokenizer.from_pretrained(llama), SAE.load_from_disk(sae, dtype="float64")

    def log_probability(text):
        ids = torch.tensor([0, *words.encode(PREFIX + text)])
        return model(ids[None]).logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]].sum()

    @torch.no_grad()
    def preferences(concept=0, share=0):
        def hook(_, args, x):
            return x - share * loaded.encode(x)[..., concept, None] * loaded.W_dec[concept]

        with model.model.layers[1].register_forward_hook(hook):
            return np.array([log_probability(a) - log_probability(b) for a, b in PAIRS])

    return preferences


def test_preferences_equal_plain_ones_with_and_without_an_ablation(experiment, plain):
    concept = int(experiment.estimates()["magnitude"].to_numpy().argmax())
    ablated = experiment.scores(Edit(concept=concept, ablate=True))
    np.testing.assert_allclose(experiment.scores()["preference"], plain(), atol=1e-3)
    np.testing.assert_allclose(ablated["preference"], plain(concept, 1), atol=1e-3)
    assert np.abs(plain(concept, 1) - plain()).max() > 0.1


def test_estimates_are_the_slope_of_a_partial_ablation(experiment, plain):
    estimates = experiment.estimates().sort_by([("magnitude", "descending")]).to_pylist()
    for row in estimates[0:60:20]:
        slopes = (plain(row["concept"], 0.01) - plain(row["concept"], -0.01)) / 0.02
        expected = [slopes.mean(), slopes.std(ddof=1) / 7**0.5, np.abs(slopes).mean()]
        ours = [row["estimate"], row["estimate_se"], row["magnitude"]]
        assert ours == pytest.approx(expected, rel=0.01, abs=1e-3)


def test_all_concepts_are_ranked_with_one_backward_pass(experiment, monkeypatch):
    monkeypatch.setitem(experiments._BATCH_TOKENS, "cpu", 2048)
    passes = []
    with experiment.site.model.model.layers[3].register_full_backward_hook(
        lambda *_: passes.append(1)
    ):
        assert len(experiment.estimates()) == 128
    assert passes == [1]


def test_texts_that_cannot_be_scored_are_refused(sae):
    with pytest.raises(UserError, match="Pair 2 has a text of over 159 tokens"):
        Experiment.of(sae, [("a", "b"), ("a", "b " * 400)], check_fit=False)
    with pytest.raises(UserError, match="no text may be empty"):
        Experiment.of(sae, [("a", " ")])
