"""Sampling with vLLM."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from chiscope.rollouts.prompts import MAX_CHOICES, Completion, Prompt, check_lengths
from chiscope.store.checkpoints import ModelRef
from chiscope.store.pretrained import load_config

_QUIET_AND_LOCAL = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # an engine's processes are all on one machine
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the actor is a process of its own already
}


def vllm_runs(generator: ModelRef, device: torch.device) -> bool:
    """Whether the installed vLLM was built for this device, and knows this model."""
    _configure()
    from vllm import ModelRegistry
    from vllm.platforms import current_platform

    known = set(load_config(generator).architectures or ()) & ModelRegistry.get_supported_archs()
    return bool(known) and current_platform.device_type == device.type


class VllmEngine:
    """Calls from several threads share its batch, so none waits for another's longest rollout."""

    constrains = True

    def __init__(
        self, generator: ModelRef, context: int, device: torch.device, gpus: int, dtype: str
    ) -> None:
        _configure()
        import vllm

        options: dict[str, Any] = {"gpu_memory_utilization": 0.88, "tensor_parallel_size": gpus}
        if device.type != "cuda":
            os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
            options = {"enforce_eager": True, "kv_cache_memory_bytes": 2 << 30}
            # After a part of a seeded prompt vLLM rewinds its generator, which only a GPU's can do.
            options["enable_chunked_prefill"] = False
            options["max_num_batched_tokens"] = max(context, 4096)
        self.name, self.context = f"vllm {vllm.__version__}", context
        self._finished: dict[str, Any] = {}
        self._thread = ThreadPoolExecutor(1)  # vLLM keeps state in the thread that started it
        self.llm = self._thread.submit(
            vllm.LLM,
            generator.local_name(),
            revision=generator.revision,
            tokenizer_revision=generator.revision,
            tokenizer_mode="hf",
            dtype=dtype,
            max_model_len=context,
            max_logprobs=MAX_CHOICES,
            generation_config="vllm",  # not the model's, which may ask for top-k
            # Where any white space is allowed, small models write it until the length is used up.
            structured_outputs_config={"backend": "xgrammar", "disable_any_whitespace": True},
            distributed_executor_backend="mp" if gpus > 1 else None,
            **options,
        ).result()
        self.dtype = str(self.llm.model_config.dtype).removeprefix("torch.")

    def generate(self, prompts: Sequence[Prompt]) -> list[Completion]:
        check_lengths(prompts, self.context)
        inputs = [{"prompt_token_ids": list(map(int, prompt.ids))} for prompt in prompts]
        parameters = [_parameters(prompt) for prompt in prompts]
        queued = self._thread.submit(self.llm.enqueue, inputs, parameters, use_tqdm=False).result()
        completions = []
        for prompt, request in zip(prompts, queued, strict=True):
            name = request.partition("-")[0]  # an output's name lacks the random ending
            while name not in self._finished:
                self._thread.submit(self._step, name).result()
            completions.append(_completion(prompt, self._finished.pop(name)))
        return completions

    def _step(self, awaited: str) -> None:
        if awaited not in self._finished:  # or another caller's step has just finished it
            assert self.llm.llm_engine.has_unfinished_requests(), f"vLLM lost request {awaited}"
            for result in self.llm.llm_engine.step():
                if result.finished:
                    self._finished[result.request_id] = result.outputs[0]


def _parameters(prompt: Prompt) -> Any:
    from vllm.sampling_params import SamplingParams, StructuredOutputsParams

    is_free = prompt.schema is None
    return SamplingParams(
        temperature=prompt.temperature,
        top_k=0,
        top_p=1.0,
        seed=prompt.seed,
        max_tokens=prompt.length,
        stop_token_ids=list(prompt.stop),
        ignore_eos=is_free,  # or the generation config's end tokens would be added
        structured_outputs=None if is_free else StructuredOutputsParams(json=prompt.schema),
        logprobs=len(prompt.choices),
        logprob_token_ids=list(prompt.choices) or None,
        flat_logprobs=True,
        detokenize=False,
    )


def _completion(prompt: Prompt, output: Any) -> Completion:
    flat = output.logprobs
    if prompt.choices:
        by_token = dict(zip(flat.token_ids, flat.logprobs, strict=True))
        return Completion.chosen(prompt.choices, [by_token[token] for token in prompt.choices])
    # A position's first entry is the token that was sampled.
    return Completion(list(output.token_ids), [flat.logprobs[i] for i in flat.start_indices], [])


def _configure() -> None:
    for name, value in _QUIET_AND_LOCAL.items():
        os.environ.setdefault(name, value)
