"""What is measured on held-out text: the fit, the export's agreement, and the model's loss."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chiscope.concepts.steering.site import Change, Site
from chiscope.concepts.training.contexts import Contexts
from chiscope.concepts.training.feed import Source
from chiscope.concepts.training.plateau import Measurement
from chiscope.configs.errors import UserError

Reconstruct = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From activations to their latents and their reconstruction."""

_ROUNDING = 1e-4
"""What folding two scales into float32 weights explains, as a share of a token's norm."""


class Agreement(NamedTuple):
    tokens: int
    max_difference: float
    """Between the two encoders' latents, but for the flips."""
    threshold_flips: int
    """Values within rounding of the threshold, which fire in only one of the two."""


class Losses(NamedTuple):
    """Mean next-token cross-entropy, in nats."""

    tokens: int
    clean: float
    spliced: float
    zeroed: float
    recovered: float | None
    """(zeroed − spliced) / (zeroed − clean), if zeroing does any harm."""


def reconstructor(sae: Any) -> Reconstruct:
    return lambda x: (latents := sae.encode(x), sae.decode(latents))


@torch.no_grad()
def measure(reconstruct: Reconstruct, batches: Iterable[Tensor], tokens: int) -> Measurement:
    """Explained variance is 1 − Σ ‖x − x̂‖² / Σ ‖x − x̄‖², about the mean of all the batches."""
    count = 0
    error: Any = 0
    total = squares = firings = error
    for x in batches:
        latents, rebuilt = reconstruct(x)
        count, error = count + len(x), error + (x - rebuilt).double().square().sum()
        total, squares = total + x.double().sum(0), squares + x.double().square().sum()
        firings = firings + (latents > 0).sum(0)
    if not count:
        raise UserError("Every held-out token is a sink. Raise sink_ratio.")
    explained = 1 - error / (squares - total.square().sum() / count)
    if not explained.isfinite():
        raise UserError(f"Training diverged before {tokens:,} tokens. Lower learning_rate.")
    dead = int((firings == 0).sum())
    return Measurement(tokens, float(explained), int(firings.sum()) / count, dead)


@torch.no_grad()
def verify(sae: Any, trained: Reconstruct, batches: Iterable[Tensor], limit: int) -> Agreement:
    """Compares an export, as SAELens loads it, with the SAE that was trained."""
    tokens, largest, flips = 0, 0.0, 0
    for x in batches:
        (theirs, rebuilt), ours = trained(x), sae.encode(x)
        size = torch.maximum(x.norm(dim=1), theirs.amax(1))[:, None]
        flipped = (ours > 0) != (theirs > 0)
        difference = (ours - theirs).abs()
        unexplained = (difference - flipped * sae.threshold).abs()
        decoded = (sae.decode(theirs) - rebuilt).abs()
        if not all((each <= _ROUNDING * size).all() for each in (unexplained, decoded)):
            raise RuntimeError("The exported SAE differs from the trained one.")
        largest = max(largest, float(difference.masked_fill(flipped, 0).max()))
        tokens, flips = tokens + len(x), flips + int(flipped.sum())
        if tokens >= limit:
            break
    return Agreement(tokens, largest, flips)


def losses(source: Source, site: Site, contexts: Contexts) -> Losses:
    """With the activations as they are, as the SAE rebuilds them, and zeroed. Sinks are kept."""

    def loss(change: Change | None) -> tuple[float, int]:
        total, count = 0.0, 0
        with site.install(change) if change else nullcontext():
            for batch in source.batches(contexts, nll=True):
                nll = source.forward(batch).nll
                assert nll is not None
                scored = torch.cat([own[:-1] for own in nll.split(batch.lengths.tolist())])
                total, count = total + float(scored.double().sum()), count + len(scored)
        return total / max(count, 1), count

    clean, tokens = loss(None)
    spliced, zeroed = loss(lambda x, _: site.sae(x) - x)[0], loss(lambda x, _: -x)[0]
    recovered = (zeroed - spliced) / (zeroed - clean) if zeroed > clean else None
    return Losses(tokens, clean, spliced, zeroed, recovered)
