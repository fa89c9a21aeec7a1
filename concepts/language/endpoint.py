"""Sends questions to an endpoint, many at once, and rides out its faults."""

import queue
import random
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from chiscope.concepts.language.answers import Attempt, Cost, Request
from chiscope.concepts.language.apis import Anthropic, OpenAI, key_for
from chiscope.concepts.language.chat import answer_in, most_prompt_tokens, room_for, usual_tokens
from chiscope.concepts.language.limits import Pace, Spending
from chiscope.concepts.language.questions import Answer
from chiscope.configs.errors import UserError, first_line
from chiscope.configs.language import LanguageModel

FIRST_WAIT = 0.5
_LONGEST_WAIT = 60
_TRIES, _TRIES_IF_NEVER_REACHED = 12, 3
_PASSING = {408, 409, 429}
_ABOUT_ONE_REQUEST = {400, 413, 422}


class Endpoint:
    def __init__(self, settings: LanguageModel) -> None:
        self.settings, self.pace = settings, Pace(settings)
        self.api = Anthropic(settings) if settings.is_anthropic else OpenAI(settings)
        self.faults, self.rejection = 0, ""
        self._was_reached = False

    def __call__(
        self,
        requests: Sequence[Request],
        spending: Spending,
        store: Callable[[list[Attempt]], None],
    ) -> None:
        """Whatever stops it, the requests under way are waited for and stored."""
        arrived: queue.SimpleQueue[Attempt | None] = queue.SimpleQueue()
        stop, waiting = threading.Event(), iter(requests)

        def work() -> None:
            try:
                for request in waiting:
                    if not stop.is_set():
                        self._send(request, spending, arrived.put, stop)
            except BaseException:
                stop.set()
                raise
            finally:
                arrived.put(None)

        def take(at_least: int) -> int:
            """Stores all that has arrived, and returns how many threads have ended."""
            taken = [arrived.get() for _ in range(max(arrived.qsize(), at_least))]
            store([each for each in taken if each])
            return taken.count(None)

        threads = ThreadPoolExecutor(self.settings.concurrency)
        workers = [threads.submit(work) for _ in requests[: self.settings.concurrency]]
        try:
            running = len(workers)
            while running:
                running -= take(1)
        finally:
            stop.set()
            threads.shutdown()
            take(0)
        for worker in workers:
            worker.result()

    def _send(
        self,
        request: Request,
        spending: Spending,
        deliver: Callable[[Attempt], None],
        stop: threading.Event,
    ) -> None:
        question, usual = request.question, usual_tokens(request.question)
        room = room_for(*request, self.settings.thinking_room)
        most, wait = Cost(1, most_prompt_tokens(question) + room), 0.0
        for tries in range(1, _TRIES + 1):
            if stop.wait(wait) or stop.wait(self.pace.turn(usual)):
                return
            spending.reserve(most)
            attempt = None
            try:
                text, failure, tokens = self.api(question, room)
                self._was_reached = True
                answer = Answer(None, failure) if failure else answer_in(text, question)
                attempt = Attempt(question.key, answer, tokens or usual, text)
                self.pace.correct(attempt.tokens - usual)
                return
            except self.api.sdk.APIError as error:
                status = getattr(error, "status_code", None)
                if status in _ABOUT_ONE_REQUEST:
                    self.rejection = self._told(error)
                    deliver(Attempt(question.key, Answer(None, "rejected")))
                    return
                if isinstance(error, self.api.sdk.APITimeoutError):
                    attempt = Attempt(question.key, Answer(None), usual)
                wait = self._wait_after(error, status, tries)
            finally:
                spending.settle(most, Cost(1, attempt.tokens) if attempt else Cost())
                if attempt:
                    deliver(attempt)

    def _wait_after(self, error: Any, status: int | None, tries: int) -> float:
        """The seconds until the next try, if there is to be one."""
        settings = self.settings
        self._was_reached |= status is not None
        if status in (401, 403):
            raise UserError(f"{self._told(error)} Check the key in {settings.key_name}.") from None
        if status and status < 500 and status not in _PASSING:
            raise UserError(f"{self._told(error)} Check `endpoint` and `model`.") from None
        if tries >= (_TRIES if self._was_reached else _TRIES_IF_NEVER_REACHED):
            raise UserError(
                f"{self._told(error)} That was after {tries} tries. Every answer so far is stored."
            ) from None
        self.faults += 1
        wait = min(FIRST_WAIT * 2.0 ** (tries - 1), _LONGEST_WAIT) * random.uniform(0.5, 1)
        with suppress(AttributeError, KeyError, ValueError):
            wait = max(wait, min(float(error.response.headers["retry-after"]), 5 * _LONGEST_WAIT))
        if status == 429:
            self.pace.pause(wait)
        return wait

    def _told(self, error: Exception) -> str:
        """A server may quote the key that it refused, and errors are stored."""
        said = first_line(error).replace(key_for(self.settings), "…")[:400]
        return f"{self.settings.endpoint}: {said.rstrip('.')}."
