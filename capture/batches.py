"""Groups documents into batches, and says where each document and window lies in a batch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chiscope.capture.settings import Layout
from chiscope.capture.tokens import Tokens

_SEGMENT_COST = 16
"""A segment's dense sums take about as much memory as this many tokens."""


@dataclass(frozen=True)
class Batch:
    """Documents of at least one token, end to end."""

    ids: Tokens
    lengths: NDArray[np.int32]
    prefix: int
    """How many tokens were prepended to each document: 1 for a BOS, else 0."""
    nll: bool

    @classmethod
    def of(cls, documents: Sequence[Tokens], prefix: int = 0, nll: bool = False) -> "Batch":
        lengths = np.array([len(ids) for ids in documents], np.int32)
        return cls(np.concatenate(documents), lengths, prefix, nll)

    def bounds(self) -> NDArray[np.int32]:
        """Document i is ids[bounds[i]:bounds[i + 1]]."""
        return np.concatenate([[0], np.cumsum(self.lengths)]).astype(np.int32)

    def positions(self) -> NDArray[np.int64]:
        return np.arange(len(self.ids)) - np.repeat(self.bounds()[:-1], self.lengths)

    def segment_bounds(self, window: int) -> NDArray[np.int32]:
        starts = np.flatnonzero(self.positions() % window == 0)
        return np.append(starts, len(self.ids)).astype(np.int32)


def group(lengths: Sequence[int], budget: int, layout: Layout, window: int) -> Iterator[list[int]]:
    """Indices of documents that fit a budget of tokens together. A batch has at least one."""
    order: Sequence[int] = range(len(lengths))
    if layout == "padded":
        order = sorted(order, key=lambda i: -lengths[i])
    batch: list[int] = []
    used = 0
    for i in order:
        length = lengths[batch[0]] if batch and layout == "padded" else lengths[i]
        if batch and (used + _cost(length, window) > budget or layout == "single"):
            yield batch
            batch, used, length = [], 0, lengths[i]
        batch.append(i)
        used += _cost(length, window)
    if batch:
        yield batch


def _cost(length: int, window: int) -> int:
    return max(length, -(-length // window) * _SEGMENT_COST)


def to_device(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """Copies without waiting for the work that is queued on a GPU."""
    tensor = torch.tensor(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor
