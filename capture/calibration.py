"""Measures, on a bundled text, whether an SAE fits and which fast path gives the plain result."""

import logging
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from chiscope.capture.batches import Batch
from chiscope.capture.devices import fast_dtypes, free_bytes, hardware
from chiscope.capture.encoders import FAST_ARCHITECTURES, FastEncoder
from chiscope.capture.fit import fit_of
from chiscope.capture.forward import Forward, Tapped
from chiscope.capture.hooks import Tap, find_tap
from chiscope.capture.recorder import Recorder
from chiscope.capture.saes import load_sae, tap_of, wants_bos
from chiscope.capture.settings import (
    MAX_ERROR,
    Calibration,
    Dtype,
    HookCalibration,
    Layout,
    Mode,
    Request,
)
from chiscope.capture.tokens import DocumentTokenizer, Tokens
from chiscope.capture.weights import streamed
from chiscope.configs.bundled import calibration_texts
from chiscope.configs.errors import UserError
from chiscope.store.checkpoints import ModelRef
from chiscope.store.hashing import fingerprint
from chiscope.store.pretrained import load_model, positions

_ROUNDING = 2e-3
"""The largest relative error that another order of float32 operations explains."""

_SHORT_DOCUMENTS = (48, 21, 5)

_log = logging.getLogger(__name__)


class Calibrated(NamedTuple):
    calibration: Calibration
    tokenizer_json: str
    directions: NDArray[np.float16]


class _Outputs(NamedTuple):
    tapped: Tapped
    nll: Tensor


@dataclass
class _Trial:
    """Runs the calibration documents through the model in any layout and type."""

    model: Any
    tap: Tap
    device: torch.device
    max_tokens: int
    prefix: int
    long: list[Tokens]
    """For the fit, and for whatever a model does only far into a document."""
    short: list[Tokens]
    """For the blocks past the hook."""

    def run(self, layout: Layout, dtype: Dtype = "float32") -> _Outputs:
        forward = Forward(self.model, [self.tap], layout, self.max_tokens, self.device)
        tapped, nll = [], []
        with streamed(self.model, self.device, getattr(torch, dtype)):
            for documents, scored in ((self.long, False), (self.short, True)):
                for members in [[ids] for ids in documents] if layout == "single" else [documents]:
                    batch = Batch.of(members, self.prefix, scored)
                    activations = forward(batch)
                    tapped.append(activations.tapped[self.tap])
                    if activations.nll is not None:
                        nll += [own[:-1] for own in activations.nll.split(batch.lengths.tolist())]
        values, norms = (torch.cat(parts).float().cpu() for parts in zip(*tapped, strict=True))
        return _Outputs(Tapped(values, norms), torch.cat(nll).cpu())


def calibrate(request: Request, device: torch.device) -> Calibrated:
    sae = load_sae(request.sae)
    model = load_model(request.model, dtype="auto")
    tap = tap_of(sae, model)
    max_tokens = _max_tokens(request.model, model, request.max_tokens, request.max_tokens_is_set)
    tokenizer = DocumentTokenizer(request.model, max_tokens, wants_bos(sae))
    long, short = _documents(tokenizer)
    trial = _Trial(model, tap, device, max_tokens, len(tokenizer.prefix), long, short)
    batch = Batch.of(long + short, trial.prefix)

    plain = trial.run("single")
    values, norms = plain.tapped
    if values.shape[1] != sae.cfg.d_in:
        raise UserError(
            f"The SAE {request.sae.name} reads vectors of width {sae.cfg.d_in}, but "
            f"{request.model.name} has {values.shape[1]} at {sae.cfg.metadata.hook_name}."
        )
    documents = [document[None] for document in values.split(batch.lengths.tolist())]
    latents = torch.cat([sae.encode(document)[0] for document in documents])
    if (latents < 0).any():
        raise UserError(
            f"The SAE {request.sae.name} has negative activations. χ is a share of all activation, "
            "so it has no meaning for them."
        )
    fit = fit_of(sae, batch, values, norms, float(norms.median()))

    layout = _fastest_layout(trial, plain)
    dtype, error = _fastest_dtype(trial, plain, layout, request.precision)
    tokenizer_json, whole_text = tokenizer.backend.to_str(), " ".join(calibration_texts())
    calibration = Calibration(
        mode=Mode(max_tokens, bool(trial.prefix), layout, dtype, request.precision == "float8"),
        hook=sae.cfg.metadata.hook_name,
        width=latents.shape[1],
        fast_encoder=_fast_encoder_agrees(sae, batch, plain.tapped, latents, device),
        median_norm=float(norms.median()),
        l0=fit.l0,
        explained_variance=fit.explained_variance,
        error=error,
        tokenizer=fingerprint(tokenizer_json),
        text_tokens=len(tokenizer.backend.encode(whole_text, add_special_tokens=False)),
        device=device.type,
        hardware=hardware(device),
    )
    directions = torch.nn.functional.normalize(sae.W_dec, dim=1).half().numpy()
    return Calibrated(calibration, tokenizer_json, directions)


def calibrate_hook(
    ref: ModelRef, hook: str, max_tokens: int, bos: bool, precision: str, device: torch.device
) -> HookCalibration:
    """The part of calibration that needs no SAE. `max_tokens` is lowered to the model's limit."""
    model = load_model(ref, dtype="auto")
    max_tokens = _max_tokens(ref, model, max_tokens, is_set=False)
    tokenizer = DocumentTokenizer(ref, max_tokens, bos)
    prefix, documents = len(tokenizer.prefix), _documents(tokenizer)
    trial = _Trial(model, find_tap(model, hook), device, max_tokens, prefix, *documents)
    plain = trial.run("single")
    layout = _fastest_layout(trial, plain)
    dtype, error = _fastest_dtype(trial, plain, layout, precision)
    mode, (values, norms) = Mode(max_tokens, bool(prefix), layout, dtype), plain.tapped
    return HookCalibration(mode, hook, values.shape[1], float(norms.median()), error)


def _max_tokens(ref: ModelRef, model: Any, wanted: int, is_set: bool) -> int:
    limit = positions(model.config) or wanted
    if wanted > limit and is_set:
        raise UserError(
            f"max_tokens: {wanted:,} is more than the {limit:,} positions of {ref.name}."
        )
    return min(wanted, limit)


def _documents(tokenizer: DocumentTokenizer) -> tuple[list[Tokens], list[Tokens]]:
    """About a thousand tokens of all genres, with one document of the full length; short ones."""
    texts = calibration_texts()
    each, _ = tokenizer(texts)
    short = [ids[:length] for ids, length in zip(each, _SHORT_DOCUMENTS, strict=False)]
    if max(map(len, each)) == tokenizer.room + len(tokenizer.prefix):
        return each, short
    return tokenizer(["\n\n".join(texts * (1 + tokenizer.room // 256))])[0], short


def _errors(outputs: _Outputs, plain: _Outputs) -> Tensor:
    """Each token's relative error at the hook. An overflow anywhere spoils them all."""
    ours, theirs = outputs.tapped.values, plain.tapped.values
    errors = (ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-30)
    finite = ours.isfinite().all() and outputs.nll.isfinite().all()
    return errors if finite else torch.full_like(errors, torch.finfo(torch.float32).max)


def _fastest_layout(trial: _Trial, plain: _Outputs) -> Layout:
    """Tried in float32, where state that leaks between documents cannot hide in rounding."""
    for layout in ("packed", "padded"):
        try:
            outputs = trial.run(layout)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a model can object to a layout in any way
            _log.info("The model cannot run %s: %r", layout, error)
            continue
        same_nll = torch.allclose(outputs.nll, plain.nll, rtol=_ROUNDING, atol=_ROUNDING)
        if same_nll and _errors(outputs, plain).max() <= _ROUNDING:
            return layout
    return "single"


def _fastest_dtype(
    trial: _Trial, plain: _Outputs, layout: Layout, precision: str
) -> tuple[Dtype, float]:
    chosen: list[Dtype] = [dtype for dtype in ("bfloat16", "float16") if dtype == precision]
    for dtype in [] if precision == "float32" else chosen or fast_dtypes(trial.device):
        error = float(_errors(trial.run(layout, dtype), plain).median())
        if chosen or error <= MAX_ERROR:
            return dtype, error
    return "float32", 0.0


def _fast_encoder_agrees(
    sae: Any, batch: Batch, tapped: Tapped, latents: Tensor, device: torch.device
) -> bool:
    """Whether the folded encoder and this device's reduction give the means of `sae.encode`."""
    if sae.cfg.architecture() not in FAST_ARCHITECTURES:
        return False
    if 3 * (sae.W_enc.nbytes + latents.nbytes) > free_bytes(device):
        device = torch.device("cpu")
    recorder = Recorder(FastEncoder(sae, device, torch.float32), window=256, sink_norm=np.inf)
    firings = recorder.start(batch, Tapped(*(tensor.to(device) for tensor in tapped)))()
    documents = latents.split(batch.lengths.tolist())
    expected = torch.stack([own[batch.prefix :].mean(0) for own in documents]).numpy()
    # Rounding moves a few values across their thresholds, so the two are compared in total.
    difference = np.abs(firings.by_document(latents.shape[1]).toarray() - expected).sum()
    return bool(difference <= _ROUNDING * expected.sum())
