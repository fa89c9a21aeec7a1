"""Runs the model's own forward pass, takes activations with hooks, and leaves it early."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from chiscope.capture.attention import PACKED
from chiscope.capture.batches import Batch, to_device
from chiscope.capture.devices import fused_on_gpu
from chiscope.capture.hooks import Side, Tap
from chiscope.capture.settings import Layout
from chiscope.capture.weights import blocks_path

_Place = tuple[nn.Module, Side]
_LOGIT_ROWS = {"cpu": 256, "cuda": 4096}


class Tapped(NamedTuple):
    values: Tensor
    """[T, D]: the SAE's input."""
    norms: Tensor
    """[T]: the norm of the residual stream there, which tells attention sinks."""


class Activations(NamedTuple):
    tapped: dict[Tap, Tapped]
    nll: Tensor | None
    """[T]: the negative log-likelihood of the token after each. A document's last is void."""
    carried: Any
    """What the last block returned, if another actor holds the next."""


class _Leave(Exception):
    pass


class Forward:
    """The blocks in `held` of a model that `weights.load_part` loaded, or of a whole one."""

    def __init__(
        self,
        model: Any,
        taps: Sequence[Tap],
        layout: Layout,
        max_tokens: int,
        device: torch.device,
        held: range | None = None,
    ) -> None:
        self.model, self.layout, self.max_tokens, self.device = model, layout, max_tokens, device
        path = blocks_path(model)
        self.blocks = model.get_submodule(path)
        self.trunk = model.get_submodule(path.rpartition(".")[0])
        self.held = held or range(len(self.blocks))
        self.taps = [tap for tap in taps if tap.block in self.held]
        self.depth = max(tap.block for tap in taps) + 1

    def compile(self) -> None:
        """Fuses each block's pointwise work. A block with a hook inside it is left as it is."""
        hooked = {tap.block for tap in self.taps if tap.module}
        for index in set(self.held) - hooked:
            self.blocks[index].forward = torch.compile(self.blocks[index].forward)

    @torch.no_grad()
    def __call__(self, batch: Batch, carried: Any = None) -> Activations:
        needed = len(self.blocks) if batch.nll else self.depth
        finishes = needed <= self.held.stop
        last = self.blocks[min(needed, self.held.stop) - 1]
        end: _Place = (self.trunk if batch.nll and finishes else last, "output")
        inputs, unpad = self._lay_out(batch)
        seen = self._run(inputs, carried, end)

        def read(module: nn.Module, side: Side) -> Tensor:
            value = seen[module, side]
            value = value if isinstance(value, Tensor) else value[0]
            return unpad(value.reshape(-1, value.shape[-1]))

        tapped = {tap: self._tapped(tap, read) for tap in self.taps}
        nll = self._nll(batch, read(*end), seen[end]) if batch.nll and finishes else None
        return Activations(tapped, nll, None if finishes else seen[end])

    def _lay_out(self, batch: Batch) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
        """The model's inputs, and the function that drops the padding from a flat output."""
        move = partial(to_device, device=self.device)
        if self.layout == "packed":
            bounds = move(batch.bounds())
            torch._dynamo.maybe_mark_dynamic(bounds, 0)
            inputs = {
                "input_ids": move(batch.ids).long()[None],
                "position_ids": move(batch.positions())[None],
                "document_bounds": bounds,
                "longest_document": self.max_tokens,
            }
            return inputs, lambda flat: flat
        # A causal model needs no mask for padding on the right.
        real = np.arange(batch.lengths.max()) < batch.lengths[:, None]
        ids = np.zeros(real.shape, np.int64)
        ids[real] = batch.ids
        rows = move(np.flatnonzero(real))
        return {"input_ids": move(ids)}, lambda flat: flat[rows]

    def _run(self, inputs: dict[str, Any], carried: Any, end: _Place) -> dict[_Place, Any]:
        seen: dict[_Place, Any] = {}

        def keep(side: Side, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
            given = args or tuple(kwargs.values())
            seen[module, side] = output if side == "output" else given[0]
            if (module, side) == end:
                raise _Leave

        with ExitStack() as stack, suppress(_Leave):
            for module, side in {end, *(place for tap in self.taps for place in self._places(tap))}:
                register = module.register_forward_hook
                if side == "input":
                    register = module.register_forward_pre_hook  # type: ignore[assignment]
                stack.enter_context(register(partial(keep, side), with_kwargs=True))
            for block in self.blocks[: self.held.start]:
                stack.enter_context(_returning(block, carried))
            if self.layout == "packed":
                stack.enter_context(_packed_attention(self.trunk.config))
            self.model(**inputs, use_cache=False)
        return seen

    def _places(self, tap: Tap) -> list[_Place]:
        """Where a tap's values are. Inside a block, the residual stream on both sides follows."""
        block = self.blocks[tap.block]
        around: list[_Place] = [(block, "input"), (block, "output")] if tap.module else []
        return [(block.get_submodule(tap.module), tap.side), *around]

    def _tapped(self, tap: Tap, read: Callable[[nn.Module, Side], Tensor]) -> Tapped:
        values, *around = (read(*place) for place in self._places(tap))
        if tap.plus_residual:
            values = values + around[0]
        if tap.centred:
            values = values - values.mean(-1, keepdim=True, dtype=torch.float32)
        streams = around or [values]
        norms = [torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32) for x in streams]
        return Tapped(values, torch.stack(norms).amax(0))

    def _nll(self, batch: Batch, hidden: Tensor, trunk_output: Any) -> Tensor:
        """Runs the model's own head, with any scaling and capping, on a few rows at a time."""
        following = to_device(np.roll(batch.ids, -1), self.device).long()
        rows = _LOGIT_ROWS[self.device.type]
        pieces = []
        for states, targets in zip(hidden.split(rows), following.split(rows), strict=True):
            with _returning(self.trunk, replace(trunk_output, last_hidden_state=states[None])):
                logits = self.model(input_ids=targets[None], use_cache=False).logits[0]
            pieces.append(_cross_entropy(logits, targets))
        return torch.cat(pieces)


@fused_on_gpu
def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float(), targets, reduction="none")


@contextmanager
def _returning(module: nn.Module, output: Any) -> Iterator[None]:
    """The module does no work meanwhile, and returns `output`."""
    forward, module.forward = module.forward, lambda *args, **kwargs: output
    try:
        yield
    finally:
        module.forward = forward


@contextmanager
def _packed_attention(config: Any) -> Iterator[None]:
    usual, config._attn_implementation = config._attn_implementation, PACKED
    try:
        yield
    finally:
        config._attn_implementation = usual
