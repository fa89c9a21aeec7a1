"""Every kind of model gives the latents and the NLL of the plain reference."""

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from chiscope.capture.batches import Batch
from chiscope.capture.replica import Outline, load_forward
from chiscope.configs.errors import UserError
from tests import tiny
from tests.capturing import CPU, Captured, assert_same_means, plan_of, with_mode
from tests.plain import Plain

TEXTS = tiny.texts(12, words=(2, 45))
PADDED = {"gemma2", "gpt_oss", "qwen3_next", "bloom", "mamba"}


@pytest.fixture(scope="module", params=tiny.ARCHITECTURES)
def case(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = tiny.save_model(folder / "model", request.param)
    sae = tiny.save_sae(
        folder / "sae", hook="blocks.1.hook_resid_post", normalize_activations="layer_norm"
    )
    return request.param, plan_of(model, sae), Plain(model, sae, output_of_block(1), 64)


def output_of_block(index):
    def state(model, ids):
        states = model.base_model(ids, output_hidden_states=True).hidden_states
        return states[index + (model.config.model_type != "mamba")]  # Mamba omits the embeddings

    return state


def test_packs_what_can_be_packed(case):
    name, plan, _ = case
    assert plan.mode.layout == ("padded" if name in PADDED else "packed")
    assert plan.dictionaries[0].calibration.fast_encoder


def test_equals_the_plain_reference(case):
    _, plan, plain = case
    assert_same_means(Captured(plan, TEXTS).means(), plain.means(TEXTS))
    np.testing.assert_allclose(Captured(plan, TEXTS, nll=True).nll, plain.nll(TEXTS), rtol=1e-4)


def test_blocks_spread_over_actors_give_the_same(case):
    _, plan, plain = case
    taps = Outline.of(plan).taps
    batch = Batch.of([plain.ids(text)[0].int().numpy() for text in TEXTS], nll=True)
    whole = load_forward(plan, taps, range(4), True, CPU)(batch)
    first, middle, last = (
        load_forward(plan, taps, held, held.stop == 4, CPU)
        for held in (range(1), range(1, 3), range(3, 4))
    )
    tapped, _, carried = middle(batch, first(batch).carried)
    torch.testing.assert_close(tapped[taps[0]], whole.tapped[taps[0]])
    torch.testing.assert_close(last(batch, carried).nll, whole.nll)
    held = [[any(True for _ in block.parameters()) for block in f.blocks] for f in (first, middle)]
    assert held == [[True, False, False, False], [False, True, True, False]]
    assert not list(middle.model.get_input_embeddings().parameters())
    assert not list(middle.model.get_output_embeddings().parameters())


def test_forcing_a_hybrid_to_pack_leaks_state(tmp_path):
    """So the choice of layout above is one that calibration had to make."""
    model, sae = tiny.save_model(tmp_path / "model", "qwen3_next"), tiny.save_sae(tmp_path / "sae")
    plan = plan_of(model, sae)
    leaky, right = (
        Captured(each, TEXTS).means() for each in (with_mode(plan, layout="packed"), plan)
    )
    assert np.abs(leaky - right)[1:].sum() > 0.01 * right.sum()


@pytest.mark.parametrize("layout", ["packed", "padded", "single"])
def test_a_record_does_not_depend_on_its_neighbours(llama, sae, layout):
    plan = with_mode(plan_of(llama, sae), layout=layout)
    together = Captured(plan, TEXTS).means()
    assert_same_means(together[::-1], Captured(plan, TEXTS[::-1]).means())
    assert_same_means(together[5:6], Captured(plan, TEXTS[5:6]).means())


def test_olmo3_applies_yarn_to_full_attention_only(tmp_path):
    """Some releases of `transformers` apply it to sliding-window blocks too."""
    ids = torch.arange(40)[None]
    states = []
    for name, scaling in (("yarn", tiny.YARN), ("plain", None)):
        model = AutoModelForCausalLM.from_pretrained(
            tiny.save_model(tmp_path / name, "olmo3", rope_scaling=scaling)
        )
        states.append(model.model(ids, output_hidden_states=True).hidden_states)
    (_, yarn_sliding, yarn_full, *_), (_, sliding, full, *_) = states
    torch.testing.assert_close(yarn_sliding, sliding)
    assert not torch.allclose(yarn_full, full, atol=1e-3)


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path, sae):
    model = tiny.save_model(tmp_path, change=lambda model: delattr(model.model.layers[1], "mlp"))
    with pytest.raises(UserError, match=r"lacks 3 weights, such as model\.layers\.1\.mlp"):
        plan_of(model, sae)
