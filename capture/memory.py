"""Whether a pass fits a GPU, and how many tokens a batch can have."""

import math
from dataclasses import dataclass
from typing import Any

from torch import nn

from chiscope.capture.settings import DoesNotFit, Pass
from chiscope.capture.weights import blocks_path
from chiscope.configs.errors import UserError

_CPU_BATCH = 2048
_GPU_BATCH = 32_768
"""Larger batches are no faster."""

_RESERVE = 1.5 * 2**30
"""For a chunk of logits, and the workspaces of cuBLAS and the compiler."""

_SMALLEST_BATCH = 2048


@dataclass(frozen=True)
class Footprint:
    """Bytes. The figures per token are estimates: a batch that is still too large is halved."""

    blocks: int
    block: int
    """The largest block's weights."""
    embeddings: int
    saes: int
    model_per_token: int
    saes_per_token: int

    @classmethod
    def of(cls, plan: Pass, model: Any, blocks: range) -> "Footprint":
        size = 4 if plan.mode.dtype == "float32" else 2
        all_blocks = model.get_submodule(blocks_path(model))
        width = model.config.get_text_config().hidden_size
        saes = per_token = 0
        for dictionary in plan.dictionaries:
            fast, latents = dictionary.calibration.fast_encoder, dictionary.calibration.width
            saes += latents * width * (size if fast else 8)
            # The products, and the dense sums of two batches of very short documents.
            per_token += int(latents * ((size if fast else 8) + 1.25))
        return cls(
            blocks=len(blocks),
            block=size * max(_count(all_blocks[index]) for index in blocks),
            embeddings=size * (_count(model) - _count(all_blocks)),
            saes=saes,
            model_per_token=size * 24 * width,
            saes_per_token=per_token,
        )

    def check_fits(self, free: float) -> None:
        """Raises `DoesNotFit`, with the fewest shards that would, unless one device holds all."""
        model_room = free - _RESERVE - _SMALLEST_BATCH * self.model_per_token - self.embeddings
        saes = self.saes + _SMALLEST_BATCH * self.saes_per_token
        if self.blocks * self.block + saes <= model_room:
            return
        if model_room < self.block:
            raise UserError(f"Not even one block of the model fits in {free / 2**30:.1f} GiB.")
        model_shards = math.ceil(self.blocks / (model_room // self.block))
        # A range is cut in float32, which takes twice its final size for a moment.
        raise DoesNotFit(model_shards, math.ceil((saes + 2 * self.saes) / (free - _RESERVE)))

    def batch_tokens(self, free: float, model_share: float = 1, sae_share: float = 1) -> int:
        """What fits into the memory left after loading, for an actor with these shares."""
        if math.isinf(free):
            return _CPU_BATCH
        per_token = model_share * self.model_per_token + sae_share * self.saes_per_token
        return int(min(_GPU_BATCH, max(1, 0.9 * (free - _RESERVE) / per_token)))


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
