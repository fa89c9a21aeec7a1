"""The parity gate: an engine's logprobs against teacher forcing with `transformers` in float32."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from chiscope.capture.batches import Batch
from chiscope.capture.forward import Forward
from chiscope.capture.hooks import Tap
from chiscope.capture.weights import streamed
from chiscope.configs.errors import UserError
from chiscope.configs.sets import Parity
from chiscope.rollouts.gates import Report
from chiscope.rollouts.prompts import Completion, Engine, Prompt
from chiscope.store.checkpoints import ModelRef
from chiscope.store.pretrained import load_model

MEAN_GAPS = {"float32": 2e-3, "float16": 0.05, "bfloat16": 0.15}
"""The mean gap that passes, in nats. Rounding alone gives about 0.05 in bfloat16."""

_TAIL = 10
"""The 99th percentile may be this many times as large. The largest gap is one token's luck."""

_TOKENS = {"cpu": 1024, "cuda": 8192}


def parity_report(
    engine: Engine,
    generator: ModelRef,
    device: torch.device,
    sampled: Sequence[tuple[Prompt, Completion]],
    tolerance: Parity = "auto",
) -> Report:
    """Compares as many of the first rollouts as fit one batch."""
    if tolerance == "off":
        return Report("parity", None, {"checked": False})
    longest = np.maximum.accumulate([len(prompt.ids) + len(done.ids) for prompt, done in sampled])
    count = max(2, int((longest * np.arange(1, len(sampled) + 1) <= _TOKENS[device.type]).sum()))
    sampled = sampled[:count]
    try:
        forced = teacher_forced(generator, device, sampled)
    except torch.OutOfMemoryError:  # vLLM leaves little of a GPU
        forced = teacher_forced(generator, torch.device("cpu"), sampled)
    gaps = np.abs(forced - np.concatenate([done.logprobs for _, done in sampled]))
    limit = MEAN_GAPS[engine.dtype] if isinstance(tolerance, str) else tolerance
    mean, tail = float(gaps.mean()), float(np.quantile(gaps, 0.99))
    measured = {"engine": engine.name, "precision": engine.dtype, "tokens": len(gaps)}
    measured |= {"mean_gap": mean, "p99_gap": tail, "largest_gap": float(gaps.max())}
    problem = (
        f"the logprobs of {generator.name} in {engine.name} and {engine.dtype} are off those of "
        f"teacher forcing by {mean:.2g} on average and {tail:.2g} at the 99th percentile, where "
        f"{limit:g} and {_TAIL * limit:g} pass. Try `precision: float32` or the other `engine`, "
        "or allow a larger mean gap with `parity`."
    )
    passed = mean <= limit and tail <= _TAIL * limit
    return Report("parity", None if passed else problem, measured | {"tolerance": limit})


def teacher_forced(
    generator: ModelRef, device: torch.device, sampled: Sequence[tuple[Prompt, Completion]]
) -> NDArray[np.float32]:
    """The logprob of every sampled token. One block at a time is on the device."""
    try:
        model = load_model(generator, dtype="auto")
    except UserError as error:
        raise UserError(
            f"{error} The parity gate needs it. To do without, set `parity: off`."
        ) from None
    documents = [np.array([*prompt.ids, *done.ids], np.int32) for prompt, done in sampled]
    batch = Batch.of(documents, nll=True)
    with streamed(model, device, torch.float32):
        nll = Forward(model, [Tap(0)], "padded", max(map(len, documents)), device)(batch).nll
    assert nll is not None
    pieces = zip(sampled, np.split(nll.cpu().numpy(), batch.bounds()[1:-1]), strict=True)
    return -np.concatenate([own[len(prompt.ids) - 1 : -1] for (prompt, _), own in pieces])
