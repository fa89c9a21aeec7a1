"""Runs a function over pieces of work with Ray Data."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import ray
import ray.data

from chiscope.configs.errors import UserError

Work = TypeVar("Work")
Result = TypeVar("Result")


def cpu_count() -> int:
    return max(1, int(ray.cluster_resources().get("CPU", 0)))


def map_tasks(function: Callable[[Work], Result], work: Sequence[Work]) -> Iterator[Result]:
    """Yields `function` of each piece as it is done, in any order. Each piece is one task."""
    if not work:
        return
    _quieten_ray_data()

    def run(batch: dict[str, Any]) -> dict[str, Any]:
        outcome: Result | UserError
        try:
            outcome = function(pickle.loads(batch["work"][0]))
        except UserError as error:  # returned, since Ray would print a traceback for it
            outcome = error
        return {"outcome": np.frombuffer(pickle.dumps(outcome), np.uint8)[None]}

    rows = [{"work": pickle.dumps(piece)} for piece in work]
    pieces = ray.data.from_items(rows, override_num_blocks=len(rows))
    outcomes = pieces.map_batches(run, batch_size=None)
    for batch in outcomes.iter_batches(batch_size=None, prefetch_batches=0):
        for row in batch["outcome"]:
            outcome = pickle.loads(row)
            if isinstance(outcome, UserError):
                raise outcome
            yield outcome


def _quieten_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
