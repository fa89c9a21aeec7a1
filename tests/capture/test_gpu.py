"""The GPU's own path: compiled blocks, flash attention, the Triton kernel and float8."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from chiscope.capture.replica import LocalReplica
from tests import plain, tiny
from tests.capturing import CPU, Captured, assert_same_means, plan_of
from tests.studies import assert_same_chi, corpus, run, settings_of

GPU = torch.device("cuda", 0)
TEXTS = tiny.texts(200)


@pytest.mark.slow
def test_compiled_blocks_give_the_same_records_without_recompiling_for_each_batch(llama, sae):
    """On a CPU, as a check of the graph that a GPU runs."""
    plan = plan_of(llama, sae)
    replica = LocalReplica(plan, CPU)
    replica.forward.compile()
    replica.batch_tokens = 700
    with torch._dynamo.config.patch(recompile_limit=3, fail_on_recompile_limit_hit=True):
        compiled = Captured(plan, TEXTS, nll=True, replica=replica)
    eager = Captured(plan, TEXTS, nll=True)
    assert_same_means(compiled.means(), eager.means())
    assert compiled.nll == pytest.approx(eager.nll, rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["jumprelu", "topk"])
@pytest.mark.parametrize("architecture", ["llama", "olmo3", "gpt_neox", "gemma2"])
@pytest.mark.parametrize(
    ("precision", "bound"),
    {"float32": 0.002, "float16": 0.01, "bfloat16": 0.03, "float8": 0.15}.items(),
)
def test_a_gpu_gives_the_plain_chi(tmp_path, architecture, kind, precision, bound):
    if precision == "float8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs float8 units")
    torch._dynamo.reset()
    model = tiny.save_model(tmp_path / "model", architecture)
    sae = tiny.save_sae(tmp_path / "sae", model, kind=kind)
    ours = Captured(
        plan_of(model, sae, precision=precision, device=GPU), TEXTS, nll=True, device=GPU
    )
    reference = plain.Plain(model, sae, 2, 64)
    errors = plain.log_errors(plain.chi(ours.means()), plain.chi(reference.means(TEXTS)))
    assert np.median(errors) < bound
    assert ours.nll == pytest.approx(reference.nll(TEXTS), rel=bound)


@pytest.mark.gpu
def test_running_out_of_real_memory_shrinks_the_batch(llama, tmp_path):
    sae = tiny.save_sae(tmp_path, llama, kind="topk", width=1 << 18)
    plan = replace(plan_of(llama, sae, device=GPU), nll=False)
    replica = LocalReplica(plan, GPU)
    expected = Captured(plan, TEXTS, device=GPU, replica=replica).means()
    roomy = replica.batch_tokens
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3 * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        ours = Captured(plan, TEXTS, device=GPU, replica=replica).means()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert replica.batch_tokens < roomy
    assert np.abs(ours - expected).sum() < 1e-3 * expected.sum()


@pytest.mark.gpu
@pytest.mark.usefixtures("ray_session")
def test_a_replica_sharded_over_fractions_of_a_gpu(llama, tmp_path):
    sae = tiny.save_sae(tmp_path / "sae", llama, kind="topk")
    settings = settings_of(tmp_path / "one", sae, {"web": corpus(tmp_path / "web.jsonl", 300)})
    cluster = {"device": "cuda", "model_shards": 2, "sae_shards": 2, "gpus_per_actor": 0.2}
    sharded, _ = run(settings, output=str(tmp_path / "many"), cluster=cluster)
    assert_same_chi(sharded, run(settings, cluster={"device": "cuda"})[0], 2e-3)
