"""SAE encoders, in the one form that the reduction reads.

A latent's value is `product * scale + bias`. It fires where that is above its threshold and, for
TopK, among the token's k largest. Standard, gated, JumpReLU and TopK SAEs all fold into this form.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chiscope.capture.devices import fused_on_gpu
from chiscope.capture.reduction import Scores

FAST_ARCHITECTURES = ("gated", "jumprelu", "standard", "topk")

_ROW_NORM, _COLUMN_NORM = 128.0, 256.0
"""With these norms no float16 product overflows and none that matters underflows, at any scale."""

_GROUP = 32


class FastEncoder:
    """One matrix product in `dtype`, for a range of latents. The rest stays float32."""

    def __init__(
        self, sae: Any, device: torch.device, dtype: torch.dtype, latents: range | None = None
    ) -> None:
        self.latents = latents or range(sae.cfg.d_sae)
        own = slice(self.latents.start, self.latents.stop)
        gain, bias, threshold = _fold(sae, own)
        weight = sae.W_enc[:, own].to(device) * gain.to(device)
        self.weight_scale = float(weight.norm(dim=0).max().clamp(min=1e-30)) / _COLUMN_NORM
        self.weight = weight.div_(self.weight_scale).to(dtype)
        self.bias, self.threshold = bias.to(device), threshold.clamp(min=0).to(device)
        self.k: int | None = sae.cfg.k if sae.cfg.architecture() == "topk" else None
        # SAELens's own normalization and centring, on a copy that holds nothing else.
        self._front = copy.copy(sae)
        self._front._parameters = {"b_dec": sae.b_dec.to(device, copy=True)}
        self._front._setup_activation_normalization()

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Scores:
        rows, scale = _normalize(self._front.process_sae_in(x), self.weight.dtype)
        return Scores(rows @ self.weight, scale * self.weight_scale, self.bias, self.threshold)


class PlainEncoder:
    """`sae.encode` in float32, a document at a time, since some SAEs read their context."""

    k = None

    def __init__(self, sae: Any, device: torch.device) -> None:
        self.sae, self.latents = sae.to(device), range(sae.cfg.d_sae)

    def __call__(self, x: Tensor, lengths: Sequence[int]) -> Scores:
        documents = x.float().split(list(lengths))
        values = torch.cat([self.sae.encode(document[None])[0] for document in documents])
        zeros = values.new_zeros(values.shape[1])
        return Scores(values, values.new_ones(len(values)), zeros, zeros)


def largest(scores: Scores, count: int) -> Tensor:
    """[T, count]: each token's largest values, in any order."""
    product, scale, bias, _ = scores
    if product.shape[1] % _GROUP or product.shape[1] <= count * _GROUP:
        return (product * scale[:, None] + bias).topk(min(count, len(bias)), sorted=False).values
    # The `count` largest values lie in the `count` groups with the largest maxima.
    product, bias = product.unflatten(1, (-1, _GROUP)), bias.view(-1, _GROUP)
    groups = _group_maxima(product, scale, bias).topk(count, sorted=False).indices
    return _group_values(product, scale, bias, groups).topk(count, sorted=False).values


def top_k_floor(candidates: Sequence[Tensor], k: int) -> Tensor:
    """[T]: a level that k values reach, given the k + 1 largest of every range of latents.

    It lies midway to the next value, so no difference in rounding moves a latent across it.
    """
    values = torch.cat(list(candidates), 1)
    if values.shape[1] <= k:
        return values.new_zeros(len(values))
    return values.topk(k + 1).values[:, k - 1 :].mean(1)


def _fold(sae: Any, own: slice) -> tuple[Tensor, Tensor, Tensor]:
    """The gain of each column of W_enc, the bias and the threshold."""
    architecture = sae.cfg.architecture()
    if architecture == "gated":
        # The gate opens where x·W + b_gate > 0, which is a threshold on the magnitude.
        gain = sae.r_mag[own].exp()
        return gain, sae.b_mag[own].clone(), sae.b_mag[own] - gain * sae.b_gate[own]
    bias = sae.b_enc[own]
    rescaled = architecture == "topk" and sae.cfg.rescale_acts_by_decoder_norm
    gain = sae.W_dec[own].norm(dim=1) if rescaled else torch.ones_like(bias)
    threshold = sae.threshold[own] if architecture == "jumprelu" else torch.zeros_like(bias)
    return gain, gain * bias, threshold


@fused_on_gpu
def _normalize(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = x.norm(dim=1).clamp(min=1e-30) / _ROW_NORM
    return (x / scale[:, None]).to(dtype), scale


@fused_on_gpu
def _group_maxima(product: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    return torch.addcmul(bias, product, scale[:, None, None]).amax(2)


@fused_on_gpu
def _group_values(product: Tensor, scale: Tensor, bias: Tensor, groups: Tensor) -> Tensor:
    chosen = product.gather(1, groups[:, :, None].expand(-1, -1, _GROUP))
    return torch.addcmul(bias[groups], chosen, scale[:, None, None]).flatten(1)
