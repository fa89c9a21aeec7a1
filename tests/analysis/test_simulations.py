"""Quick versions of benchmarks/uncertainty.py, with bounds that suit their few trials."""

import numpy as np
import pytest

from benchmarks.uncertainty import SCENARIOS, null_rates, planted
from tests.synthetic import Population

POPULATION = Population(256, l0=3, window=256, windows=1)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_no_difference_is_found_where_there_is_none(scenario):
    rates = null_rates(lambda seed: SCENARIOS[scenario](POPULATION, seed), trials=30)
    assert rates.slope_covers >= 0.85
    assert rates.discovers <= 0.15


def test_raising_dense_concepts_moves_no_others():
    found, others = planted(POPULATION, 0, np.argsort(-POPULATION.rates)[:5], 6)
    assert found == 1
    assert others <= 2


def test_most_threefold_shifts_are_found():
    assert planted(POPULATION, 0, np.arange(20), 3)[0] >= 0.7
