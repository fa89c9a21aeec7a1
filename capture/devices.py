"""What differs between a GPU and a CPU."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from chiscope.capture.settings import Dtype

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"


def fast_dtypes(device: torch.device) -> list[Dtype]:
    """The 16-bit types that multiply faster than float32 on a device, the safest in range first."""
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return ["bfloat16", "float16"] if native else ["float16"]
    # Without instructions for it, bfloat16 is many times slower on a CPU. float16 always is.
    return ["bfloat16"] if 1.2 * _seconds(torch.bfloat16) < _seconds(torch.float32) else []


@cache
def _seconds(dtype: torch.dtype) -> float:
    matrix = torch.ones(384, 384, dtype=dtype)
    times = []
    for _ in range(8):
        start = time.perf_counter()
        torch.nn.functional.linear(matrix, matrix)
        times.append(time.perf_counter() - start)
    return min(times)


def free_bytes(device: torch.device) -> float:
    """What this process may still allocate on a GPU. A CPU's memory is not budgeted."""
    if device.type != "cuda":
        return float("inf")
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device.index) * total
    return float(min(free, allowed - torch.cuda.memory_allocated(device)))


def fused_on_gpu(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Compiles a function whose first argument is on a GPU. On a CPU, compiling does not pay."""
    compiled = cache(lambda: torch.compile(function))

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        on_gpu = isinstance(args[0], Tensor) and args[0].is_cuda
        return (compiled() if on_gpu else function)(*args, **kwargs)

    return call


class Milestone:
    """Marks the work queued so far, so that its results can be read while later work runs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.event = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    @contextmanager
    def reached(self) -> Iterator[None]:
        """Work inside the block waits for the milestone, and for nothing queued after it."""
        if self.event is None:
            yield
            return
        stream = _side_stream(self.device)
        stream.wait_event(self.event)
        with torch.cuda.stream(stream):
            yield
        stream.synchronize()  # before the main stream may reuse the memory that was read


@cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device, priority=-1)
