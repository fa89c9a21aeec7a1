"""Asks a model only what it has not answered yet, and asks again where an answer was no use."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from chiscope.concepts.language.answers import Attempt, Request, Topic
from chiscope.concepts.language.limits import Spending
from chiscope.concepts.language.questions import Answer, Question
from chiscope.configs.errors import UserError
from chiscope.configs.language import LanguageModel
from chiscope.store.checkpoints import find_model
from chiscope.store.hashing import fingerprint

_REJECTIONS_THAT_STOP = 8


class Backend(Protocol):
    rejection: str
    """Why the last rejected request was."""

    def __call__(
        self,
        requests: Sequence[Request],
        spending: Spending,
        store: Callable[[list[Attempt]], None],
    ) -> None:
        """Makes one attempt at each, and hands the attempts over as they arrive."""


def identity_of(settings: LanguageModel) -> str:
    """What answers are stored under. A model that moves to another endpoint keeps its own."""
    model = settings.model if settings.endpoint else find_model(settings.model).identity
    return fingerprint(model, settings.temperature, settings.per_field)


def open_requests(topic: Topic, questions: Sequence[Question], attempts: int) -> list[Request]:
    distinct = {each.key: each for each in questions if not topic.answer(each).values}
    requests = (Request(each, topic.failures(each)) for each in distinct.values())
    return [request for request in requests if request.earlier < attempts]


def ask(
    topic: Topic,
    questions: Sequence[Question],
    attempts: int,
    backend: Backend,
    spending: Spending,
    advance: Callable[[float], None] = lambda amount: None,
) -> list[Answer]:
    """A rejected request costs nothing and is not stored, so other settings can yet mend it."""
    rejected: set[int] = set()
    tried = Counter({each.key: topic.failures(each) for each in questions})

    def store(arrived: list[Attempt]) -> None:
        topic.add([each for each in arrived if each.answer.failure != "rejected"])
        for key, (values, failure), *_ in arrived:
            tried[key] += bool(failure)
            if failure == "rejected":
                rejected.add(key)
            advance(bool(values) or key in rejected or (bool(failure) and tried[key] == attempts))
        if not topic.attempts and len(rejected) >= min(_REJECTIONS_THAT_STOP, len(tried)):
            raise UserError(f"Every request is rejected. {backend.rejection}")

    while left := open_requests(topic, [q for q in questions if q.key not in rejected], attempts):
        backend(left, spending, store)
    topic.merge()
    answers = [topic.answer(question) for question in questions]
    return [each if any(each) else Answer(None, "rejected") for each in answers]
