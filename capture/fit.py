"""How well an SAE fits some text: its L0 and the variance that it explains."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from chiscope.capture.batches import Batch
from chiscope.capture.devices import free_bytes
from chiscope.capture.forward import Forward
from chiscope.capture.saes import load_sae, tap_of
from chiscope.capture.settings import Dictionary
from chiscope.capture.tokens import DocumentTokenizer
from chiscope.capture.weights import streamed
from chiscope.store.checkpoints import ModelRef
from chiscope.store.pretrained import load_model

SINK_RATIO = 5
"""Sinks are left out of a fit whatever the study counts: they would be all of the variance."""


class Fit(NamedTuple):
    tokens: int
    l0: float
    explained_variance: float


@torch.no_grad()
def fit_of(sae: Any, batch: Batch, values: Tensor, norms: Tensor, median_norm: float) -> Fit:
    """Over the batch's own tokens that are no sinks: 1 − mean ‖x − x̂‖² / Σ Var(x)."""
    counted = torch.tensor(batch.positions() >= batch.prefix) & (norms <= SINK_RATIO * median_norm)
    active, errors = [], []
    for document in values.split(batch.lengths.tolist()):
        own = document[None].to(sae.W_dec.device)
        active.append((sae.encode(own)[0] > 0).sum(1).cpu())
        errors.append((own - sae(own))[0].square().sum(1).cpu())
    l0, error = (torch.cat(each)[counted].float().mean() for each in (active, errors))
    variance = (values[counted] - values[counted].mean(0)).square().sum(1).mean()
    return Fit(int(counted.sum()), float(l0), float(1 - error / variance))


class FitMeter:
    """Measures samples of the sets. Blocks are streamed, so it needs no sharding."""

    def __init__(self, model: ModelRef, device: torch.device) -> None:
        self.ref, self.model, self.device = model, load_model(model, dtype="auto"), device

    def __call__(self, dictionary: Dictionary, texts: Sequence[str]) -> dict[str, float]:
        sae, mode = load_sae(dictionary.sae), dictionary.calibration.mode
        tokenizer = DocumentTokenizer(self.ref, mode.max_tokens, mode.prepend_bos)
        if not (documents := [ids for ids in tokenizer(texts)[0] if len(ids)]):
            return {"documents": 0, "tokens": 0}
        tap, prefix = tap_of(sae, self.model), len(tokenizer.prefix)
        forward = Forward(self.model, [tap], mode.layout, mode.max_tokens, self.device)
        batches = [[ids] for ids in documents] if mode.layout == "single" else [documents]
        with streamed(self.model, self.device, getattr(torch, mode.dtype)):
            tapped = [forward(Batch.of(each, prefix)).tapped[tap] for each in batches]
        values, norms = (torch.cat(parts).float().cpu() for parts in zip(*tapped, strict=True))
        if 4 * sae.W_dec.nbytes < free_bytes(self.device):
            sae.to(self.device)
        median = dictionary.calibration.median_norm
        fit = fit_of(sae, Batch.of(documents, prefix), values, norms, median)
        return {"documents": len(documents)} | fit._asdict()
