"""The choice of a sampling engine."""

from importlib.util import find_spec

import torch

from chiscope.configs.errors import UserError, require
from chiscope.rollouts.prompts import Engine
from chiscope.rollouts.transformers_engine import TransformersEngine
from chiscope.rollouts.vllm_engine import VllmEngine, vllm_runs
from chiscope.store.checkpoints import ModelRef

__all__ = ["Engine", "open_engine"]


def open_engine(
    choice: str,
    generator: ModelRef,
    context: int,
    device: torch.device,
    gpus: int = 1,
    precision: str = "auto",
) -> Engine:
    """An engine for at most `context` tokens, of prompt and completion together.

    The precision `auto` is the checkpoint's own on a GPU, and float32 on a CPU.
    """
    if choice == "vllm":
        require("vllm", "vllm")
    if device.type != "cuda" and precision == "float16":
        raise UserError("precision: float16 is hundreds of times slower than float32 on a CPU.")
    dtype = "float32" if precision == "auto" and device.type != "cuda" else precision
    if choice == "vllm" or (
        choice == "auto" and find_spec("vllm") and vllm_runs(generator, device)
    ):
        return VllmEngine(generator, context, device, gpus, dtype)
    if gpus > 1:
        raise UserError("cluster.tensor_parallel needs vLLM, which cannot run this model here.")
    return TransformersEngine(generator, context, device, dtype)
