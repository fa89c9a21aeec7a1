"""Batched sampling with `transformers`, for wherever vLLM does not run."""

from collections.abc import Iterator, Sequence
from threading import Lock

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.functional import pad

from chiscope.rollouts.decoding import Rows
from chiscope.rollouts.prefill import SharedPrefill, plain_prefill, shares_prefixes
from chiscope.rollouts.prompts import Completion, Prompt, check_lengths
from chiscope.store.checkpoints import ModelRef
from chiscope.store.pretrained import load_model

_MAX_BATCH = 256
_BLOCK = 256
_CPU_CACHE_BYTES = 4 << 30


class TransformersEngine:
    """Its own loop, since `generate` has one seed for a batch and keeps running finished rows.

    Nothing is cached between calls, so a hook on `model` may change from one to the next.
    """

    name = f"transformers {transformers.__version__}"
    constrains = False

    def __init__(
        self, generator: ModelRef, context: int, device: torch.device, dtype: str = "float32"
    ) -> None:
        self.model = load_model(generator, dtype=dtype, device_map=device)
        self.context, self.device, self._alone = context, device, Lock()
        self.dtype = str(self.model.dtype).removeprefix("torch.")
        config = self.model.config.get_text_config()
        heads = getattr(config, "num_attention_heads", 1)
        width = getattr(config, "head_dim", None) or config.hidden_size / heads
        width *= getattr(config, "num_key_value_heads", None) or heads
        per_token = 2 * config.num_hidden_layers * width * self.model.dtype.itemsize
        room = torch.cuda.mem_get_info(device)[0] / 2 if device.type == "cuda" else _CPU_CACHE_BYTES
        self.cache_tokens = int(room / per_token)
        self.shares_prefixes = shares_prefixes(self.model)

    def generate(self, prompts: Sequence[Prompt]) -> list[Completion]:
        check_lengths(prompts, self.context)
        if any(prompt.schema is not None for prompt in prompts):
            raise ValueError("Only an engine that constrains takes a schema.")
        done: dict[int, Completion] = {}
        with self._alone, torch.inference_mode():
            shared = SharedPrefill(self.model)
            for batch in self._batches(prompts):
                own = [prompts[i] for i in batch]
                ids = [prompt.ids for prompt in own]
                if self.shares_prefixes:
                    rows = shared(ids, goes_on=any(prompt.length > 1 for prompt in own))
                else:
                    rows = plain_prefill(self.model, ids)
                done.update(zip(batch, self._complete(own, rows), strict=True))
        return [done[i] for i in range(len(prompts))]

    def _batches(self, prompts: Sequence[Prompt]) -> Iterator[list[int]]:
        """Sorted, so that shared prefixes are neighbours, and cut where the cache would be full."""

        def kind(i: int) -> tuple[bool, int]:
            return prompts[i].length > 1, 0 if self.shares_prefixes else len(prompts[i].ids)

        batch: list[int] = []
        given = new = 0
        for i in sorted(range(len(prompts)), key=lambda i: (kind(i), list(prompts[i].ids))):
            given, new = max(given, len(prompts[i].ids)), max(new, prompts[i].length)
            is_full = len(batch) >= min(_MAX_BATCH, self.cache_tokens // (given + new))
            if batch and (is_full or kind(i) != kind(batch[0])):
                yield batch
                batch, given, new = [], len(prompts[i].ids), prompts[i].length
            batch.append(i)
        if batch:
            yield batch

    def _complete(self, prompts: Sequence[Prompt], rows: Rows) -> list[Completion]:
        if prompts[0].length > 1:
            return self._decode(prompts, rows)
        logprobs = rows.logits.float().log_softmax(-1)
        return [
            Completion.chosen(prompt.choices, own[list(prompt.choices)].tolist())
            if prompt.choices
            else drawn
            for prompt, own, drawn in zip(
                prompts, logprobs, self._decode(prompts, rows), strict=True
            )
        ]

    def _decode(self, prompts: Sequence[Prompt], rows: Rows) -> list[Completion]:
        longest = max(prompt.length for prompt in prompts)
        draws = np.stack([np.random.default_rng(p.seed).random((longest, 2)) for p in prompts])
        temperatures = np.array([prompt.temperature for prompt in prompts], np.float32)
        stops = [frozenset(prompt.stop) for prompt in prompts]
        completions = [Completion([], [], []) for _ in prompts]
        running = np.arange(len(prompts))
        for step in range(longest):
            uniform = torch.tensor(draws[running, step]).to(self.device)
            tokens, logprobs = _next(rows.logits, torch.tensor(temperatures[running]), uniform)
            going = []
            for row, token, logprob in zip(
                running.tolist(), tokens.tolist(), logprobs.tolist(), strict=True
            ):
                completions[row].ids.append(token)
                completions[row].logprobs.append(logprob)
                going.append(token not in stops[row] and step + 1 < prompts[row].length)
            if not any(going):
                break
            if not all(going):
                kept = rows.keep(np.array(going))
                running, tokens = running[kept], tokens[kept]
            rows.append(tokens)
        return completions


def _next(logits: Tensor, temperatures: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    """A token for each row, and its logprob at temperature 1."""
    logits = logits.float()
    chances = logits.softmax(-1)
    if (temperatures == 1).all():
        tokens = _draw(chances, uniform)
    elif not temperatures.any():
        tokens = logits.argmax(-1)
    else:
        temperatures = temperatures.to(logits.device)
        drawn = _draw((logits / temperatures.clamp(min=1e-6)[:, None]).softmax(-1), uniform)
        tokens = torch.where(temperatures == 0, logits.argmax(-1), drawn)
    return tokens, chances.gather(1, tokens[:, None])[:, 0].log()


def _draw(chances: Tensor, uniform: Tensor) -> Tensor:
    """Inverts each row's cumulative distribution: first over blocks of tokens, then within one.

    So the sums can be float64, which the rarest tokens need, and still cost little.
    """
    blocks = pad(chances, (0, -chances.shape[1] % _BLOCK)).unflatten(1, (-1, _BLOCK))
    block = _invert(blocks.sum(2), uniform[:, 0])
    return block * _BLOCK + _invert(blocks[torch.arange(len(block)), block], uniform[:, 1])


def _invert(weights: Tensor, uniform: Tensor) -> Tensor:
    cumulative = weights.double().cumsum(1)
    return torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)[:, 0]
