"""The reduction as one Triton kernel. It reads the products once, and needs no atomics."""

import triton
import triton.language as tl
from torch import Tensor

from chiscope.capture.reduction import Reduced, Scores, empty_reduced

TILE = 1024


def reduce_with_triton(scores: Scores, floor: Tensor, bounds: Tensor) -> Reduced:
    segments, latents = len(bounds) - 1, len(scores.bias)
    reduced = empty_reduced(segments, scores.bias)
    inputs = (tensor.contiguous() for tensor in (*scores, floor, bounds))
    reduce_tile[segments, triton.cdiv(latents, TILE)](*inputs, *reduced, latents, TILE)
    return reduced


@triton.jit  # type: ignore[untyped-decorator]
def reduce_tile(
    product: tl.tensor,
    scales: tl.tensor,
    biases: tl.tensor,
    thresholds: tl.tensor,
    floors: tl.tensor,
    bounds: tl.tensor,
    totals: tl.tensor,
    peaks: tl.tensor,
    positions: tl.tensor,
    latents: tl.tensor,
    tile: tl.constexpr,
) -> None:
    """One segment's tokens, in order, for one tile of latents."""
    segment = tl.program_id(0)
    columns = tl.program_id(1) * tile + tl.arange(0, tile)
    inside = columns < latents
    bias = tl.load(biases + columns, inside)
    threshold = tl.load(thresholds + columns, inside)
    total = tl.full([tile], 0, tl.float32)
    peak = tl.full([tile], 0, tl.float32)
    position = tl.full([tile], 0, tl.int32)
    start = tl.load(bounds + segment)
    length = tl.load(bounds + segment + 1) - start
    for offset in tl.range(length, loop_unroll_factor=4):
        token = start.to(tl.int64) + offset  # T × L can pass 2³¹
        row = tl.load(product + token * latents + columns, inside)
        value = row.to(tl.float32) * tl.load(scales + token) + bias
        value = tl.where((value > threshold) & (value >= tl.load(floors + token)), value, 0.0)
        total += value
        position = tl.where(value > peak, offset, position)
        peak = tl.maximum(peak, value)
    cells = segment.to(tl.int64) * latents + columns
    tl.store(totals + cells, total, inside)
    tl.store(peaks + cells, peak, inside)
    tl.store(positions + cells, position.to(tl.int16), inside)
