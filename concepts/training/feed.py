"""Activations for the trainer: capture's forward pass, and a shuffle buffer on the same device."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chiscope.capture.batches import Batch, group, to_device
from chiscope.capture.devices import free_bytes
from chiscope.capture.hooks import find_tap
from chiscope.capture.memory import Footprint
from chiscope.capture.replica import load_forward
from chiscope.capture.settings import HookCalibration, Pass
from chiscope.capture.weights import blocks_path, skeleton
from chiscope.concepts.training.contexts import Contexts
from chiscope.configs.errors import UserError
from chiscope.store.checkpoints import ModelRef
from chiscope.store.hashing import digest, generator

_MEMORY_SHARE = 0.25
"""Of a GPU, for a forward pass. The rest is for the buffer, the SAE and its optimizer."""

_KEPT_BYTES = 4 << 30


class Activations(NamedTuple):
    values: Tensor
    """[T, D], in the model's type."""
    counted: Tensor
    """The rows that are neither a sink nor a prepended BOS."""


class Source:
    """The model up to the hook, or with `whole`, all of it."""

    def __init__(
        self,
        model: ModelRef,
        calibration: HookCalibration,
        sink_ratio: float | None,
        device: torch.device,
        whole: bool = False,
    ) -> None:
        self.calibration, self.mode, self.device = calibration, calibration.mode, device
        self.sink_norm = (sink_ratio or np.inf) * calibration.median_norm
        outline, plan = skeleton(model), Pass(model, self.mode, (), self.mode.max_tokens, None)
        self.tap = find_tap(outline, calibration.hook)
        depth = len(outline.get_submodule(blocks_path(outline))) if whole else self.tap.block + 1
        self.forward = load_forward(plan, [self.tap], range(depth), whole, device)
        footprint = Footprint.of(plan, outline, range(depth))
        self.batch_tokens = footprint.batch_tokens(free_bytes(device), 1 / _MEMORY_SHARE)

    def batches(self, contexts: Contexts, nll: bool = False) -> Iterator[Batch]:
        pieces, mode = list(contexts), self.mode
        for members in group([*map(len, pieces)], self.batch_tokens, mode.layout, mode.max_tokens):
            yield Batch.of([pieces[i] for i in members], len(contexts.prefix), nll)

    def read(self, contexts: Contexts) -> Activations:
        """The host waits for the device once, at the end."""
        rows = contexts.tokens + len(contexts.prefix) * len(contexts.starts)
        dtype, start = getattr(torch, self.mode.dtype), 0
        values = torch.empty(rows, self.calibration.dimensions, dtype=dtype, device=self.device)
        norms = torch.empty(rows, device=self.device)
        own = torch.empty(rows, dtype=torch.bool, device=self.device)
        for batch in self.batches(contexts):
            span = slice(start, start := start + len(batch.ids))
            values[span], norms[span] = self.forward(batch).tapped[self.tap]
            own[span] = to_device(batch.positions() >= batch.prefix, self.device)
        if not norms.isfinite().all():
            raise UserError(f"The model's activations overflowed {dtype}. Set precision=float32.")
        return Activations(values, (own & (norms <= self.sink_norm)).nonzero()[:, 0])


class Feed(Iterator[Tensor]):
    """Endless batches. An epoch shuffles the contexts, and each fill of the buffer its tokens.

    Every counted token comes once an epoch. Nothing is carried from one fill to the next, so two
    numbers say where the feed is, and a resumed one goes on with the very same batches.
    """

    def __init__(
        self, source: Source, contexts: Contexts, batch_tokens: int, buffer_tokens: int, seed: int
    ) -> None:
        self.source, self.contexts, self.seed = source, contexts, seed
        self.batch_tokens, self.fills_per_epoch = batch_tokens, -(-contexts.tokens // buffer_tokens)
        self.fill = self.served = 0
        self._held: Activations | None = None

    def __next__(self) -> Tensor:
        parts, missing = [], self.batch_tokens
        while missing:
            if self.served >= len(self._order):
                self.fill, self.served = self.fill + 1, 0
                del self._order
                if self.fills_per_epoch > 1:  # otherwise the buffer holds the whole corpus
                    self._held = None
                continue
            rows = self._order[self.served : self.served + missing]
            parts.append(self.buffer.values[rows])
            self.served, missing = self.served + len(rows), missing - len(rows)
        return torch.cat(parts).float()

    @property
    def buffer(self) -> Activations:
        if self._held is None:
            epoch, part = divmod(self.fill, self.fills_per_epoch)
            epoch = epoch if self.fills_per_epoch > 1 else 0
            contexts = self.contexts.shuffled(digest(self.seed, "epoch", epoch))
            self._held = self.source.read(contexts.part(part, self.fills_per_epoch))
            if len(self._held.values) and not len(self._held.counted):
                raise UserError("Every token of a whole buffer is a sink. Raise sink_ratio.")
        return self._held

    @cached_property
    def _order(self) -> Tensor:
        counted = self.buffer.counted
        order = generator(self.seed, "fill", self.fill).permutation(len(counted))
        return counted[to_device(order, counted.device)]


class HeldOut:
    """The held-out activations, in batches. They stay in the host's memory if they are few."""

    def __init__(self, source: Source, contexts: Contexts, batch_tokens: int) -> None:
        self.source, self.contexts, self.batch_tokens = source, contexts, batch_tokens
        size = source.calibration.dimensions * getattr(torch, source.mode.dtype).itemsize
        self._keeps = contexts.tokens * size <= _KEPT_BYTES

    def __iter__(self) -> Iterator[Tensor]:
        for values in self._kept if self._keeps else self._read():
            for batch in values.split(self.batch_tokens):
                yield batch.to(self.source.device).float()

    @cached_property
    def _kept(self) -> list[Tensor]:
        return [values.cpu() for values in self._read()]

    def _read(self) -> Iterator[Tensor]:
        parts = -(-self.contexts.tokens // (8 * self.source.batch_tokens))
        for index in range(parts):
            values, counted = self.source.read(self.contexts.part(index, parts))
            if len(counted):
                yield values[counted]
