"""A model and its SAEs, pinned to one device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from chiscope.capture.batches import Batch
from chiscope.capture.devices import Milestone, free_bytes
from chiscope.capture.float8 import use_float8
from chiscope.capture.forward import Forward
from chiscope.capture.hooks import Tap
from chiscope.capture.memory import Footprint
from chiscope.capture.recorder import Recorder
from chiscope.capture.saes import load_sae, tap_of
from chiscope.capture.settings import Pass
from chiscope.capture.weights import blocks_path, load_part, skeleton
from chiscope.store.records import Firings


class Captured(NamedTuple):
    firings: list[Firings]
    """One for each dictionary of the pass."""
    nll: NDArray[np.float32] | None
    """Per token, if the batch asked for it."""


class Replica(Protocol):
    batch_tokens: int
    in_flight: int
    """How many batches must be under way to keep every device busy."""

    def start(self, batch: Batch) -> Callable[[], Captured]:
        """Queues a batch, and returns the function that waits for its result."""


class Outline(NamedTuple):
    """What is known of a pass before its model is loaded."""

    saes: list[Any]
    taps: list[Tap]
    blocks: range
    """The blocks that the pass runs."""
    footprint: Footprint

    @classmethod
    def of(cls, plan: Pass) -> "Outline":
        model = skeleton(plan.model)
        saes = [load_sae(dictionary.sae) for dictionary in plan.dictionaries]
        taps = [tap_of(sae, model) for sae in saes]
        all_blocks = len(model.get_submodule(blocks_path(model)))
        blocks = range(all_blocks if plan.nll else max(tap.block for tap in taps) + 1)
        return cls(saes, taps, blocks, Footprint.of(plan, model, blocks))


def load_forward(
    plan: Pass, taps: Sequence[Tap], held: range, head: bool, device: torch.device
) -> Forward:
    mode = plan.mode
    model = load_part(plan.model, held, head, device, getattr(torch, mode.dtype))
    forward = Forward(model, taps, mode.layout, mode.max_tokens, device, held)
    if mode.float8:
        use_float8(forward.blocks, device)
    if device.type == "cuda" and mode.layout == "packed" and mode.dtype != "float32":
        forward.compile()
    return forward


class LocalReplica:
    in_flight = 2

    def __init__(self, plan: Pass, device: torch.device) -> None:
        saes, self.taps, blocks, footprint = Outline.of(plan)
        footprint.check_fits(free_bytes(device))
        self.recorders = [
            Recorder.of(sae, dictionary, plan, device)
            for sae, dictionary in zip(saes, plan.dictionaries, strict=True)
        ]
        self.forward = load_forward(plan, self.taps, blocks, plan.nll, device)
        self.batch_tokens = footprint.batch_tokens(free_bytes(device))

    def start(self, batch: Batch) -> Callable[[], Captured]:
        tapped, nll, _ = self.forward(batch)
        milestone = Milestone(self.forward.device)
        pending = [
            recorder.start(batch, tapped[tap])
            for recorder, tap in zip(self.recorders, self.taps, strict=True)
        ]

        def finish() -> Captured:
            with milestone.reached():
                per_token = None if nll is None else nll.cpu().numpy()
            return Captured([firings() for firings in pending], per_token)

        return finish
