"""What fits a GPU, and what each actor of a sharded replica loads."""

from dataclasses import replace

import pytest
import torch
import transformers

from benchmarks.shapes import SHAPES
from chiscope.capture.memory import Footprint
from chiscope.capture.settings import DoesNotFit
from chiscope.capture.weights import load_part
from chiscope.configs.errors import UserError
from chiscope.store.checkpoints import find_model
from tests.capturing import CPU, plan_of, with_mode

GIB = 2**30


@pytest.fixture(scope="module")
def olmo(llama, sae):
    """All 32 blocks, as NLL needs, and 65,536 latents, in bfloat16."""
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**SHAPES["olmo-3-7b"].config)
        model = transformers.AutoModelForCausalLM.from_config(config)
    plan = with_mode(plan_of(llama, sae), dtype="bfloat16")
    (tiny,) = plan.dictionaries
    wide = replace(tiny, calibration=replace(tiny.calibration, width=65_536))
    return Footprint.of(replace(plan, dictionaries=(wide,)), model, range(32))


def test_the_olmo_study_fits_a_24_gb_card_by_its_footprint(olmo):
    free = 24e9 - GIB
    olmo.check_fits(free)
    weights = olmo.blocks * olmo.block + olmo.embeddings + olmo.saes
    assert weights == pytest.approx(15.1e9, rel=0.01)
    assert (
        8192 < olmo.batch_tokens(free - weights) < olmo.batch_tokens(79 * GIB - weights) == 32_768
    )


def test_a_smaller_card_is_told_over_how_many_to_spread(olmo):
    with pytest.raises(DoesNotFit) as needed:
        olmo.check_fits(11 * GIB)
    assert (needed.value.model_shards, needed.value.sae_shards) == (2, 1)
    with pytest.raises(UserError, match="Not even one block"):
        olmo.check_fits(3 * GIB)


def test_a_part_holds_only_its_own_weights(llama):
    part = load_part(find_model(llama), range(1, 3), False, CPU, torch.float32)
    owners = {".".join(name.split(".")[:3]) for name, _ in part.named_parameters()}
    assert owners == {"model.layers.1", "model.layers.2", "model.norm.weight"}
