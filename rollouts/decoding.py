"""A batch of sequences that grow a token at a time, and from which finished ones leave."""

from inspect import signature
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer

_CACHE_STEP = 32
_STATES = ("past_key_values", "cache_params")


class Rows:
    logits: Tensor
    """[B, V]: for each row's next token."""

    def __init__(
        self, model: Any, state: dict[str, Any], lengths: NDArray[np.int64] | None = None
    ) -> None:
        """`lengths` are for rows that differ in length, and are padded on the left."""
        self.model, self.state, self.lengths = model, state, lengths
        self._last_only = {"logits_to_keep": 1} if keeps_logits(model) else {}

    def append(self, tokens: Tensor) -> None:
        """Takes [B] tokens, or [B, T] to begin with."""
        padding = {}
        if self.lengths is not None:
            self.lengths = self.lengths + 1
            lengths = torch.tensor(self.lengths, device=tokens.device)[:, None]
            columns = torch.arange(int(self.lengths.max()), 0, -1, device=tokens.device)
            padding = {"attention_mask": columns <= lengths, "position_ids": lengths - 1}
        for layer in self._layers():
            if type(layer) is DynamicLayer:
                layer.__class__ = _RoomyLayer
        inputs = padding | self._last_only | self.state
        output = self.model(input_ids=tokens.view(len(tokens), -1), use_cache=True, **inputs)
        self.state = {key: output[key] for key in _STATES if key in output}
        self.logits = output.logits[:, -1]

    def keep(self, going: NDArray[np.bool_]) -> NDArray[np.int64]:
        """Returns where each row came from. The last fill the gaps, so that few are moved."""
        count = int(going.sum())
        kept = np.arange(count)
        kept[~going[:count]] = count + np.flatnonzero(going[count:])
        order = torch.tensor(kept, device=self.logits.device)
        for cache in self.state.values():
            cache.reorder_cache(order)
        if self.lengths is not None:
            unused = int(self.lengths.max() - self.lengths[kept].max())
            self.lengths = self.lengths[kept]
            for layer in self._layers() if unused else ():
                layer.keys, layer.values = layer.keys[:, :, unused:], layer.values[:, :, unused:]
                layer.room = [room[:, :, unused:] for room in getattr(layer, "room", ())]
        return kept

    def _layers(self) -> list[Any]:
        return getattr(self.state.get("past_key_values"), "layers", [])


def keeps_logits(model: Any) -> bool:
    """Whether a model can compute the logits of some positions only."""
    return "logits_to_keep" in signature(model.forward).parameters


class _RoomyLayer(DynamicLayer):
    """Appends and drops rows in place, where its parent copies the whole cache each time."""

    room: list[Tensor] | tuple[()] = ()

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        assert self.keys is not None
        assert self.values is not None
        used = self.keys.shape[2]
        if not self.room or self.room[0].shape[2] == used:
            self.room = [pad(past, (0, 0, 0, _CACHE_STEP)) for past in (self.keys, self.values)]
        for room, new in zip(self.room, (key_states, value_states), strict=True):
            room[:, :, used : used + 1] = new
        self.keys, self.values = (room[:, :, : used + 1] for room in self.room)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        assert self.keys is not None
        count, used = len(beam_idx), self.keys.shape[2]
        moved = (beam_idx >= count).nonzero()[:, 0]
        for room in self.room:
            room[moved] = room[beam_idx[moved]]
        self.room = [room[:count] for room in self.room]
        self.keys, self.values = (room[:, :, :used] for room in self.room)
