"""From an SAE's hook name to the place in a `transformers` model where its input is."""

import re
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import nn

from chiscope.capture.weights import blocks_path
from chiscope.configs.errors import UserError

Side = Literal["input", "output"]

_LENS_NAME = re.compile(r"blocks\.(\d+)\.((?:\w+\.)?hook_\w+)")
_MODULE_NAME = re.compile(r"(?:[a-z_]+\.)+(\d+)((?:\.\w+)*?)(?:\.(input|output))?")
_ATTENTION = ("self_attn", "attn", "attention", "self_attention", "linear_attn")
_OUTPUT_PROJECTION = ("o_proj", "dense", "c_proj", "out_proj")
_MLP = ("mlp", "feed_forward", "block_sparse_moe", "fc2")


@dataclass(frozen=True)
class Tap:
    """A place in one block."""

    block: int
    module: str = ""
    """A path within the block. The empty path is the block itself: the residual stream."""
    side: Side = "output"
    plus_residual: bool = False
    """Whether the block's input is added, as it is to attention's output in mid-block."""
    centred: bool = False
    """Whether each token's mean is taken off, as TransformerLens does by default."""


def find_tap(model: Any, hook: str, centre_writing_weights: bool = False) -> Tap:
    """Resolves a TransformerLens name or a module path, on a model or its skeleton."""
    match = _LENS_NAME.fullmatch(hook) or _MODULE_NAME.fullmatch(hook)
    if not match:
        raise UserError(f"The hook {hook!r} is in no block, as `model.layers.8` would be.")
    blocks = model.get_submodule(blocks_path(model))
    index = int(match[1])
    if index >= len(blocks):
        raise UserError(f"The hook {hook} is past the model's last block, {len(blocks) - 1}.")
    try:
        if match.re is _LENS_NAME:
            tap = _lens_tap(blocks[index], index, match[2])
        else:
            tap = Tap(index, match[2].lstrip("."), "input" if match[3] == "input" else "output")
        blocks[index].get_submodule(tap.module)
    except (AttributeError, KeyError):
        raise UserError(
            f"The hook {hook} is not in {type(model).__name__}. Residual, attention-output and MLP-"
            "output hooks are known by their TransformerLens names, and any module by its path."
        ) from None
    writes = tap.side == "output" or not tap.module
    if centre_writing_weights and writes and _subtracts_means(model):
        tap = replace(tap, centred=True)
    if (tap.module, tap.side) == ("", "input") and index:  # no need to load this block
        tap = replace(tap, block=index - 1, side="output")
    return tap


def _lens_tap(block: nn.Module, index: int, name: str) -> Tap:
    # TransformerLens means what is added to the residual stream, which in Gemma and Olmo has been
    # through a norm of its own.
    normed = hasattr(block, "post_feedforward_layernorm")
    match name:
        case "hook_resid_pre" | "hook_in":
            return Tap(index, side="input")
        case "hook_resid_post" | "hook_out":
            return Tap(index)
        case "hook_attn_out" | "hook_resid_mid":
            module = "post_attention_layernorm" if normed else _child(block, _ATTENTION)
            return Tap(index, module, plus_residual=name == "hook_resid_mid")
        case "hook_mlp_out":
            return Tap(index, "post_feedforward_layernorm" if normed else _child(block, _MLP))
        case "attn.hook_z":
            attention = _child(block, _ATTENTION)
            projection = _child(block.get_submodule(attention), _OUTPUT_PROJECTION)
            return Tap(index, f"{attention}.{projection}", "input")
    raise KeyError(name)


def _child(module: nn.Module, names: tuple[str, ...]) -> str:
    return next((name for name in names if hasattr(module, name)), names[0])


def _subtracts_means(model: nn.Module) -> bool:
    """TransformerLens centres only where LayerNorm hides the change from every later block."""
    kinds = " ".join({type(module).__name__ for module in model.modules()})
    after_blocks = getattr(model.config, "do_layer_norm_before", True) is False
    return "LayerNorm" in kinds and "RMSNorm" not in kinds and not after_blocks
