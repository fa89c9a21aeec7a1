"""Runs `chiscope train-sae`: reads the corpus once, and gives each SAE an actor of its own."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from tokenizers import Tokenizer

from chiscope.cluster.job import Job
from chiscope.cluster.progress import Advance, Progress
from chiscope.cluster.repair import repairing
from chiscope.concepts.training.plan import CHECKPOINTS, META, TRAINED, TrainingPlan
from chiscope.concepts.training.publishing import check_place, publish
from chiscope.configs.errors import UserError
from chiscope.configs.training import Training
from chiscope.store.checkpoints import ModelRef, find_model
from chiscope.store.folder import Folder
from chiscope.store.output import ENTRIES, Output

if TYPE_CHECKING:
    from chiscope.cluster.worker import Seat

_OWN = (f"{CHECKPOINTS}/", f"{TRAINED}/")
_CHARACTERS_PER_TOKEN = 8
_WATCH_SECONDS = 1


class Trained(NamedTuple):
    url: str
    """The SAELens folder."""
    meta: dict[str, Any]
    """Its `train_meta.json`."""


@dataclass(frozen=True)
class Train:
    output: Output
    checkpoint_seconds: float

    def open(self, seat: "Seat") -> Callable[[TrainingPlan], None]:
        from chiscope.concepts.training.run import train

        folder, device = self.output.open(), seat.device()
        return lambda plan: train(folder, plan, device, self.checkpoint_seconds)


def train_saes(settings: Training, progress: Progress | None = None) -> dict[str, Trained]:
    """Trains the SAEs that are not stored yet, or resumes them."""
    recipes = settings.recipes()
    for name in recipes:
        if name.lower() in {entry.rstrip("/") for entry in (*ENTRIES, *_OWN)}:
            raise UserError(f"saes: the name {name!r} is taken by a part of the output folder.")
    models = {name: find_model(str(recipe.model)) for name, recipe in recipes.items()}
    entries = (*_OWN, *(f"{name}/" for name in recipes))
    job = Job(settings.output, settings.cluster, progress, entries, "train-sae")
    characters = max(1 << 16, _CHARACTERS_PER_TOKEN * settings.max_tokens)
    draws = job.find({"corpus": settings.corpus}, settings.seed, characters)
    with job:
        for name in recipes:
            check_place(job.folder, name)
        tokenizer = partial(_tokenizer, next(iter(models.values())))
        read = job.read(draws, tokenizer)
        texts = tuple((each.shard, each.documents) for each in read["corpus"])
        plans = {
            name: TrainingPlan(models[name], recipe, texts, settings.max_tokens, settings.seed)
            for name, recipe in recipes.items()
        }
        repairing(job, lambda: _train(job, plans, 60 * settings.checkpoint_minutes), CHECKPOINTS)
    folder = job.folder
    return {name: Trained(folder.url(name), folder.read_json(f"{name}/{META}")) for name in plans}


def _tokenizer(model: ModelRef) -> Tokenizer:
    from chiscope.store.pretrained import load_tokenizer

    tokenizer: Tokenizer = load_tokenizer(model).backend_tokenizer
    return tokenizer


def _publish_finished(folder: Folder, plans: Mapping[str, TrainingPlan]) -> dict[str, TrainingPlan]:
    """Returns the rest. Of SAEs that differ only by name, one is trained."""
    left = {}
    for name, plan in plans.items():
        if folder.exists(plan.trained_file(META)):
            publish(folder, plan, name)
        else:
            left[plan.fingerprint] = name
    return {name: plans[name] for name in left.values()}


def _train(job: Job, plans: dict[str, TrainingPlan], seconds: float) -> None:
    if not (left := _publish_finished(job.folder, plans)):
        return
    shape = replace(job.compute.machines.shape(job.settings.gpus_per_actor), in_flight=1)
    names = {plan.fingerprint: f"Training {name}" for name, plan in left.items()}
    watch = _Watch(job, left)
    results = job.compute.pool.map(
        Train(job.output, seconds),
        shape,
        list(left.values()),
        lambda p: names[p.fingerprint],
        reached=watch.checkpointed,
    )
    with job.progress.stage("Training", watch.total, "tokens") as advance, watch.running(advance):
        for done, _ in results:  # each SAE can be used as soon as it is done
            for name, plan in plans.items():
                if plan.fingerprint == done.fingerprint:
                    publish(job.folder, plan, name)
    for plan in left.values():
        job.folder.remove(plan.progress_file)


class _Watch:
    """Shows the actors' progress, which they leave in storage: a job says nothing until it ends."""

    def __init__(self, job: Job, plans: Mapping[str, TrainingPlan]) -> None:
        self.job, self.plans = job, plans
        self.tokens, self.measured = dict.fromkeys(plans, 0), dict.fromkeys(plans, 0)
        for name, plan in plans.items():
            if job.folder.exists(plan.checkpoint_file) and (said := self._read(plan)):
                self.tokens[name] = self.measured[name] = at = said["checkpointed"]
                job.progress.note(f"{name} resumes from its checkpoint at {at:,} tokens.")
                history = [each for each in said["history"] if each["tokens"] <= at]
                job.folder.write_json(plan.progress_file, said | {"tokens": at, "history": history})
            else:
                job.folder.remove(plan.progress_file)
        caps = sum(plan.recipe.steps * plan.recipe.batch_tokens for plan in plans.values())
        self.total = caps - sum(self.tokens.values())

    def checkpointed(self, plan: TrainingPlan) -> int:
        return int((self._read(plan) or {}).get("checkpointed", 0))

    @contextmanager
    def running(self, advance: Advance) -> Iterator[None]:
        ended = threading.Event()

        def follow() -> None:
            while not ended.wait(_WATCH_SECONDS):
                self._look(advance)
            self._look(advance)

        thread = threading.Thread(target=follow, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    def _look(self, advance: Advance) -> None:
        for name, plan in self.plans.items():
            if not (said := self._read(plan)) or said["tokens"] <= self.tokens[name]:
                continue
            with suppress(UserError):  # the journal is in storage too
                advance(said["tokens"] - self.tokens[name])
            self.tokens[name] = said["tokens"]
            for each in (each for each in said["history"] if each["tokens"] > self.measured[name]):
                self.measured[name] = each["tokens"]
                self.job.progress.note(
                    f"{name} at {each['tokens']:,} tokens: explained variance "
                    f"{each['explained_variance']:.4f}, L0 {each['l0']:.1f}, "
                    f"{each['dead_latents']:,} dead"
                )

    def _read(self, plan: TrainingPlan) -> dict[str, Any] | None:
        with suppress(UserError):  # it is not there yet, or storage is out for now
            return Folder(self.job.folder.url(), patience=0).read_json(plan.progress_file)
        return None
