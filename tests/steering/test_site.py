import numpy as np
import pytest
import torch
from pydantic import ValidationError
from transformers import AutoModelForCausalLM, AutoTokenizer

from chiscope.capture.batches import Batch
from chiscope.capture.forward import Forward
from chiscope.concepts.steering.site import Site
from chiscope.configs.errors import UserError
from chiscope.configs.steering import Edit
from tests import tiny

IDS = torch.randint(3, 390, (2, 12), generator=torch.Generator().manual_seed(0))


def site_of(folder, hook="model.layers.1", kind="jumprelu", sink_ratio=None, **settings):
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    sae = tiny.make_sae(kind, metadata={"hook_name": hook}, **settings)
    words = AutoTokenizer.from_pretrained(folder)
    return Site(model, words, sae, sink_ratio=sink_ratio, check_fit=False)


def with_plain_hook(model, module, function):
    with model.get_submodule(module).register_forward_hook(lambda _, args, x: function(x)):
        return model(IDS).logits


def commonest(site, module="model.layers.1"):
    seen = []
    with_plain_hook(site.model, module, seen.append)
    return int((site.sae.encode(seen[0]) > 0).sum((0, 1)).argmax())


def edited_logits(site, *edits, ids=IDS):
    with site.apply(edits):
        return site.model(ids).logits


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_strength_of_zero_changes_no_logit_and_edits_are_removed(llama, dtype):
    site = site_of(llama)
    before = site.model.to(dtype)(IDS).logits
    assert torch.equal(edited_logits(site, Edit(concept=5, strength=0)), before)
    assert not torch.equal(edited_logits(site, Edit(concept=5, strength=1)), before)
    assert torch.equal(site.model(IDS).logits, before)


@pytest.mark.parametrize(
    ("architecture", "hook", "module"),
    [
        ("llama", "model.layers.1", "model.layers.1"),
        ("llama", "blocks.3.hook_resid_post", "model.layers.3"),
        ("llama", "blocks.0.hook_resid_pre", "model.embed_tokens"),
        ("llama", "blocks.2.hook_mlp_out", "model.layers.2.mlp"),
        ("llama", "blocks.2.hook_attn_out", "model.layers.2.self_attn.o_proj"),
        ("gpt_neox", "blocks.2.hook_resid_pre", "gpt_neox.layers.1"),
        ("opt", "blocks.1.hook_mlp_out", "model.decoder.layers.1.fc2"),
    ],
)
def test_adding_a_row_equals_a_plain_hook(tmp_path, architecture, hook, module):
    site = site_of(tiny.save_model(tmp_path, architecture), hook)
    expected = with_plain_hook(site.model, module, lambda x: x - 3 * site.sae.W_dec[7])
    ours = edited_logits(site, Edit(concept=7, strength=-3, unit="row"))
    torch.testing.assert_close(ours, expected)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("jumprelu", {}),
        ("gated", {"apply_b_dec_to_input": False}),
        ("topk", {"rescale_acts_by_decoder_norm": True}),
        ("standard", {"normalize_activations": "layer_norm"}),
        ("standard", {"normalize_activations": "constant_norm_rescale"}),
    ],
)
def test_ablation_equals_a_plain_hook_that_keeps_the_error_term(llama, kind, settings):
    site = site_of(llama, kind=kind, **settings)
    sae, concept = site.sae, commonest(site)

    def ablate(x):
        error = x - sae(x)
        latents = sae.encode(x)
        latents[..., concept] = 0
        return sae.decode(latents) + error

    expected = with_plain_hook(site.model, "model.layers.1", ablate)
    assert (expected - site.model(IDS).logits).abs().max() > 0.01
    ours = edited_logits(site, Edit(concept=concept, ablate=True))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)


def test_ablating_a_silent_concept_changes_no_logit(llama):
    site = site_of(llama)
    site.sae.threshold[9] = 1e9
    assert torch.equal(edited_logits(site, Edit(concept=9, ablate=True)), site.model(IDS).logits)


@pytest.mark.parametrize("hook", ["blocks.1.hook_resid_mid", "blocks.1.attn.hook_z"])
def test_edits_read_what_capture_reads(tmp_path, hook):
    folder = tiny.save_model(tmp_path, "gpt2")
    centred = {"hook_name": hook, "model_from_pretrained_kwargs": {"center_writing_weights": True}}
    with pytest.warns(UserWarning, match="model_from_pretrained_kwargs"):
        sae = tiny.make_sae(metadata=centred)
    model = AutoModelForCausalLM.from_pretrained(folder)
    site = Site(model, AutoTokenizer.from_pretrained(folder), sae, check_fit=False)
    seen = []
    with site.install(lambda x, edited: seen.append(x) or 0):
        captured = Forward(model, [site.tap], "padded", 64, model.device)(Batch.of(IDS.numpy()))
    torch.testing.assert_close(seen[0], captured.tapped[site.tap].values)


def test_a_strength_is_a_share_of_the_median_norm_whatever_the_rows_length(llama):
    site = site_of(llama)
    plain = site.model(IDS, output_hidden_states=True).hidden_states[2]
    site.sae.W_dec *= 40
    seen = []
    with site.apply([Edit(concept=3, strength=0.5)]):
        with_plain_hook(site.model, "model.layers.1", seen.append)
    added = (seen[0] - plain).flatten(0, 1)
    half = float(plain.norm(dim=2).median()) / 2
    assert added.norm(dim=1).tolist() == pytest.approx([half] * 24, rel=0.25)
    assert torch.cosine_similarity(added, site.sae.W_dec[3:4]).min() > 0.9999


def test_sinks_and_the_bos_are_left_alone(tmp_path):
    def sink(model):
        model.model.embed_tokens.weight[5] *= 1000

    words = tiny.tokenizer(bos="<s>")
    site = site_of(tiny.save_model(tmp_path, words=words, change=sink), sink_ratio=5)
    ids = torch.tensor([[words.bos_token_id, 5, 40]])
    change = edited_logits(site, Edit(concept=1, strength=2), ids=ids) - site.model(ids).logits
    assert change[0].any(1).tolist() == [False, False, True]


def test_edits_are_the_same_cached_left_padded_and_packed(llama):
    site = site_of(llama)
    model, prompts = site.model, [IDS[0, :3], IDS[1, :7]]
    edits = [Edit(concept=commonest(site), ablate=True), Edit(concept=2, strength=0.7)]
    padded = torch.stack([torch.nn.functional.pad(ids, (7 - len(ids), 0)) for ids in prompts])
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    with site.apply(edits):
        made = model.generate(padded, attention_mask=padded > 0, max_new_tokens=5, **options)
        texts = [torch.cat([ids, made.sequences[i, 7:]]) for i, ids in enumerate(prompts)]
        alone = [model(ids[None], use_cache=False).logits[0] for ids in texts]
        batch = Batch.of([ids.numpy() for ids in texts], nll=True)
        packed = Forward(model, [site.tap], "packed", 64, model.device)(batch).nll
    for i, nll in enumerate(np.split(packed, batch.bounds()[1:-1])):
        cached = torch.stack(made.logits)[:, i]
        torch.testing.assert_close(cached, alone[i][-6:-1], atol=1e-4, rtol=1e-4)
        expected = torch.nn.functional.cross_entropy(alone[i][:-1], texts[i][1:], reduction="none")
        torch.testing.assert_close(nll[:-1], expected, atol=1e-4, rtol=1e-4)


def test_mistakes_are_named(llama):
    site = site_of(llama)
    with pytest.raises(UserError, match="no concept 128: the SAE's are 0 to 127"):
        site.apply([Edit(concept=128, ablate=True)])
    with pytest.raises(UserError, match="does not fit"):
        Site(site.model, site.tokenizer, site.sae)
    with pytest.raises(UserError, match="width 16"):
        site_of(llama, d_in=16)
    for wrong in ({}, {"strength": 1, "ablate": True}):
        with pytest.raises(ValidationError, match="either a `strength`"):
            Edit(concept=1, **wrong)
