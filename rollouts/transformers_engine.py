"""Batched sampling with `transformers`, for wherever vLLM does not run."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer

from chiscope.store.checkpoints import ModelRef
from chiscope.store.pretrained import load_model

_MAX_BATCH = 256
_BLOCK = 256
_CACHE_STEP = 32
_CPU_CACHE_BYTES = 4 << 30


class TransformersEngine:
    """Its own loop, since `generate` has one seed for a batch and keeps running finished rows."""

    name = f"transformers {transformers.__version__}"

    def __init__(self, generator: ModelRef, length: int, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        self.model = load_model(generator, dtype="auto" if on_gpu else "float32", device_map=device)
        self.length, self.device = length, device
        config = self.model.config.get_text_config()
        per_token = 2 * config.num_hidden_layers * config.hidden_size * self.model.dtype.itemsize
        heads = getattr(config, "num_attention_heads", 1)
        per_token *= (getattr(config, "num_key_value_heads", None) or heads) / heads
        room = torch.cuda.mem_get_info(device)[0] / 2 if on_gpu else _CPU_CACHE_BYTES
        self.batch = int(np.clip(room / (per_token * length), 1, _MAX_BATCH))

    def sample(self, start: int, stop: Sequence[int], seeds: Sequence[int]) -> list[list[int]]:
        batches = (seeds[i : i + self.batch] for i in range(0, len(seeds), self.batch))
        return [ids for batch in batches for ids in self._sample(start, set(stop), batch)]

    @torch.inference_mode()
    def _sample(self, start: int, stop: set[int], seeds: Sequence[int]) -> list[list[int]]:
        draws = np.stack([np.random.default_rng(seed).random((self.length, 2)) for seed in seeds])
        rollouts: list[list[int]] = [[] for _ in seeds]
        running = np.arange(len(seeds))
        tokens = torch.full((len(seeds),), start, device=self.device)
        state: dict[str, Any] = {}
        for step in range(self.length):
            output = self.model(input_ids=tokens[:, None], use_cache=True, **state)
            state = {
                key: output[key] for key in ("past_key_values", "cache_params") if key in output
            }
            for layer in getattr(state.get("past_key_values"), "layers", ()) if not step else ():
                if type(layer) is DynamicLayer:
                    layer.__class__ = _RoomyLayer
            tokens = _draw(output.logits[:, -1], torch.tensor(draws[running, step]).to(self.device))
            sampled = tokens.tolist()
            for row, token in zip(running, sampled, strict=True):
                rollouts[row].append(token)
            going = [i for i, token in enumerate(sampled) if token not in stop]
            if not going:
                break
            if len(going) < len(running):
                kept = torch.tensor(going, device=self.device)
                running, tokens = running[going], tokens[kept]
                for cache in state.values():
                    cache.reorder_cache(kept)
        return rollouts


class _RoomyLayer(DynamicLayer):
    """Appends in place, where its parent copies the whole cache at every token."""

    _room: list[Tensor] | None = None

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        assert self.keys is not None
        assert self.values is not None
        used = self.keys.shape[2]
        if not self._room or self._room[0].shape[2] == used:
            self._room = [pad(past, (0, 0, 0, _CACHE_STEP)) for past in (self.keys, self.values)]
        for room, new in zip(self._room, (key_states, value_states), strict=True):
            room[:, :, used : used + 1] = new
        self.keys, self.values = (room[:, :, : used + 1] for room in self._room)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Any) -> None:
        super().reorder_cache(beam_idx)
        self._room = None


def _draw(logits: Tensor, uniform: Tensor) -> Tensor:
    """Inverts each row's cumulative distribution: first over blocks of tokens, then within one.

    So the sums can be float64, which the rarest tokens need, and still cost little.
    """
    chances = pad(logits.float().softmax(-1), (0, -logits.shape[1] % _BLOCK))
    blocks = chances.unflatten(1, (-1, _BLOCK))
    block = _invert(blocks.sum(2), uniform[:, 0])
    return block * _BLOCK + _invert(blocks[torch.arange(len(block)), block], uniform[:, 1])


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    cumulative = weights.double().cumsum(1)
    return torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)[:, 0]
