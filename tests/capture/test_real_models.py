"""Published weights, which have attention sinks and numerical trouble that random ones lack."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from chiscope.capture import calibration
from chiscope.capture.devices import fast_dtypes
from chiscope.configs import bundled
from chiscope.configs.errors import UserError
from chiscope.store.checkpoints import find_model
from tests import tiny
from tests.capturing import CPU, Captured, plan_of
from tests.plain import Plain, chi, log_errors

SMOL, DEMO_SAE = "HuggingFaceTB/SmolLM2-135M", "chiscope:smollm2-135m-l12"
PYTHIA = "EleutherAI/pythia-160m"
TEXTS = tiny.texts(48, words=(12, 60))


@pytest.fixture(scope="module")
def expected():
    return chi(Plain(SMOL, bundled.SAES[DEMO_SAE], 13, 64, sink_ratio=5).means(TEXTS))


def test_float32_equals_the_plain_reference(expected):
    plan = plan_of(SMOL, DEMO_SAE, sink_ratio=5)
    captured = Captured(plan, TEXTS)
    assert plan.mode.layout == "packed"
    assert min(captured.column("sinks")) >= 1
    assert np.percentile(log_errors(chi(captured.means()), expected), 99) < 0.002
    plan.dictionaries[0].calibration.check_fit(plan.dictionaries[0].sae, plan.model)


def test_auto_stays_near_the_plain_reference_where_bfloat16_is_fast(monkeypatch, expected):
    monkeypatch.setattr(calibration, "fast_dtypes", lambda device: ["bfloat16"])
    plan = plan_of(SMOL, DEMO_SAE, precision="auto", sink_ratio=5)
    assert plan.mode.dtype == "bfloat16"
    assert np.median(log_errors(chi(Captured(plan, TEXTS).means()), expected)) < 0.03


@pytest.mark.parametrize(("model", "state"), [(PYTHIA, 4), ("gpt2-small", 4)])
def test_other_families_equal_the_plain_reference(tmp_path, model, state):
    hook, bos = f"blocks.{state}.hook_resid_pre", {"prepend_bos": True}
    sae = tiny.save_sae(tmp_path, hook=hook, d_in=768, width=1024, metadata=bos)
    plan = plan_of(model, sae, sink_ratio=5)
    plain = Plain(plan.model.name, sae, state, 64, bos=True, sink_ratio=5)
    assert plan.mode.layout == "packed"
    errors = log_errors(chi(Captured(plan, TEXTS[:24]).means()), chi(plain.means(TEXTS[:24])))
    assert np.percentile(errors, 99) < 0.002


def test_auto_refuses_bfloat16_for_pythia(monkeypatch, tmp_path):
    monkeypatch.setattr(calibration, "fast_dtypes", lambda device: ["bfloat16"])
    sae = tiny.save_sae(tmp_path, hook="blocks.7.hook_resid_post", d_in=768)
    assert plan_of(PYTHIA, sae, precision="auto", max_tokens=32).mode.dtype == "float32"


def test_float16_is_never_chosen_on_a_cpu():
    assert "float16" not in fast_dtypes(CPU)


def test_an_sae_at_the_wrong_hook_is_refused(tmp_path):
    from sae_lens import SAE

    with torch.no_grad():
        sae = SAE.load_from_disk(bundled.SAES[DEMO_SAE])
    sae.cfg.metadata.hook_name = "model.layers.3"
    sae.save_model(tmp_path)
    plan = plan_of(SMOL, str(tmp_path), max_tokens=32)
    (dictionary,) = plan.dictionaries
    with pytest.raises(
        UserError, match=r"at model\.layers\.3: explained variance is -?0\.\d\d .* L0 is \d+"
    ):
        dictionary.calibration.check_fit(dictionary.sae, plan.model)
    good = replace(dictionary.calibration, explained_variance=0.9, l0=100)
    with pytest.raises(UserError, match=r"L0 is 100 \(stated: 32\)"):
        good.check_fit(replace(dictionary.sae, l0=32), plan.model)


def test_transformer_lens_names_resolve():
    assert find_model("pythia-160m") == find_model(PYTHIA)
