"""A replica that is spread over a placement group.

Model actors hold consecutive blocks, and stream residuals to SAE actors that hold ranges of
latents. Tensors go from actor to actor through Ray's object store, never through the feeder.
"""

from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import ray
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from chiscope.capture.batches import Batch
from chiscope.capture.devices import free_bytes
from chiscope.capture.forward import Tapped
from chiscope.capture.recorder import Recorder, merge_ranges
from chiscope.capture.replica import Captured, Outline, load_forward
from chiscope.capture.settings import Pass
from chiscope.cluster.pool import actor_options
from chiscope.cluster.worker import Seat
from chiscope.configs.errors import UserError
from chiscope.store.records import Firings


class ModelShard:
    def load(self, plan: Pass, seat: Seat, held: range) -> int:
        """Returns how many tokens a batch may have here."""
        self.device, outline = seat.device(), Outline.of(plan)
        self.taps = outline.taps
        head = plan.nll and held.stop == outline.blocks.stop
        self.forward = load_forward(plan, self.taps, held, head, self.device)
        return outline.footprint.batch_tokens(free_bytes(self.device), sae_share=0)

    def run(self, batch: Batch, carried: Any) -> tuple[Any, ...]:
        """What the next actor needs, the NLL, and each dictionary's input if it lies here."""
        tapped, nll, carried = self.forward(batch, _to(carried, self.device))
        inputs = [tapped.get(tap) for tap in self.taps]
        return _to((carried, nll, *inputs), torch.device("cpu"))  # type: ignore[no-any-return]


class SaeShard:
    def load(self, plan: Pass, seat: Seat, index: int, count: int) -> int:
        self.device, outline = seat.device(), Outline.of(plan)
        self.recorders = [
            Recorder.of(sae, dictionary, plan, self.device, split(sae.cfg.d_sae, count)[index])
            for sae, dictionary in zip(outline.saes, plan.dictionaries, strict=True)
        ]
        return outline.footprint.batch_tokens(free_bytes(self.device), 0.25, 1 / count)

    def candidates(self, sae: int, batch: Batch, tapped: Tapped) -> Tensor:
        return self.recorders[sae].candidates(batch, _to(tapped, self.device)).cpu()

    def record(self, sae: int, batch: Batch, tapped: Tapped, *candidates: Tensor) -> Firings:
        return self.recorders[sae].start(batch, *_to((tapped, candidates), self.device))()


class ShardedReplica:
    """Lives in the placement group's feeder. Its actors end when the feeder does."""

    def __init__(self, plan: Pass, seat: Seat, model_shards: int, sae_shards: int) -> None:
        outline = Outline.of(plan)
        if sae_shards > 1 and not all(d.calibration.fast_encoder for d in plan.dictionaries):
            raise UserError("cluster.sae_shards: only an SAE on the fast encoder can be split.")
        self.held = split(len(outline.blocks), min(model_shards, len(outline.blocks)))
        self.taps = outline.taps
        self.top_k = [sae.cfg.architecture() == "topk" and sae_shards > 1 for sae in outline.saes]
        group = ray.util.get_current_placement_group()
        kinds = [ModelShard] * len(self.held) + [SaeShard] * sae_shards
        options = partial(actor_options, seat.shape.resources, seat.shape.threads, group)
        actors: list[Any] = [
            ray.remote(kind).options(**options(bundle)).remote()
            for bundle, kind in enumerate(kinds)
        ]
        self.models: list[Any] = actors[: len(self.held)]
        self.saes: list[Any] = actors[len(self.held) :]
        loads = [
            a.load.remote(plan, seat, held) for a, held in zip(self.models, self.held, strict=True)
        ]
        loads += [a.load.remote(plan, seat, i, sae_shards) for i, a in enumerate(self.saes)]
        self.batch_tokens: int = min(ray.get(loads))
        self.in_flight = 2 * (len(self.models) + 1)

    def start(self, batch: Batch) -> Callable[[], Captured]:
        depth = max(tap.block for tap in self.taps) + 1
        carried = nll = None
        ranges: list[list[Any]] = [[] for _ in self.taps]
        for actor, held in zip(self.models, self.held, strict=True):
            if held.start >= depth and not batch.nll:
                break
            run = actor.run.options(num_returns=2 + len(self.taps))
            carried, nll, *inputs = run.remote(batch, carried)
            for sae, tap in enumerate(self.taps):
                if tap.block in held:
                    ranges[sae] = self._encode(sae, batch, inputs[sae])

        def finish() -> Captured:
            firings = [merge_ranges(ray.get(parts)) for parts in ranges]
            return Captured(firings, ray.get(nll).numpy() if batch.nll and nll else None)

        return finish

    def _encode(self, sae: int, batch: Batch, tapped: Any) -> list[Any]:
        """For TopK, every range first bids its largest values, so that the k stay global."""
        bidders = self.saes if self.top_k[sae] else []
        bids = [actor.candidates.remote(sae, batch, tapped) for actor in bidders]
        return [actor.record.remote(sae, batch, tapped, *bids) for actor in self.saes]


def split(count: int, parts: int) -> list[range]:
    edges = np.linspace(0, count, parts + 1).round().astype(int).tolist()
    return [range(start, stop) for start, stop in pairwise(edges)]


def _to(tensors: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), tensors)
