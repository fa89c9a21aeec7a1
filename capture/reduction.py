"""Reduces the latents of each segment to a sum, a peak and the peak's position, on the device."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chiscope.capture.batches import to_device


class Scores(NamedTuple):
    product: Tensor
    """[T, L], in any floating type. The rest is float32."""
    scale: Tensor
    """[T]"""
    bias: Tensor
    """[L]"""
    threshold: Tensor
    """[L], never negative."""


class Reduced(NamedTuple):
    """[S, L] each. The peak is 0 where a latent did not fire."""

    total: Tensor
    peak: Tensor
    position: Tensor


def reduce_segments(scores: Scores, floor: Tensor, bounds: NDArray[np.int32]) -> Reduced:
    """Counts the values that pass their latent's threshold and reach their token's `floor`.

    An infinite floor leaves a token out. Of equal peaks, the first is kept.
    """
    product, scale, bias, threshold = scores
    if product.is_cuda:
        from chiscope.capture.kernel import reduce_with_triton  # CPU builds of torch lack Triton

        return reduce_with_triton(scores, floor, to_device(bounds, product.device))
    reduced = empty_reduced(len(bounds) - 1, bias)
    for segment, (start, stop) in enumerate(pairwise(bounds.tolist())):
        values = torch.addcmul(bias, product[start:stop], scale[start:stop, None])
        values = torch.where((values > threshold) & (values >= floor[start:stop, None]), values, 0)
        reduced.total[segment] = values.sum(0)
        reduced.peak[segment], reduced.position[segment] = values.max(0)
    return reduced


def empty_reduced(segments: int, bias: Tensor) -> Reduced:
    dtypes = (torch.float32, torch.float32, torch.int16)
    return Reduced(*(bias.new_empty(segments, len(bias), dtype=dtype) for dtype in dtypes))
