"""What holds requests back: the budget, and an endpoint's rate limits. Both are thread-safe."""

import math
import threading
import time

import numpy as np

from chiscope.concepts.language.answers import Cost
from chiscope.configs.errors import UserError
from chiscope.configs.language import Budget, LanguageModel


class BudgetSpent(UserError):
    """The next request could pass the budget."""


class Spending:
    """A request reserves the most that it can cost, so the budget is never passed."""

    def __init__(self, budget: Budget, spent: Cost) -> None:
        self._limit = np.array([budget.requests or math.inf, budget.tokens or math.inf])
        self._spent, self._reserved = np.array(spent), np.zeros(2, int)
        self._changed = threading.Condition()

    def fits(self, most: Cost) -> bool:
        return bool((self._spent + self._reserved + most <= self._limit).all())

    def reserve(self, most: Cost) -> None:
        """Waits while requests under way may yet leave enough."""
        with self._changed:
            self._changed.wait_for(lambda: self.fits(most) or not self._reserved.any())
            if not self.fits(most):
                raise BudgetSpent(
                    f"The next request could pass the budget: {self._spent[0]:,} requests and "
                    f"{self._spent[1]:,} tokens are spent. Every answer is stored. To go on, "
                    "raise `budget` and run again."
                )
            self._reserved += most

    def settle(self, most: Cost, actual: Cost) -> None:
        with self._changed:
            self._reserved -= most
            self._spent += actual
            self._changed.notify_all()


class Pace:
    """Spaces requests evenly, since providers also enforce a minute's limit over shorter spans."""

    def __init__(self, settings: LanguageModel) -> None:
        self._per_request = 60 / (settings.requests_per_minute or math.inf)
        self._per_token = 60 / (settings.tokens_per_minute or math.inf)
        self._next, self._lock = 0.0, threading.Lock()

    def turn(self, tokens: int) -> float:
        """Takes the next place, and returns the seconds until it."""
        with self._lock:
            now = time.monotonic()
            start = max(now, self._next)
            self._next = start + max(self._per_request, tokens * self._per_token)
        return start - now

    def correct(self, more_tokens: int) -> None:
        """For a request that took more tokens than its estimate."""
        with self._lock:
            self._next += max(more_tokens, 0) * self._per_token

    def pause(self, seconds: float) -> None:
        """Holds back every request that has no place yet."""
        with self._lock:
            self._next = max(self._next, time.monotonic() + seconds)
