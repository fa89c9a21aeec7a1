"""Sampling with vLLM."""

import os
from collections.abc import Sequence

import torch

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
    def __init__(self, generator: ModelRef, length: int, device: torch.device, gpus: int) -> None:
        _configure()
        import vllm

        if device.type == "cuda":
            options = {"gpu_memory_utilization": 0.88, "tensor_parallel_size": gpus}
        else:
            os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
            options = {"dtype": "float32", "enforce_eager": True, "kv_cache_memory_bytes": 2 << 30}  # type: ignore[dict-item]
        self.name, self.length = f"vllm {vllm.__version__}", length
        self.llm = vllm.LLM(
            generator.local_name(),
            revision=generator.revision,
            max_model_len=length + 1,
            generation_config="vllm",  # not the model's, which may ask for top-k
            skip_tokenizer_init=True,
            distributed_executor_backend="mp" if gpus > 1 else None,
            **options,
        )

    def sample(self, start: int, stop: Sequence[int], seeds: Sequence[int]) -> list[list[int]]:
        from vllm import SamplingParams

        parameters = [
            SamplingParams(
                temperature=1.0,
                top_k=0,
                top_p=1.0,
                seed=seed,
                max_tokens=self.length,
                stop_token_ids=list(stop),
                ignore_eos=True,  # or the generation config's end tokens would be added
                detokenize=False,
            )
            for seed in seeds
        ]
        prompts = [{"prompt_token_ids": [start]} for _ in seeds]
        results = self.llm.generate(prompts, parameters, use_tqdm=False)
        return [list(result.outputs[0].token_ids) for result in results]


def _configure() -> None:
    for name, value in _QUIET_AND_LOCAL.items():
        os.environ.setdefault(name, value)
