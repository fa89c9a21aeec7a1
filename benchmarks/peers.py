"""How people compute mean SAE activations per document today, from slowest to fastest."""

import copy
from contextlib import suppress

import torch
from torch.nn.utils.rnn import pad_sequence

from chiscope.capture.weights import blocks_path

BATCH = 16


class _Reached(Exception):
    pass


@torch.no_grad()
def card_recipe(model, sae, block, documents):
    """As on an SAE's model card: one document at a time, all blocks, `sae.encode` in float32."""
    for ids in documents:
        ids = torch.tensor(ids, device=model.device).long()[None]
        states = model.base_model(ids, output_hidden_states=True, use_cache=False).hidden_states
        sae.encode(states[block + 1][0].float()).mean(0).cpu()


@torch.no_grad()
def batched(model, sae, block, documents):
    """Leaves at the hook, with 16 documents of like length at a time. It records no peaks."""
    seen = []

    def leave(module, arguments, output):
        seen.append(output if isinstance(output, torch.Tensor) else output[0])
        raise _Reached

    ordered = sorted(documents, key=len)
    with model.get_submodule(blocks_path(model))[block].register_forward_hook(leave):
        for start in range(0, len(ordered), BATCH):
            rows = [torch.tensor(ids).long() for ids in ordered[start : start + BATCH]]
            ids = pad_sequence(rows, batch_first=True).to(model.device)
            real = pad_sequence([torch.ones_like(row) for row in rows], True).to(model.device)
            with suppress(_Reached):
                model.base_model(ids, attention_mask=real, use_cache=False)
            latents = sae.encode(seen.pop().to(sae.dtype))
            weights = (real / real.sum(1, keepdim=True)).to(latents.dtype)
            (weights[:, None] @ latents).cpu()


def tuned(sae):
    """The batched peer's SAE, cast to bfloat16."""
    return copy.deepcopy(sae).to(torch.bfloat16)
