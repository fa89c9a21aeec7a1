"""The annotator's heads, and the losses that they learn by."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, softplus

from chiscope.concepts.atlas.stored import CONTENT

_SCALE, _CENTRE = 10.0, 0.3
"""At the start, a concept's logit is `_SCALE` times its cosine's excess over `_CENTRE`."""


class Heads(nn.Module):
    """From the encoder's unit vectors to a logit for every output.

    The content head bypasses the trunk, so before training it ranks as nearest neighbours do.
    """

    slope: Tensor
    shift: Tensor
    threshold: Tensor

    def __init__(self, labels: Tensor, sizes: Mapping[str, int]) -> None:
        """`labels` are the concepts' embeddings. `sizes` counts each head's outputs."""
        super().__init__()
        width, ends = labels.shape[1], torch.tensor(list(sizes.values())).cumsum(0).tolist()
        self.spans = {h: slice(end - sizes[h], end) for h, end in zip(sizes, ends, strict=True)}
        self.labels = nn.Parameter(labels.clone())
        self.log_scale = nn.Parameter(torch.tensor(_SCALE).log())
        self.centre = nn.Parameter(torch.tensor(_CENTRE))
        self.bias = nn.Parameter(torch.zeros(len(labels)))
        self.trunk = nn.Sequential(
            nn.Linear(width, width),
            nn.LayerNorm(width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(width, width),
        )
        others = {head: nn.Linear(width, size) for head, size in sizes.items() if head != CONTENT}
        self.others = nn.ModuleDict(others)
        # Calibration sets these, alike for all outputs of a head.
        self.register_buffer("slope", torch.ones(ends[-1]))
        self.register_buffer("shift", torch.zeros(ends[-1]))
        self.register_buffer("threshold", torch.full((ends[-1],), 0.5))

    def forward(self, vectors: Tensor) -> Tensor:
        cosines = vectors @ normalize(self.labels).T
        content = self.log_scale.exp() * (cosines - self.centre) + self.bias
        shared = self.trunk(vectors)
        return torch.cat([content, *(head(shared) for head in self.others.values())], dim=1)

    def probabilities(self, vectors: Tensor) -> Tensor:
        return torch.sigmoid(self.slope * self(vectors) + self.shift)


def masked_bce(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean cross-entropy where a target is +1 or −1. A target of 0 is unlabelled."""
    known = targets != 0
    return (softplus(-targets * logits) * known).sum() / known.sum().clamp(min=1)


def non_negative_pu(logits: Tensor, positive: Tensor, prior: float) -> Tensor:
    """(π R_p⁺ + max(0, R_u⁻ − π R_p⁻)) / π, where π is the share of entries that are truly present.

    R_p⁺ and R_p⁻ are the mean logistic losses of the positives as present and as absent, and
    R_u⁻ is that of all entries as absent. Risks are pooled over a head's labels, since a batch
    has no positive for most. Dividing by π keeps the loss's size apart from the library's.
    """
    as_absent, count = softplus(logits), positive.sum().clamp(min=1)
    negative = as_absent.mean() / prior - (as_absent * positive).sum() / count
    return (softplus(-logits) * positive).sum() / count + negative.clamp(min=0)
