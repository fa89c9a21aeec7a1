import numpy as np
import pytest
import torch

from chiscope.capture import encoders
from chiscope.capture.batches import Batch
from chiscope.capture.encoders import FastEncoder
from chiscope.capture.forward import Tapped
from chiscope.capture.recorder import Recorder, merge_ranges
from chiscope.configs.errors import UserError
from tests import tiny
from tests.capturing import CPU, Captured, assert_same_means, plan_of
from tests.plain import Plain

TEXTS = tiny.texts(6)
LENGTHS = [1, 37, 16, 9]
BATCH = Batch.of([np.zeros(length, np.int32) for length in LENGTHS])
KINDS = [
    ("jumprelu", {}),
    ("standard", {}),
    ("gated", {}),
    ("topk", {}),
    ("topk", {"rescale_acts_by_decoder_norm": True}),
]


def inputs(scale=1.0):
    x = scale * torch.randn(sum(LENGTHS), tiny.WIDTH, generator=torch.Generator().manual_seed(1))
    return Tapped(x, x.norm(dim=1))


def recorder(sae, dtype=torch.float32, latents=None):
    return Recorder(FastEncoder(sae, CPU, dtype, latents), window=16, sink_norm=np.inf)


def expected_means(sae, x):
    return torch.stack([own.mean(0) for own in sae.encode(x).split(LENGTHS)]).numpy()


@pytest.mark.parametrize(
    "normalization", ["none", "expected_average_only_in", "constant_norm_rescale", "layer_norm"]
)
@pytest.mark.parametrize("subtracts", [True, False])
@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_the_fast_encoder_equals_sae_encode(kind, options, subtracts, normalization):
    sae = tiny.make_sae(
        kind,
        width=512,
        apply_b_dec_to_input=subtracts,
        normalize_activations=normalization,
        **options,
    )
    tapped = inputs(3)
    ours = recorder(sae).start(BATCH, tapped)().by_document(512).toarray()
    np.testing.assert_allclose(ours, expected_means(sae, tapped.values), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("scale", [1e-3, 1, 1e4])
def test_float16_keeps_three_digits_at_any_scale(scale):
    sae, tapped = tiny.make_sae(scale=scale), inputs(scale)
    ours = recorder(sae, torch.float16).start(BATCH, tapped)().by_document(128).toarray()
    expected = expected_means(sae, tapped.values)
    assert np.median(np.abs(ours[expected > 0] / expected[expected > 0] - 1)) < 5e-4
    assert_same_means(ours, expected, 5e-3)


def test_thresholds_and_biases_stay_float32():
    """bfloat16 could not tell these biases from their thresholds."""
    sae = tiny.make_sae()
    sae.W_enc.zero_()
    sae.threshold.fill_(1.001)
    sae.b_enc.copy_(torch.tensor([1.0005, 1.0015]).repeat(64))
    firings = recorder(sae, torch.bfloat16).start(BATCH, inputs())()
    assert set(firings.concept) == set(range(1, 128, 2))


def test_more_latents_than_16_bits_can_name():
    sae, tapped = tiny.make_sae("topk", width=70_016, k=64), inputs()
    firings = recorder(sae).start(BATCH, tapped)()
    assert firings.concept.max() > 65_536
    np.testing.assert_allclose(
        firings.by_document(70_016).toarray(), expected_means(sae, tapped.values), atol=1e-5
    )


@pytest.mark.parametrize(("kind", "options"), KINDS)
def test_ranges_of_latents_give_the_whole(kind, options):
    sae, tapped = tiny.make_sae(kind, width=1024, **options), inputs()
    parts = [recorder(sae, latents=own) for own in (range(5), range(5, 517), range(517, 1024))]
    bids = [part.candidates(BATCH, tapped) for part in parts] if kind == "topk" else []
    merged = merge_ranges([part.start(BATCH, tapped, bids)() for part in parts])
    for ours, whole in zip(merged, recorder(sae).start(BATCH, tapped)(), strict=True):
        np.testing.assert_allclose(ours, whole, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("matching_pursuit", {"max_iterations": 6}),
        ("temporal", {"kval_topk": 8, "n_heads": 2, "bottleneck_factor": 4}),
    ],
)
def test_other_kinds_go_through_sae_encode(tmp_path, llama, kind, options):
    sae = tiny.save_sae(tmp_path, kind=kind, **options)
    plan = plan_of(llama, sae)
    assert not plan.dictionaries[0].calibration.fast_encoder
    assert_same_means(Captured(plan, TEXTS).means(), Plain(llama, sae, 2, 64).means(TEXTS))


def test_a_fast_encoder_that_disagrees_is_not_used(monkeypatch, llama, sae):
    fold = encoders._fold
    monkeypatch.setattr(encoders, "_fold", lambda *args: (*fold(*args)[:2], torch.zeros(128)))
    plan = plan_of(llama, sae)
    assert not plan.dictionaries[0].calibration.fast_encoder
    assert_same_means(Captured(plan, TEXTS).means(), Plain(llama, sae, 2, 64).means(TEXTS))


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [("abstopk", {}, "negative activations"), ("transcoder", {"d_out": 32}, "is a transcoder")],
)
def test_kinds_without_a_chi_are_refused(tmp_path, llama, kind, options, reason):
    if kind == "transcoder":
        options["apply_b_dec_to_input"] = False
    with pytest.raises(UserError, match=reason):
        plan_of(llama, tiny.save_sae(tmp_path, kind=kind, **options))
