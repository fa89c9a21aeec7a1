"""Reads prompts into a cache. A prefix that several of them share is computed once."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import DynamicCache

from chiscope.rollouts.decoding import Rows, keeps_logits

_ROW_TOKENS = {"cpu": 256, "cuda": 4096}
"""Enough for full matrix products. In a longer row, masked attention is wasted."""
_FULL, _SLIDING = "full_attention", "sliding_attention"

_States = list[tuple[Tensor, Tensor]]
"""Keys and values of each layer."""


def plain_prefill(model: Any, prompts: Sequence[Sequence[int]]) -> Rows:
    """Prompts of one length. They need no mask, so every architecture takes them."""
    rows = Rows(model, {})
    rows.append(torch.tensor(np.array(prompts, np.int64), device=model.device))
    return rows


class SharedPrefill:
    """Takes sorted prompts, and packs the nodes of their trie into rows.

    A node attends to its ancestors. In sorted order those lie in its own row or in the prompt
    before that row, so only that prompt's keys and values are carried, also from call to call.
    """

    def __init__(self, model: Any, row_tokens: int | None = None) -> None:
        self.model, self.device = model, model.device
        self.row_tokens = row_tokens or _ROW_TOKENS[self.device.type]
        self._previous: NDArray[np.int64] = np.zeros(0, np.int64)
        self._trail: _States = []

    def __call__(self, prompts: Sequence[Sequence[int]], goes_on: bool = True) -> Rows:
        """With `goes_on`, each prompt's keys and values are gathered, so that it can grow."""
        lengths = np.array([len(ids) for ids in prompts])
        width, done = int(lengths.max()), 0
        logits: list[Tensor] = []
        batch: _States = []
        while done < len(prompts):
            paths, last, states = self._row(prompts[done:])
            logits.append(last)
            if goes_on:
                batch = batch or [
                    (_room(keys, len(prompts), width), _room(values, len(prompts), width))
                    for keys, values in states
                ]
                # Padding is masked, so any node can stand there.
                nodes = self._tensor(np.stack([np.pad(p, (width - len(p), 0)) for p in paths]))
                for targets, sources in zip(batch, states, strict=True):
                    for target, source in zip(targets, sources, strict=True):
                        target[done : done + len(paths)] = source[0][:, nodes].transpose(0, 1)
            done += len(paths)
        is_padded = lengths.min() < width
        rows = Rows(self.model, {"past_key_values": _cache(batch)}, lengths if is_padded else None)
        rows.logits = torch.cat(logits)
        return rows

    def _row(
        self, prompts: Sequence[Sequence[int]]
    ) -> tuple[list[NDArray[np.int64]], Tensor, _States]:
        """Runs the first few prompts. Returns each one's nodes and logits, and all states."""
        past = min(_shared(self._previous, np.asarray(prompts[0])), len(prompts[0]) - 1)
        previous, path = self._previous[:past], np.arange(past)
        paths, tokens, positions, count = [], [], [path], past
        for ids in map(np.asarray, prompts):
            if count - past >= self.row_tokens:
                break
            shared = _shared(previous, ids)
            if shared == len(ids) and path[shared - 1] < past:
                break  # its last node's logits are not in this row
            new = np.arange(count, count + len(ids) - shared)
            previous, path, count = ids, np.concatenate([path[:shared], new]), count + len(new)
            paths.append(path)
            tokens.append(ids[shared:])
            positions.append(np.arange(shared, len(ids)))
        position = self._tensor(np.concatenate(positions))
        ends, end_of = np.unique([path[-1] - past for path in paths], return_inverse=True)
        output = self.model(
            input_ids=self._tensor(np.concatenate(tokens))[None],
            position_ids=position[None, past:],
            attention_mask=self._mask(paths, position, past) if len(path) < count else None,
            past_key_values=_cache(_at(self._trail, slice(past)) if past else []),
            use_cache=True,
            logits_to_keep=self._tensor(ends),
        )
        states = [(layer.keys, layer.values) for layer in output.past_key_values.layers]
        self._previous, self._trail = previous, _at(states, self._tensor(path))
        return paths, output.logits[0, self._tensor(end_of)], states

    def _mask(self, paths: list[NDArray[np.int64]], position: Tensor, past: int) -> Any:
        """[1, 1, new nodes, all nodes], or one such for each kind of layer."""
        related = np.zeros((len(position) - past, len(position)), bool)
        filled = past
        for path in paths:
            related[filled - past : path[-1] + 1 - past, path] = True
            filled = max(filled, path[-1] + 1)
        distance = position[past:, None] - position
        seen = torch.tensor(related, device=self.device) & (distance >= 0)

        def additive(allowed: Tensor) -> Tensor:
            zeros = torch.zeros_like(allowed, dtype=self.model.dtype)
            return zeros.masked_fill_(~allowed, torch.finfo(zeros.dtype).min)[None, None]

        config = self.model.config.get_text_config()
        if not (window := getattr(config, "sliding_window", None)):
            return additive(seen)
        near = additive(seen & (distance < window))
        has_kinds = getattr(config, "layer_types", None)
        return {_FULL: additive(seen), _SLIDING: near} if has_kinds else near

    def _tensor(self, array: NDArray[np.integer[Any]]) -> Tensor:
        return torch.tensor(array, dtype=torch.int64, device=self.device)


@torch.inference_mode()
def shares_prefixes(model: Any) -> bool:
    """Whether packed rows and padded batches give what the model's plain forward pass gives."""
    config = model.config.get_text_config()
    # A short probe cannot show what becomes of attention in chunks, or of GPT-Neo's windows.
    is_local = any(getattr(config, key, None) for key in ("attention_chunk_size", "window_size"))
    kinds = set(getattr(config, "layer_types", None) or ())
    if is_local or kinds - {_FULL, _SLIDING} or not keeps_logits(model):
        return False
    a, b, c, d, e = (np.arange(1, 6) * config.vocab_size // 7).tolist()
    prompts = [[a, b, c, d, e, a, b], [a, b, e], [a, c, d, e], [a, d]]
    with suppress(Exception):  # a model may refuse such masks or caches in any way
        rows = SharedPrefill(model, row_tokens=8)(prompts)
        first = rows.logits
        rows.append(torch.full((len(prompts),), c, device=model.device))
        fast = torch.stack([first, rows.logits], 1).float()
        ids = [[*each, c] + [a] * (len(prompts[0]) - len(each)) for each in prompts]
        logits = model(input_ids=torch.tensor(ids, device=model.device), use_cache=False).logits
        plain = torch.stack([own[len(p) - 1 :][:2] for p, own in zip(prompts, logits, strict=True)])
        error = (fast - plain).std(-1) / plain.float().std(-1)
        return bool(error.max() < (1e-3 if model.dtype == torch.float32 else 0.1))
    return False


def _shared(one: NDArray[np.int64], other: NDArray[np.int64]) -> int:
    """The length of the common prefix."""
    length = min(len(one), len(other))
    differing = np.flatnonzero(one[:length] != other[:length])
    return int(differing[0]) if len(differing) else length


def _at(states: _States, nodes: slice | Tensor) -> _States:
    return [(keys[:, :, nodes], values[:, :, nodes]) for keys, values in states]


def _room(like: Tensor, rows: int, width: int) -> Tensor:
    return like.new_empty(rows, like.shape[1], width, like.shape[3])


def _cache(states: _States) -> Any:
    """Every layer keeps all positions, also a sliding one: its window is in the mask."""
    cache: Any = DynamicCache()
    for index, (keys, values) in enumerate(states):
        cache.update(keys[:, :, :0], values[:, :, :0], index)  # makes the layer, and copies nothing
        cache.layers[index].keys, cache.layers[index].values = keys, values
    return cache
