import numpy as np
import pytest
import torch

from chiscope.capture.replica import LocalReplica
from chiscope.configs.errors import UserError
from tests import tiny
from tests.capturing import CPU, Captured, assert_same_means, plan_of
from tests.plain import Plain

TEXTS = tiny.texts(6)


def at(path, side="output"):
    def state(model, ids):
        seen = []
        with model.get_submodule(path).register_forward_hook(
            lambda _, x, y: seen.append(y if side == "output" else x)
        ):
            model(ids)
        value = seen[0] if isinstance(seen[0], torch.Tensor) else seen[0][0]
        return value.reshape(1, ids.shape[1], -1)

    return state


def difference(after, before):
    return lambda model, ids: after(model, ids) - before(model, ids)


# What a sublayer adds to the residual stream is found here from the stream on both its sides.
GEMMA_MID = at("model.layers.2.pre_feedforward_layernorm", "input")
OLMO_MID = at("model.layers.2.mlp", "input")
OPT_MID = at("model.decoder.layers.2.final_layer_norm", "input")


@pytest.mark.parametrize(
    ("architecture", "hook", "state"),
    [
        ("llama", "blocks.0.hook_resid_pre", 0),
        ("llama", "blocks.2.hook_resid_pre", 2),
        ("llama", "blocks.2.hook_resid_post", 3),
        ("llama", "model.layers.2", 3),
        ("llama", "layers.2", 3),
        ("llama", "model.layers.2.output", 3),
        ("llama", "model.layers.2.input", 2),
        ("llama", "model.layers.3", at("model.norm", "input")),
        (
            "llama",
            "blocks.2.hook_resid_mid",
            at("model.layers.2.post_attention_layernorm", "input"),
        ),
        ("llama", "blocks.2.hook_mlp_out", at("model.layers.2.mlp")),
        ("llama", "layers.2.mlp", at("model.layers.2.mlp")),
        ("llama", "blocks.2.hook_attn_out", at("model.layers.2.self_attn.o_proj")),
        ("llama", "model.layers.2.self_attn", at("model.layers.2.self_attn.o_proj")),
        ("llama", "blocks.2.attn.hook_z", at("model.layers.2.self_attn.o_proj", "input")),
        ("gemma2", "blocks.2.hook_mlp_out", difference(at("model.layers.2"), GEMMA_MID)),
        ("gemma2", "blocks.2.hook_attn_out", difference(GEMMA_MID, at("model.layers.1"))),
        ("olmo3", "blocks.2.hook_mlp_out", difference(at("model.layers.2"), OLMO_MID)),
        ("olmo3", "blocks.2.hook_resid_mid", OLMO_MID),
        ("opt", "blocks.2.hook_mlp_out", difference(at("model.decoder.layers.2"), OPT_MID)),
        ("gpt2", "transformer.h.2", 3),
        ("gpt2", "blocks.2.hook_attn_out", at("transformer.h.2.attn.c_proj")),
        ("gpt_neox", "gpt_neox.layers.2.mlp", at("gpt_neox.layers.2.mlp")),
    ],
)
def test_hook_names(tmp_path, architecture, hook, state):
    model, sae = (
        tiny.save_model(tmp_path / "model", architecture),
        tiny.save_sae(tmp_path / "sae", hook=hook),
    )
    expected = Plain(model, sae, state, 64).means(TEXTS)
    assert_same_means(Captured(plan_of(model, sae), TEXTS).means(), expected)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_center_writing_weights(tmp_path, architecture):
    """Against a model whose weights are centred, as TransformerLens does only under LayerNorm."""
    options = {"model_from_pretrained_kwargs": {"center_writing_weights": True}}
    model = tiny.save_model(tmp_path / "model", architecture)
    sae = tiny.save_sae(tmp_path / "sae", hook="blocks.2.hook_resid_pre", metadata=options)
    plain = Plain(model, sae, 2, 64)
    for name, weight in plain.model.named_parameters():
        if any(writer in name for writer in ("wte", "wpe", "c_proj")):
            weight.data -= weight.data.mean(-1, keepdim=True)
    assert_same_means(Captured(plan_of(model, sae), TEXTS).means(), plain.means(TEXTS))


def test_several_saes_share_one_forward_pass(tmp_path, llama):
    places = [("layers.0", 1, "topk"), ("layers.2", 3, "jumprelu"), ("layers.2", 3, "gated")]
    saes = [tiny.save_sae(tmp_path / kind, hook=hook, kind=kind) for hook, _, kind in places]
    plan = plan_of(llama, *saes)
    replica, calls = LocalReplica(plan, CPU), np.zeros(4)
    for index, block in enumerate(replica.forward.blocks):
        block.register_forward_pre_hook(lambda *_, index=index: np.add.at(calls, index, 1))
    captured = Captured(plan, TEXTS, replica=replica)
    assert calls.tolist() == [1, 1, 1, 0]
    for index, (sae, (_, state, _)) in enumerate(zip(saes, places, strict=True)):
        assert_same_means(captured.means(index), Plain(llama, sae, state, 64).means(TEXTS))


@pytest.mark.parametrize(
    ("hook", "message"),
    [
        ("model.layers.4", "past the model's last block, 3"),
        ("model.layers.1.nothing", "is not in LlamaForCausalLM"),
        ("blocks.1.attn.hook_q", "is not in LlamaForCausalLM"),
        ("hook_embed", "is in no block"),
        ("model.layers.1.mlp.up_proj", "reads vectors of width 32, but .* has 64"),
    ],
)
def test_a_hook_that_does_not_fit_is_refused(tmp_path, llama, hook, message):
    with pytest.raises(UserError, match=message):
        plan_of(llama, tiny.save_sae(tmp_path, hook=hook))
