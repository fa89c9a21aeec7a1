"""Attention over documents that are packed into one row: no token sees another document."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED = "chiscope_packed"


class CannotPack(Exception):
    """The model's attention does something that the packed kernels do not."""


def packed_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    document_bounds: Tensor,
    longest_document: int,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, T, size] and returns [1, T, heads, size], as `transformers` expects."""
    if attention_mask is not None or any(others.get(k) is not None for k in ("softcap", "s_aux")):
        raise CannotPack("it has a bias, soft-capped scores or learned sinks")
    window = sliding_window if sliding_window and sliding_window < longest_document else None
    rows = (states[0].transpose(0, 1) for states in (query, key, value))
    return _attend(*rows, document_bounds, longest_document, scaling, window)[None], None


AttentionInterface.register(PACKED, packed_attention)


# As a custom operator it is opaque to the compiler, so a block compiles into one graph.
@torch.library.custom_op("chiscope::attend", mutates_args=())
def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bounds: Tensor,
    longest: int,
    scale: float | None,
    window: int | None,
) -> Tensor:
    """Causal attention within each [bounds[i], bounds[i + 1]), on [T, heads, size]."""
    if _flash_takes(query, value):
        # `varlen_attn` wraps this operator, but takes grouped queries only in later releases.
        flash: Tensor = torch.ops.aten._flash_attention_forward(
            *(query, key, value, bounds, bounds, longest, longest),
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            scale=scale,
            window_size_left=window - 1 if window else None,
            window_size_right=0 if window else None,
        )[0]
        return flash.contiguous()
    output: Tensor = _output_like(query, key, value)
    for start, stop in pairwise(bounds.tolist()):
        mask = None
        if window and window < stop - start:
            mask = query.new_ones(stop - start, stop - start, dtype=torch.bool)
            mask = mask.tril().triu(1 - window)
        q, k, v = (states[None, start:stop].transpose(1, 2) for states in (query, key, value))
        attended = scaled_dot_product_attention(
            q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
        )
        output[start:stop] = attended[0].transpose(0, 1)
    return output


@_attend.register_fake
def _output_like(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(*query.shape[:2], value.shape[2])


def _flash_takes(query: Tensor, value: Tensor) -> bool:
    size = query.shape[2]
    return (
        query.is_cuda
        and query.dtype != torch.float32
        and torch.cuda.get_device_capability(query.device) >= (8, 0)
        and size == value.shape[2] <= 256
        and size % 8 == 0
    )
