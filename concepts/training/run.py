"""Trains one SAE on one device, from its checkpoint if it has one, and stores it."""

import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from sae_lens import SAE

from chiscope.capture.calibration import calibrate_hook
from chiscope.concepts.steering.site import Site
from chiscope.concepts.training import audit
from chiscope.concepts.training.checkpoint import State, unpack_checkpoint, write_checkpoint
from chiscope.concepts.training.contexts import split_corpus
from chiscope.concepts.training.feed import Feed, HeldOut, Source
from chiscope.concepts.training.learner import Learner
from chiscope.concepts.training.plan import CONFIG, HISTORY, META, WEIGHTS, TrainingPlan
from chiscope.concepts.training.plateau import stop_reason
from chiscope.configs.errors import UserError
from chiscope.configs.version import VERSION
from chiscope.store.folder import FORMAT, FORMAT_KEY, Folder
from chiscope.store.hashing import digest
from chiscope.store.pretrained import load_tokenizer

_REPORT_SECONDS = 2


def train(
    folder: Folder, plan: TrainingPlan, device: torch.device, checkpoint_seconds: float
) -> None:
    """Does nothing if the SAE is stored already."""
    if folder.exists(plan.trained_file(META)):
        return
    try:
        run = _Run(folder, plan, device)
        run.train(checkpoint_seconds)
        run.store()
    except torch.OutOfMemoryError:
        raise UserError(
            f"Training on {plan.model.name} does not fit the GPU. Lower buffer_tokens, "
            "batch_tokens or expansion, or ask for a larger cluster.accelerator_type."
        ) from None
    folder.remove(plan.checkpoint_file)


class _Run:
    def __init__(self, folder: Folder, plan: TrainingPlan, device: torch.device) -> None:
        self.folder, self.plan, self.recipe, self.device = folder, plan, plan.recipe, device
        recipe, self.tokenizer = plan.recipe, load_tokenizer(plan.model)
        with tempfile.TemporaryDirectory() as scratch:
            if resumes := folder.exists(plan.checkpoint_file):
                self.state = unpack_checkpoint(folder, plan.checkpoint_file, Path(scratch))
            else:
                self.state = self._first_state()
            calibration = self.state.calibration
            self.learner = Learner(recipe, calibration.dimensions, digest(plan.seed), device)
            if resumes:
                self.learner.restore(Path(scratch))
        self.checkpointed = self.learner.tokens
        self.split = split_corpus(folder, plan, calibration.mode)
        self.source = Source(plan.model, calibration, recipe.sink_ratio, device)
        self.held_out = HeldOut(self.source, self.split.validation, recipe.batch_tokens)

    def train(self, checkpoint_seconds: float) -> None:
        recipe, learner, state = self.recipe, self.learner, self.state
        sizes = (recipe.batch_tokens, recipe.buffer_tokens)
        feed = Feed(self.source, self.split.training, *sizes, self.plan.seed)
        feed.fill, feed.served = state.fill, state.served
        saved = reported = time.monotonic()
        stops = stop_reason(state.history, recipe)
        while not stops:
            learner.step(next(feed))
            at_cap = learner.tokens == recipe.steps * recipe.batch_tokens
            if measures := at_cap or learner.tokens % recipe.validate_every < recipe.batch_tokens:
                state.history.append(
                    audit.measure(learner.reconstruct, self.held_out, learner.tokens)
                )
                stops = stop_reason(state.history, recipe)
            if saves := bool(stops) or time.monotonic() - saved >= checkpoint_seconds:
                current = replace(state, fill=feed.fill, served=feed.served)
                write_checkpoint(self.folder, self.plan.checkpoint_file, learner, current)
                saved, self.checkpointed = time.monotonic(), learner.tokens
            if saves or measures or time.monotonic() - reported >= _REPORT_SECONDS:
                self._report()
                reported = time.monotonic()

    def store(self) -> None:
        """The figures in the audit are those of the exported files, as SAELens loads them."""
        plan, recipe, history = self.plan, self.recipe, self.state.history
        with tempfile.TemporaryDirectory() as scratch:
            self.learner.export(Path(scratch), self._metadata())
            sae = SAE.load_from_disk(scratch).to(self.device)
            export = audit.verify(sae, self.learner.reconstruct, self.held_out, recipe.loss_tokens)
            fit = audit.measure(audit.reconstructor(sae), self.held_out, self.learner.tokens)
            loss = self._losses(sae)
            for name in (WEIGHTS, CONFIG):
                self.folder.write(plan.trained_file(name), Path(scratch, name).read_bytes())
        curve = [each._asdict() for each in history]
        self.folder.write_json(plan.trained_file(HISTORY), {"history": curve})
        calibration = self.state.calibration
        meta = {
            "stop_reason": stop_reason(history, recipe),
            **fit._asdict(),
            "epochs": fit.tokens / self.split.training.tokens,
            "latents": sae.cfg.d_sae,
            "loss": loss._asdict(),
            "export": export._asdict(),
            "corpus": self.split.facts,
            "model": {"name": plan.model.name, "revision": plan.model.revision},
            "precision": {"dtype": calibration.mode.dtype, "error": calibration.error},
            "settings": recipe.model_dump() | {"max_tokens": plan.max_tokens, "seed": plan.seed},
            "fingerprint": plan.fingerprint,
            "version": VERSION,
        }
        self.folder.write_json(plan.trained_file(META), meta)

    def _first_state(self) -> State:
        recipe, bos = self.recipe, self.recipe.prepend_bos
        if bos is None:
            bos = self.tokenizer.encode("a")[0] == self.tokenizer.bos_token_id
        settings = (str(recipe.hook), recipe.context, bos, recipe.precision, self.device)
        return State(calibrate_hook(self.plan.model, *settings))

    def _report(self) -> None:
        history = [each._asdict() for each in self.state.history]
        progress = {"tokens": self.learner.tokens, "checkpointed": self.checkpointed}
        self.folder.write_json(self.plan.progress_file, progress | {"history": history})

    def _metadata(self) -> dict[str, Any]:
        """What SAELens and a study read: the model, the hook and how text was fed."""
        model, calibration = self.plan.model, self.state.calibration
        is_lens = "hook_" in calibration.hook
        is_pinned = "@" in str(self.recipe.model)
        return {
            "model_name": model.name,
            "model_revision": model.revision if is_pinned else None,
            "model_class_name": "TransformerBridge" if is_lens else "AutoModelForCausalLM",
            "hook_name": calibration.hook,
            "context_size": calibration.mode.max_tokens,
            "prepend_bos": calibration.mode.prepend_bos,
            "l0": self.state.history[-1].l0,
            "chiscope_training": self.plan.fingerprint,
            FORMAT_KEY: FORMAT,
        }

    def _losses(self, sae: Any) -> audit.Losses:
        """Loads the whole model, in the place of all that training held."""
        del self.source, self.held_out, self.learner
        ratio = self.recipe.sink_ratio
        source = Source(self.plan.model, self.state.calibration, ratio, self.device, whole=True)
        site = Site(source.forward.model, self.tokenizer, sae, sink_ratio=ratio, check_fit=False)
        return audit.losses(source, site, self.split.validation.first(self.recipe.loss_tokens))
