"""Loads as much of a model as one actor holds. The blocks are `transformers`' own."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM

from chiscope.configs.errors import UserError, first_line
from chiscope.store.checkpoints import ModelRef
from chiscope.store.pretrained import load_config, load_model


def skeleton(ref: ModelRef) -> Any:
    """The model's modules and shapes, with no weights."""
    try:
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(load_config(ref))
    except ValueError as error:
        raise UserError(f"{ref.name} is no causal language model: {first_line(error)}") from None


def blocks_path(model: Any) -> str:
    """Where the list of blocks is, such as `model.layers`: the largest list of the right length."""
    count = model.config.get_text_config().num_hidden_layers
    lists: dict[str, int] = {
        name: sum(weight.numel() for weight in module.parameters())
        for name, module in model.named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == count
    }
    if not lists:
        raise UserError(f"{type(model).__name__} has no list of {count} blocks to hook into.")
    return max(lists, key=lists.__getitem__)


def load_part(
    ref: ModelRef, held: range, head: bool, device: torch.device, dtype: torch.dtype
) -> Any:
    """The model with weights in the `held` blocks only. No other weight is read from disk."""
    outline = skeleton(ref)
    whole, path, config = type(outline), blocks_path(outline), copy.deepcopy(outline.config)
    if not head:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    embeds = held.start == 0 or config.tie_word_embeddings

    def construct(model: Any, *args: Any, **kwargs: Any) -> None:
        whole.__init__(model, *args, **kwargs)
        for index, block in enumerate(model.get_submodule(path)):
            if index not in held:  # the block itself stays: the model's loop reads its attributes
                block._modules.clear()
                block._parameters.clear()
        if not head:
            model.set_output_embeddings(nn.Identity())
        if not embeds:
            model.set_input_embeddings(_Zeros(model.get_input_embeddings().embedding_dim, dtype))

    # `transformers` looks up conversions and attention support by a class's name and module.
    part = type(whole.__name__, (whole,), {"__init__": construct, "__module__": whole.__module__})
    return load_model(ref, part, config=config, dtype=dtype, device_map=device)


@contextmanager
def streamed(model: Any, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Runs a model that is mapped from disk in `dtype`, with one block at a time on the device.

    So calibration can run in float32 a model that would not fit the device even in 16 bits.
    """
    blocks = model.get_submodule(blocks_path(model))
    in_blocks = {id(weight) for weight in blocks.parameters()}
    others = [weight for weight in model.parameters() if id(weight) not in in_blocks]
    with ExitStack() as whole, ExitStack() as current:

        def bring_in(block: nn.Module, _: Any) -> None:
            current.close()
            current.enter_context(_moved(block.parameters(), device, dtype))

        whole.enter_context(_moved(model.buffers(), device, None))
        whole.enter_context(_moved(others, device, dtype))
        for block in blocks:
            whole.enter_context(block.register_forward_pre_hook(bring_in))
        yield


@contextmanager
def _moved(
    tensors: Iterable[Tensor], device: torch.device, dtype: torch.dtype | None
) -> Iterator[None]:
    originals = [(tensor, tensor.data) for tensor in tensors]
    try:
        with torch.inference_mode(False):
            for tensor, data in originals:
                tensor.data = data.to(device).to(dtype if data.is_floating_point() else None)
        yield
    finally:
        for tensor, data in originals:
            tensor.data = data


class _Zeros(nn.Module):
    """Stands in for the embedding in an actor whose input comes from the actor before it."""

    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.width, self.dtype = width, dtype

    def forward(self, ids: Tensor) -> Tensor:
        return ids.new_zeros(*ids.shape, self.width, dtype=self.dtype)
