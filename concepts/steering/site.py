"""An SAE at its hook in a whole `transformers` model, where activations can be changed.

What happens to a token depends on that token alone, never on its position or its neighbours. So
edits are the same under a cache, padding on either side, and packing.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from chiscope.capture.batches import Batch
from chiscope.capture.fit import SINK_RATIO, fit_of
from chiscope.capture.forward import Forward
from chiscope.capture.saes import tap_of, wants_bos
from chiscope.capture.settings import MIN_EXPLAINED_VARIANCE
from chiscope.configs.bundled import calibration_texts
from chiscope.configs.errors import UserError
from chiscope.configs.steering import Edit
from chiscope.store.pretrained import positions

Change = Callable[[Tensor, Tensor], Tensor]
"""From the SAE's input, [T, D] in float32, and which tokens are edited, [T], to what is added."""

_MEASURED_TOKENS = 96
"""Of each calibration text."""


class Site:
    """Measures the model when it is made, so make every site before applying any edit."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        sae: Any,
        *,
        sink_ratio: float | None = SINK_RATIO,
        check_fit: bool = True,
    ) -> None:
        """`sae` is moved to the model's device, in float32."""
        self.model, self.tokenizer, self.tap = model, tokenizer, tap_of(sae, model)
        self.sae = sae.to(device=model.device, dtype=torch.float32).requires_grad_(False)
        self.bos: int | None = tokenizer.bos_token_id
        self._forward = Forward(model, [self.tap], "single", _MEASURED_TOKENS, model.device)
        batch, values, norms = self._measure()
        place = f"{model.name_or_path} at {sae.cfg.metadata.hook_name}"
        if values.shape[1] != sae.cfg.d_in:
            raise UserError(
                f"The SAE reads vectors of width {sae.cfg.d_in}, but {place} has {values.shape[1]}."
            )
        if check_fit:
            fit = fit_of(sae, batch, values, norms, float(norms.median())).explained_variance
            if not fit >= MIN_EXPLAINED_VARIANCE:
                raise UserError(
                    f"The SAE does not fit {place}: explained variance is {fit:.2f} (at least "
                    f"{MIN_EXPLAINED_VARIANCE} is needed), so its concepts mean nothing there. "
                    "Check `model`, or set check_fit=false."
                )
        # Three digits, so that machines whose last bits differ still add the same vector.
        self.norm = float(f"{values.norm(dim=1).median():.3g}")
        self.sink_norm = (sink_ratio or np.inf) * float(f"{norms.median():.3g}")

    def apply(self, edits: Sequence[Edit]) -> ExitStack:
        """Installs the edits. They last until the result is closed, as by a `with` block.

        Ablation gives x + decode(latents without the concept) − decode(latents), which keeps the
        SAE's error term. It reads the activations as they were before any addition.
        """
        self.check([edit.concept for edit in edits])
        ablated = sorted({edit.concept for edit in edits if edit.ablate})
        if ablated and self.sae.cfg.architecture() == "temporal":
            raise UserError("This SAE reads a token's context, so its concepts cannot be ablated.")
        rows = self.rows(ablated)
        added = sum(map(self._addition, edits), torch.zeros_like(self.sae.b_dec))

        def change(x: Tensor, edited: Tensor) -> Tensor:
            return added - self.contributions(x)[1][:, ablated] @ rows if ablated else added

        return self.install(change)

    def check(self, concepts: Sequence[int]) -> None:
        if (highest := max(concepts, default=0)) >= self.sae.cfg.d_sae:
            raise UserError(
                f"There is no concept {highest}: the SAE's are 0 to {self.sae.cfg.d_sae - 1}."
            )

    def rows(self, concepts: Sequence[int] | slice) -> Tensor:
        """[concepts, D]: the decoder's rows, as `sae.decode` uses them."""
        rows: Tensor = self.sae.W_dec[concepts]
        if getattr(self.sae.cfg, "rescale_acts_by_decoder_norm", False):
            return nn.functional.normalize(rows, dim=1)
        return rows

    def contributions(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """[T, L] each: the latents, and the multiples of `rows` that they add to x.

        The two differ for an SAE that normalizes each token, and undoes that when it decodes.
        """
        latents = self.sae.encode(x)
        if self.sae.cfg.normalize_activations == "none":
            return latents, latents
        one, zero = self.sae.run_time_activation_norm_fn_out(x.new_tensor([[[1]], [[0]]]))
        return latents, latents * (one - zero)

    def install(self, change: Change) -> ExitStack:
        """Adds what `change` returns to every token that is no sink and no BOS."""
        block, tap = self._forward.blocks[self.tap.block], self.tap
        seen: dict[str, Tensor] = {}

        def changed(value: Tensor) -> Tensor:
            flat = value.reshape(-1, value.shape[-1])
            stream = (seen.pop("stream").flatten(0, -2) if tap.module else flat).detach()
            edited = torch.linalg.vector_norm(stream, dim=1, dtype=torch.float32) <= self.sink_norm
            if (ids := seen.pop("ids", None)) is not None and self.bos is not None:
                edited &= ids.flatten().to(edited.device) != self.bos
            x = flat.float() + stream if tap.plus_residual else flat.float()
            x = x - x.mean(1, keepdim=True) if tap.centred else x
            shifted = (flat + change(x, edited)).to(flat.dtype)
            return torch.where(edited[:, None], shifted, flat).view(value.shape)

        def note(name: str) -> Callable[[Tensor], Tensor]:
            def keep(value: Tensor) -> Tensor:
                seen[name] = value
                return value

            return keep

        hooks = ExitStack()
        hooks.enter_context(_on_input(self.model.get_input_embeddings(), note("ids")))
        if tap.module:
            hooks.enter_context(_on_input(block, note("stream")))
        hook = _on_input if tap.side == "input" else _on_output
        hooks.enter_context(hook(block.get_submodule(tap.module), changed))
        return hooks

    def _addition(self, edit: Edit) -> Tensor:
        row = self.rows([edit.concept])[0]
        unit = row if edit.unit == "row" else self.norm * nn.functional.normalize(row, dim=0)
        return (edit.strength or 0) * unit

    def _measure(self) -> tuple[Batch, Tensor, Tensor]:
        """The activations on the calibration text, and the residual stream's norms."""
        prefix = [self.bos] if wants_bos(self.sae) and self.bos is not None else []
        length = min(_MEASURED_TOKENS, positions(self.model.config) or _MEASURED_TOKENS)
        encoded = self.tokenizer(calibration_texts(), add_special_tokens=False)["input_ids"]
        documents = [np.array((prefix + ids)[:length], np.int32) for ids in encoded]
        tapped = [self._forward(Batch.of([ids])).tapped[self.tap] for ids in documents]
        values, norms = (torch.cat(parts).float().cpu() for parts in zip(*tapped, strict=True))
        return Batch.of(documents, len(prefix)), values, norms


def _on_input(module: nn.Module, function: Callable[[Tensor], Tensor]) -> Any:
    def hook(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        if args:
            return (function(args[0]), *args[1:]), kwargs
        name = next(iter(kwargs))
        return args, kwargs | {name: function(kwargs[name])}

    return module.register_forward_pre_hook(hook, with_kwargs=True)


def _on_output(module: nn.Module, function: Callable[[Tensor], Tensor]) -> Any:
    def hook(_: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, Tensor):
            return function(output)
        return type(output)((function(output[0]), *output[1:]))

    return module.register_forward_hook(hook)
