"""Loads an SAE through SAELens, and reads what its metadata says about its input."""

import warnings
from typing import Any

import torch
from sae_lens import SAE
from safetensors import SafetensorError

from chiscope.capture.hooks import Tap, find_tap
from chiscope.configs.errors import UserError, first_line
from chiscope.store.checkpoints import SaeRef


def load_sae(ref: SaeRef) -> Any:
    """The SAE in float32 on the CPU. A float32 file is mapped, and read only where it is used."""
    release, _, sae_id = ref.source.partition(":")
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning), torch.no_grad():
            if folder := ref.local_folder():
                sae = SAE.load_from_disk(folder, dtype="float32")
            else:
                sae = SAE.from_pretrained(release, sae_id, dtype="float32")
    except (OSError, KeyError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"The SAE {ref.name} cannot be loaded: {first_line(error)}") from error
    if "transcoder" in sae.cfg.architecture():
        raise UserError(
            f"{ref.name} is a transcoder. It does not reconstruct its input, so nothing shows "
            "whether its latents stand for that input's concepts."
        )
    sae.cfg.metadata.hook_name = ref.hook or sae.cfg.metadata.hook_name
    if not sae.cfg.metadata.hook_name:
        raise UserError(
            f"The SAE {ref.name} does not say what it reads: it has no `hook_name`. Add the hook "
            f"to its name, as in {ref.name}#blocks.8.hook_resid_pre."
        )
    sae.turn_off_forward_pass_hook_z_reshaping()  # the heads arrive side by side already
    return sae.requires_grad_(False)


def tap_of(sae: Any, model: Any) -> Tap:
    options = sae.cfg.metadata.model_from_pretrained_kwargs or {}
    return find_tap(model, sae.cfg.metadata.hook_name, bool(options.get("center_writing_weights")))


def wants_bos(sae: Any) -> bool:
    """SAELens prepends one unless it is told not to."""
    return sae.cfg.metadata.prepend_bos is not False
