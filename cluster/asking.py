"""A job's language model: an endpoint that the driver calls, or replicas on the cluster."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from chiscope.cluster.job import Job
from chiscope.concepts.language.answers import Attempt, Cost, Request, Topic, spent
from chiscope.concepts.language.apis import key_for
from chiscope.concepts.language.asking import Backend, ask, identity_of, open_requests
from chiscope.concepts.language.chat import most_prompt_tokens, room_for
from chiscope.concepts.language.endpoint import Endpoint
from chiscope.concepts.language.limits import Spending
from chiscope.concepts.language.questions import Answer, Question
from chiscope.configs.language import Budget, LanguageModel
from chiscope.store.checkpoints import ModelRef, find_model

if TYPE_CHECKING:
    from chiscope.cluster.worker import Seat

_BATCH_ON_GPU, _BATCH_ON_CPU = 1024, 32


class Asker:
    """An `Ask`. Making one checks the model's name or key, so make it before any long work."""

    def __init__(self, job: Job, settings: LanguageModel, budget: Budget) -> None:
        self.job, self.settings, self.budget = job, settings, budget
        self.identity = identity_of(settings)
        if settings.endpoint:
            key_for(settings)

    def __call__(self, name: str, questions: Sequence[Question]) -> list[Answer]:
        folder, progress, attempts = self.job.folder, self.job.progress, self.settings.attempts
        topic = Topic(folder, self.identity, name)
        if not (left := open_requests(topic, questions, attempts)):
            return [topic.answer(question) for question in questions]
        has_limit = self.budget.requests or self.budget.tokens
        spending = Spending(self.budget, spent(folder) if has_limit else Cost())
        with progress.stage(f"Asking for {name}", len(left), "questions") as advance:
            answers = ask(topic, questions, attempts, self._backend, spending, advance)
        if failures := Counter(answer.failure for answer in answers if answer.failure):
            counts = ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in failures.items())
            reason = f" {self._backend.rejection}" if "rejected" in failures else ""
            failed = (q.key for q, answer in zip(questions, answers, strict=True) if answer.failure)
            if said := [
                each.reply for key in failed for each in topic.attempts.get(key, ()) if each.reply
            ]:
                reason += f" One was {said[0][:160]!r}. If many fail, the model may be too small."
            progress.note(f"{name}: of {len(questions):,} answers, {counts}.{reason}")
        return answers

    @cached_property
    def _backend(self) -> Backend:
        return (
            Endpoint(self.settings)
            if self.settings.endpoint
            else _Replicas(self.job, self.settings)
        )


@dataclass(frozen=True)
class _Answering:
    settings: LanguageModel
    model: ModelRef
    gpus: int
    stays_loaded = True

    def open(self, seat: "Seat") -> Callable[[Sequence[Request]], tuple[list[Attempt], str]]:
        from chiscope.concepts.language.local import LocalModel

        model = LocalModel(self.settings, self.model, seat.device(), self.gpus)
        return lambda requests: (model(requests), model.engine.name)


class _Replicas:
    rejection = "The prompts are longer than `context`, or than the model's own."

    def __init__(self, job: Job, settings: LanguageModel) -> None:
        machines, self.pool = job.compute.machines, job.compute.pool
        gpus = machines.generator_gpus
        self.workload = _Answering(settings, find_model(settings.model), gpus)
        self.shape = machines.shape(gpus)
        self.batch = _BATCH_ON_GPU if machines.use_gpus else _BATCH_ON_CPU

    def __call__(
        self,
        requests: Sequence[Request],
        spending: Spending,
        store: Callable[[list[Attempt]], None],
    ) -> None:
        """Takes as many as are sure to fit the budget. The caller comes back with the rest."""
        most, taken = Cost(), 0
        for request in requests:
            tokens = most.tokens + most_prompt_tokens(request.question) + room_for(*request)
            if taken and not spending.fits(Cost(taken + 1, tokens)):
                break
            most, taken = Cost(taken + 1, tokens), taken + 1
        spending.reserve(most)
        batches = [requests[i : min(i + self.batch, taken)] for i in range(0, taken, self.batch)]
        done = self.pool.map(self.workload, self.shape, batches, lambda _: "A batch of questions")
        for _, (attempts, engine) in done:
            if engine.startswith("vllm"):
                self.pool.reserve_for(self.workload)
            store(attempts)
            spending.settle(Cost(), Cost(len(attempts), sum(each.tokens for each in attempts)))
        spending.settle(most, Cost())
