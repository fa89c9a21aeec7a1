import pytest

from chiscope.concepts.training.plateau import Measurement, stop_reason
from chiscope.configs.training import Recipe

RISE = [0.5, 0.6, 0.7, 0.75, 0.8, 0.83, 0.85, 0.86]


def stop_of(curve, **settings):
    """Where a run with the default protocol stops, in millions of tokens, and why."""
    history, recipe = [], Recipe(**settings)
    for step, explained in enumerate(curve, 1):
        history.append(Measurement(step * recipe.validate_every, explained, 64, 0))
        if reason := stop_reason(history, recipe):
            return step * 8, reason
    return None


@pytest.mark.parametrize(
    ("curve", "expected"),
    [
        pytest.param([*RISE, *[0.86] * 9], (88, "validation plateau"), id="three flat"),
        pytest.param([*RISE, 0.86, 0.86], None, id="two flat"),
        pytest.param([*RISE, 0.8601, 0.8602, 0.8604], (88, "validation plateau"), id="tiny gains"),
        pytest.param(
            [*RISE, 0.86, 0.86, 0.861, *[0.861] * 9],
            (112, "validation plateau"),
            id="a gain resets",
        ),
        pytest.param([*RISE, 0.7, 0.8, 0.85], (88, "validation plateau"), id="recovery is no gain"),
        pytest.param([0.9] * 20, (64, "validation plateau"), id="flat before the floor"),
        pytest.param([*[0.9] * 7, 0.91, 0.91], None, id="a gain at the floor"),
        pytest.param(
            [0.5 + 0.0002 * i for i in range(60)], (400, "token cap"), id="slow gains add up"
        ),
        pytest.param(
            [0.5 + 0.00005 * i for i in range(60)], (64, "validation plateau"), id="too slow"
        ),
    ],
)
def test_the_default_rule_on_scripted_curves(curve, expected):
    assert stop_of(curve) == expected


def test_the_settings_move_the_stop():
    assert stop_of([0.9] * 20, cap_tokens=16_000_000) == (16, "token cap")
    assert stop_of([0.9] * 20, floor_tokens=0) == (32, "validation plateau")
    assert stop_of([0.9] * 20, floor_tokens=0, patience=1) == (16, "validation plateau")
    assert stop_of(RISE, floor_tokens=0, patience=1, min_gain=0.06) == (32, "validation plateau")
    assert stop_reason([], Recipe()) is None
