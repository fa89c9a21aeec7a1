"""The interface of a sampling engine, and the choice of one."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import Protocol

import torch

from chiscope.configs.errors import UserError
from chiscope.rollouts.transformers_engine import TransformersEngine
from chiscope.rollouts.vllm_engine import VllmEngine, vllm_runs
from chiscope.store.checkpoints import ModelRef


class Engine(Protocol):
    name: str

    def sample(self, start: int, stop: Sequence[int], seeds: Sequence[int]) -> list[list[int]]:
        """A rollout per seed, from the model's own softmax, up to and with its first stop token."""


def open_engine(
    choice: str, generator: ModelRef, length: int, device: torch.device, gpus: int = 1
) -> Engine:
    """An engine whose rollouts have at most `length` tokens."""
    installed = find_spec("vllm") is not None
    if choice == "vllm" and not installed:
        raise UserError('engine: vLLM is not installed. Add it with: pip install ".[vllm]"')
    if choice == "vllm" or (choice == "auto" and installed and vllm_runs(generator, device)):
        return VllmEngine(generator, length, device, gpus)
    if gpus > 1:
        raise UserError("cluster.tensor_parallel needs vLLM, which cannot run this model here.")
    return TransformersEngine(generator, length, device)
