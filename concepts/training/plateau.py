"""When training stops."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from chiscope.configs.training import Recipe

StopReason = Literal["validation plateau", "token cap"]


class Measurement(NamedTuple):
    """The SAE with its fixed threshold, on the held-out text."""

    tokens: int
    """How many it had trained on."""
    explained_variance: float
    l0: float
    dead_latents: int
    """Those that fire on no held-out token."""


def stop_reason(history: Sequence[Measurement], recipe: Recipe) -> StopReason | None:
    """A gain is a rise of more than `min_gain` over the last gain, so slow progress adds up.

    Measurements without one count before the floor too, but stop nothing until it is reached.
    """
    level, stale = float("-inf"), 0
    for each in history:
        gained = each.explained_variance > level + recipe.min_gain
        level, stale = (each.explained_variance, 0) if gained else (level, stale + 1)
    tokens = history[-1].tokens if history else 0
    if stale >= recipe.patience and tokens >= recipe.floor_tokens:
        return "validation plateau"
    return "token cap" if tokens + recipe.batch_tokens > recipe.cap_tokens else None
