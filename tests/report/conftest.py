import numpy as np
import pytest

from tests import synthetic
from tests.report import runs
from tests.report.runs import HOSTILE, RAISED, SILENCED


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """A model with two planted shifts, and a scored corpus with a name that is all markup."""
    population = synthetic.Population(256)
    population.rates[[RAISED, SILENCED]] = 0.05
    factors = np.ones(256)
    factors[[RAISED, SILENCED]] = 12, 0
    scored = population.draw(120, 2, factors=np.random.default_rng(0).lognormal(0, 0.5, 256))
    scored.labels = [{"score": float(s[RAISED] == 0)} for s in scored.s]
    samples = {
        "web": population.draw(600, 0),
        "model": population.draw(200, 1, factors=factors),
        HOSTILE: scored,
    }
    return runs.published(tmp_path_factory.mktemp("study"), population, samples, rollouts=["model"])


@pytest.fixture(scope="session")
def training(tmp_path_factory):
    """Twelve checkpoints, from step 0 to step 1,024."""
    return runs.checkpoints(tmp_path_factory.mktemp("training"), [0, *(2**i for i in range(11))])
