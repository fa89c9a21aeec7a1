"""SAELens's BatchTopK SAE and its trainer, a step at a time."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from sae_lens import BatchTopKTrainingSAE, BatchTopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from torch import Tensor, nn

from chiscope.configs.errors import UserError
from chiscope.configs.training import Recipe

_THRESHOLD_RATE = 0.01
"""SAELens's rate for the threshold's moving average, which a short run would never fill."""


class Learner:
    def __init__(self, recipe: Recipe, dimensions: int, seed: int, device: torch.device) -> None:
        latents = recipe.latents or recipe.expansion * dimensions
        if recipe.k > latents:
            raise UserError(f"k: {recipe.k} is more than the {latents} latents.")
        config = BatchTopKTrainingSAEConfig(
            d_in=dimensions,
            d_sae=latents,
            k=recipe.k,
            aux_loss_coefficient=recipe.aux_coefficient,
            normalize_activations="expected_average_only_in",
            topk_threshold_lr=min(1, max(_THRESHOLD_RATE, 20 / recipe.steps)),
        )
        with torch.random.fork_rng([]):  # on the CPU, so that every device starts alike
            torch.default_generator.manual_seed(seed % 2**63)
            self.sae = BatchTopKTrainingSAE(config).to(device)
        settings = SAETrainerConfig(
            total_training_samples=recipe.cap_tokens,
            train_batch_size_samples=recipe.batch_tokens,
            lr=recipe.learning_rate,
            lr_end=recipe.learning_rate / 10,
            lr_scheduler_name="cosineannealing",
            lr_warm_up_steps=recipe.warmup,
            adam_beta2=recipe.adam_beta2,
            dead_feature_window=recipe.dead_steps,
            autocast=recipe.autocast,
            device=str(device),
        )
        self.trainer = SAETrainer(settings, self.sae, data_provider=iter(()))

    @property
    def tokens(self) -> int:
        return int(self.trainer.n_training_samples)

    @property
    def scale(self) -> float:
        """By which activations are multiplied, so that one learning rate suits every model."""
        return float(self.trainer.activation_scaler.scaling_factor)

    def step(self, batch: Tensor) -> None:
        """The first batch also sets the scale, to a mean norm of √D, and centres the SAE."""
        if not self.tokens:
            mean_norm = float(batch.norm(dim=1).mean().clamp(min=1e-30))
            self.trainer.activation_scaler.scaling_factor = batch.shape[1] ** 0.5 / mean_norm
            self.sae.b_dec.data = self.scale * batch.mean(0)
        self.trainer.step(batch)
        self.trainer.n_training_steps += 1

    @torch.no_grad()
    def reconstruct(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The latents under the fixed threshold, and their reconstruction, in the units of x."""
        with self._thresholded():
            latents = self.sae.encode(x * self.scale)
        return latents / self.scale, self.sae.decode(latents) / self.scale

    def save(self, folder: Path) -> None:
        self.sae.save_model(folder)
        self.trainer.save_trainer_state(folder)

    def restore(self, folder: Path) -> None:
        self.sae.load_weights_from_checkpoint(folder)
        self.trainer.load_trainer_state(folder)

    def export(self, folder: Path, metadata: dict[str, Any]) -> None:
        """As a JumpReLU SAE that takes raw activations, and has decoder rows of length 1."""
        folded = copy.deepcopy(self.sae).cpu()
        folded.fold_activation_norm_scaling_factor(self.scale)
        for key, value in metadata.items():
            folded.cfg.metadata[key] = value
        folded.save_inference_model(folder)

    @contextmanager
    def _thresholded(self) -> Iterator[None]:
        batch_top_k = self.sae.activation_fn
        self.sae.activation_fn = nn.Threshold(float(self.sae.topk_threshold), 0)
        try:
            yield
        finally:
            self.sae.activation_fn = batch_top_k
