"""The actor that holds a model. It outlives a stage, so that its imports are paid for once."""

import gc
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from chiscope.cluster.machines import Shape
from chiscope.configs.errors import UserError

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Seat:
    """What an actor was given."""

    shape: Shape

    def device(self) -> "torch.device":
        import torch

        if self.shape.threads:
            torch.set_num_threads(self.shape.threads)
        elif torch.cuda.is_available():
            torch.cuda.set_per_process_memory_fraction(float(min(self.shape.resources["GPU"], 1)))
            return torch.device("cuda", 0)
        elif self.shape.needs_cuda:
            raise UserError(f"cluster.device: torch {torch.__version__} cannot use the GPU here.")
        return torch.device("cpu")


class Workload(Protocol):
    """One with `stays_loaded = True` is not opened again while it is equal to the last."""

    def open(self, seat: Seat) -> Callable[[Any], Any]:
        """Loads what it needs, and returns the function that does one job."""


class Worker:
    def __init__(self, shape: Shape) -> None:
        self.seat = Seat(shape)
        self.work: Callable[[Any], Any] | None = None
        self.workload: Workload | None = None

    def placed(self) -> None:
        pass

    def load(self, workload: Workload) -> None:
        if self.work and getattr(workload, "stays_loaded", False) and workload == self.workload:
            return
        if self.work:
            self.work = None
            gc.collect()
            if "torch" in sys.modules:
                sys.modules["torch"].cuda.empty_cache()
        self.work, self.workload = workload.open(self.seat), workload

    def run(self, job: Any) -> Any:
        assert self.work
        return self.work(job)
