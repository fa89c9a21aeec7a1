"""From one SAE's input to its sparse firings."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chiscope.capture.batches import Batch, to_device
from chiscope.capture.devices import Milestone
from chiscope.capture.encoders import FastEncoder, PlainEncoder, largest, top_k_floor
from chiscope.capture.forward import Tapped
from chiscope.capture.reduction import Reduced, reduce_segments
from chiscope.capture.settings import Dictionary, Pass
from chiscope.configs.errors import UserError
from chiscope.store.records import Firings


class Recorder:
    """An encoder, for all of an SAE's latents or a range of them, and the rule for sinks."""

    def __init__(self, encoder: FastEncoder | PlainEncoder, window: int, sink_norm: float) -> None:
        self.encoder, self.window, self.sink_norm = encoder, window, sink_norm

    @classmethod
    def of(
        cls,
        sae: Any,
        dictionary: Dictionary,
        plan: Pass,
        device: torch.device,
        latents: range | None = None,
    ) -> "Recorder":
        sink_norm = (plan.sink_ratio or np.inf) * dictionary.calibration.median_norm
        if not dictionary.calibration.fast_encoder:
            return cls(PlainEncoder(sae, device), plan.window, sink_norm)
        dtype = getattr(torch, plan.mode.dtype)
        if device.type == "cuda" and dtype == torch.bfloat16:
            dtype = torch.float16  # as fast there, with three more bits
        return cls(FastEncoder(sae, device, dtype, latents), plan.window, sink_norm)

    @torch.no_grad()
    def candidates(self, batch: Batch, tapped: Tapped) -> Tensor:
        """This range's bid for a TopK SAE's k places at each token."""
        assert self.encoder.k
        return largest(self.encoder(tapped.values, batch.lengths.tolist()), self.encoder.k + 1)

    @torch.no_grad()
    def start(
        self, batch: Batch, tapped: Tapped, candidates: Sequence[Tensor] = ()
    ) -> Callable[[], Firings]:
        """Queues the work on the device, and returns the function that waits for its result.

        A range of a TopK SAE needs the `candidates` of every range.
        """
        device = tapped.values.device
        scores = self.encoder(tapped.values, batch.lengths.tolist())
        floor = torch.zeros_like(scores.scale)
        if k := self.encoder.k:
            floor = top_k_floor(candidates or [largest(scores, k + 1)], k)
        own = to_device(batch.positions() >= batch.prefix, device)
        counted = own & (tapped.norms <= self.sink_norm)
        floor = floor.masked_fill(~counted, torch.inf)
        reduced = reduce_segments(scores, floor, batch.segment_bounds(self.window))
        finite = tapped.norms.isfinite().all()
        milestone = Milestone(device)

        def finish() -> Firings:
            with milestone.reached():
                if not finite:
                    raise UserError(
                        f"The model's activations overflowed {tapped.values.dtype}. "
                        "Set precision=float32, or bfloat16 if this was float16."
                    )
                return self._firings(batch, counted, reduced)

        return finish

    def _firings(self, batch: Batch, counted: Tensor, reduced: Reduced) -> Firings:
        flags = counted.cpu().numpy().astype(np.int32)
        tokens = np.add.reduceat(flags, batch.segment_bounds(self.window)[:-1], dtype=np.int32)
        in_document = np.add.reduceat(flags, batch.bounds()[:-1], dtype=np.int32)
        width = reduced.peak.shape[1]
        cells = reduced.peak.flatten().nonzero()[:, 0]
        ends = torch.searchsorted(cells, torch.arange(len(tokens) + 1, device=cells.device) * width)
        entries = ends.diff().int().cpu().numpy()
        concept = (cells % width + self.encoder.latents.start).int().cpu().numpy()
        total, peak, position = (dense.flatten()[cells].cpu().numpy() for dense in reduced)
        return Firings(
            windows=-(-batch.lengths // self.window),
            sinks=batch.lengths - batch.prefix - in_document,
            window_tokens=tokens,
            window_entries=entries,
            concept=concept,
            mean=total / np.repeat(tokens.astype(np.float32), entries),
            peak=peak,
            position=position,
        )


def merge_ranges(ranges: Sequence[Firings]) -> Firings:
    """The firings of a whole SAE, from those of its ranges of latents in order."""
    segments = np.arange(len(ranges[0].window_entries), dtype=np.int32)
    owners = np.concatenate([np.repeat(segments, part.window_entries) for part in ranges])
    order = np.argsort(owners, kind="stable")
    merged = {
        name: np.concatenate([getattr(part, name) for part in ranges])[order]
        for name in ("concept", "mean", "peak", "position")
    }
    entries = np.bincount(owners, minlength=len(segments)).astype(np.int32)
    return ranges[0]._replace(window_entries=entries, **merged)
