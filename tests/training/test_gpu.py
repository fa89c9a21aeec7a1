import pytest
import torch

from chiscope.concepts.steering.experiment import Experiment
from chiscope.concepts.training.plan import META
from chiscope.concepts.training.run import train
from chiscope.configs.steering import Edit
from chiscope.store.folder import Folder
from tests.training.plans import CPU, plan_of

pytestmark = pytest.mark.gpu
GPU = torch.device("cuda", 0)


@pytest.mark.parametrize("settings", [{}, {"precision": "bfloat16", "autocast": True}])
def test_a_gpu_trains_as_well_as_a_cpu(tmp_path, llama, settings):
    def explained(device, **own):
        folder = Folder(tmp_path / device.type)
        train(folder, plan := plan_of(folder, llama, **own), device, 600)
        return folder.read_json(plan.trained_file(META))["explained_variance"]

    assert explained(GPU, **settings) == pytest.approx(explained(CPU), abs=0.03)


def test_a_gpu_scores_and_ranks_as_a_cpu_does(sae):
    pairs = [("salt and pepper", "pepper and salt"), ("up and down", "down and up")]
    on_gpu, on_cpu = (Experiment.of(sae, pairs, device=d, check_fit=False) for d in (GPU, CPU))
    edits = [Edit(concept=1, strength=0.5), Edit(concept=2, ablate=True)]
    for ours, plain, column in (
        (on_gpu.scores(*edits), on_cpu.scores(*edits), "preference"),
        (on_gpu.estimates(), on_cpu.estimates(), "estimate"),
    ):
        assert ours[column].to_pylist() == pytest.approx(plain[column].to_pylist(), abs=0.01)
