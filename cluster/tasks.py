"""Runs a function over pieces of work with Ray Data."""

import logging
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import ray
import ray.data

from chiscope.cluster.session import KEEP_FREED_MEMORY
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

    def run(batch: dict[str, Any]) -> pa.Table:
        try:
            return _as_row(function(pickle.loads(batch["work"][0])))
        except UserError as error:  # returned, since Ray would print a traceback for it
            return _as_row(error)

    rows = [{"work": pickle.dumps(piece)} for piece in work]
    pieces = ray.data.from_items(rows, override_num_blocks=len(rows))
    outcomes = pieces.map_batches(run, batch_size=None, runtime_env={"env_vars": KEEP_FREED_MEMORY})
    for block in outcomes.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
        for row in block["parts"]:
            head, *buffers = (part.as_buffer() for part in row.values)
            if isinstance(outcome := pickle.loads(head, buffers=buffers), UserError):
                raise outcome
            yield outcome


def _as_row(outcome: object) -> pa.Table:
    """A pickle with its arrays beside it, so that the driver reads them in place."""
    buffers: list[pickle.PickleBuffer] = []
    head = pickle.dumps(outcome, protocol=5, buffer_callback=buffers.append)
    pieces = [
        np.frombuffer(view, np.uint8) for view in [memoryview(head), *(b.raw() for b in buffers)]
    ]
    ends = np.cumsum([0, *map(len, pieces)])
    layout = [None, pa.py_buffer(ends), pa.py_buffer(np.concatenate(pieces))]
    parts = pa.Array.from_buffers(pa.large_binary(), len(pieces), layout)
    return pa.table({"parts": pa.LargeListArray.from_arrays([0, len(parts)], parts)})


def _quieten_ray_data() -> None:
    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    logging.getLogger("ray.data").setLevel(logging.ERROR)
