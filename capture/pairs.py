"""Span pairs: a span of a model's output, and the residual stream just before it."""

from collections import Counter
from collections.abc import Sequence
from threading import Lock
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from chiscope.capture.batches import Batch, group, to_device
from chiscope.capture.calibration import calibrate_hook
from chiscope.capture.devices import hardware
from chiscope.capture.forward import Forward
from chiscope.capture.hooks import Tap
from chiscope.capture.spans import Pairing, Spans, carve, usable
from chiscope.capture.weights import load_part
from chiscope.configs.errors import UserError
from chiscope.store.checkpoints import ModelRef
from chiscope.store.pretrained import load_config, load_tokenizer, positions
from chiscope.store.rollouts import Conversation, RolloutShard
from chiscope.store.tensors import tensor_bytes

_CALIBRATION_TOKENS = {"cpu": 256, "cuda": 2048}
_EVERY = 4


def calibrate_layers(
    model: ModelRef, layers: Sequence[int] | None, precision: str, device: torch.device
) -> dict[str, Any]:
    """The layers, and the fastest layout and type that give the plain result at the deepest."""
    blocks = load_config(model).get_text_config().num_hidden_layers
    layers = sorted(set(layers or [*range(0, blocks, _EVERY), blocks - 1]))
    if layers[-1] >= blocks:
        raise UserError(
            f"layers: {model.name} has the blocks 0 to {blocks - 1}, and no {layers[-1]}."
        )
    hook, tokens = f"model.layers.{layers[-1]}", _CALIBRATION_TOKENS[device.type]
    found = calibrate_hook(model, hook, tokens, False, precision, device)
    return {
        "layers": layers,
        "width": found.dimensions,
        "layout": found.mode.layout,
        "precision": found.mode.dtype,
        "precision_error": found.error,
        "device": device.type,
    }


class PairCapture:
    """Safe to call from several threads.

    Rounding depends on what shares a batch. So batches follow from the settings alone, and neither
    shrink when memory runs out nor run through the compiler, which picks kernels by timing them.
    """

    def __init__(self, pairing: Pairing, device: torch.device) -> None:
        self.pairing, self.device, self._alone = pairing, device, Lock()
        self.tokenizer, config = load_tokenizer(pairing.model), load_config(pairing.model)
        self.vocabulary, self.positions = config.get_text_config().vocab_size, positions(config)
        self.taps, held = [Tap(layer) for layer in pairing.layers], range(max(pairing.layers) + 1)
        try:
            model = load_part(pairing.model, held, False, device, getattr(torch, pairing.precision))
        except torch.OutOfMemoryError:
            raise UserError(
                f"The first {len(held)} blocks do not fit one GPU. Take lower `layers`."
            ) from None
        self.forward = Forward(model, self.taps, pairing.layout, 0, device, held)

    def __call__(self, shard: RolloutShard, rows: Sequence[int]) -> tuple[bytes, dict[str, Any]]:
        """A pair shard of some rows, and what its manifest says of it."""
        pairing, skipped = self.pairing, Counter(looping=0, thinking=0, too_long=0, too_short=0)
        carved: dict[int, tuple[Conversation, Spans]] = {}
        for row, each in usable(shard, rows, self.tokenizer, self.vocabulary, skipped).items():
            spans = carve(each, pairing.max_span, pairing.seed)
            if not len(spans.starts):
                skipped["too_short"] += 1
            elif self.positions and spans.starts[-1] > self.positions:
                skipped["too_long"] += 1
            else:
                carved[row] = each, spans
        pairs = [
            (row, each, start, each.ids[start : start + length])
            for row, (each, spans) in carved.items()
            for start, length in zip(*spans, strict=True)
        ]
        tensors: dict[str, NDArray[Any]] = {
            "activations": self._residuals(list(carved.values())),
            "layers": np.array(pairing.layers, np.int32),
            "span_ids": np.concatenate([[], *(ids for *_, ids in pairs)]).astype(np.int32),
            "span_offsets": np.cumsum([0, *(len(ids) for *_, ids in pairs)], dtype=np.int64),
            "prev_pos": np.array([start - 1 for _, _, start, _ in pairs], np.int32),
            "conversation": np.array([row for row, *_ in pairs], np.int32),
            "seed_hash": np.array([each.seed_hash for _, each, *_ in pairs], np.int64),
        }
        meta = {"model_id": pairing.model.name, "revision": pairing.model.revision}
        meta |= {key: getattr(pairing, key) for key in ("precision", "max_span", "seed")}
        counts = {"conversations": len(carved), "pairs": len(pairs), **skipped}
        described = {
            "counts": counts,
            "hardware": hardware(self.device),
            "torch": torch.__version__,
        }
        return tensor_bytes(tensors, meta), described

    def _residuals(self, carved: Sequence[tuple[Conversation, Spans]]) -> NDArray[np.uint16]:
        """[pair, layer, width], as the bits of bfloat16. No token after the last pair's is run."""
        pairing, device = self.pairing, self.device
        documents = [each.ids[: spans.starts[-1]] for each, spans in carved]
        before = [spans.starts - 1 for _, spans in carved]
        bounds, lengths = np.cumsum([0, *map(len, before)]), list(map(len, documents))
        shape = (int(bounds[-1]), len(self.taps), pairing.width)
        with self._alone:
            try:
                residuals = torch.empty(shape, dtype=torch.bfloat16, device=device)
                for members in group(lengths, pairing.batch_tokens, pairing.layout, 1 << 30):
                    batch = Batch.of([documents[i] for i in members])
                    self.forward.max_tokens = int(batch.lengths.max())
                    tapped = self.forward(batch).tapped
                    firsts = zip(members, batch.bounds(), strict=False)
                    tokens = to_device(np.concatenate([before[i] + at for i, at in firsts]), device)
                    rows = np.concatenate([np.arange(bounds[i], bounds[i + 1]) for i in members])
                    gathered = torch.stack([tapped[tap].values[tokens] for tap in self.taps], 1)
                    residuals[to_device(rows, device)] = gathered.to(torch.bfloat16)
            except torch.OutOfMemoryError:
                raise UserError(
                    f"batch_tokens: {pairing.batch_tokens:,} do not fit the GPU beside the weights "
                    "and a shard's pairs. Lower it, or cluster.shard_documents."
                ) from None
        if not residuals.isfinite().all():
            raise UserError(f"precision: {pairing.precision} overflows in {pairing.model.name}.")
        return residuals.view(torch.uint16).cpu().numpy()
