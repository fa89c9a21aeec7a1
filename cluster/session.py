"""Joins a Ray cluster, or starts a private one that talks to nobody."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

_EMBEDDED = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this binds Ray to 127.0.0.1
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # or `uv run` rebuilds its environment in each worker
}

KEEP_FREED_MEMORY = {
    "ARROW_DEFAULT_MEMORY_POOL": "system",
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 29),
}
"""For workers on a CPU. Otherwise each large array is mapped anew, and they wait on page faults."""


def joins_a_cluster() -> bool:
    """True inside `ray job submit`, and wherever the user points RAY_ADDRESS at a cluster."""
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


@contextmanager
def ray_session() -> Iterator[None]:
    """Ray for the length of the block. A session that the caller started is used and left open."""
    if not joins_a_cluster():
        os.environ.update(_EMBEDDED)  # Ray reads these as it is imported
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    import ray

    if ray.is_initialized():
        yield
        return
    if joins_a_cluster():
        ray.init(logging_level=logging.ERROR, log_to_driver=False)
    else:
        # Even with no dashboard, this process would start and ask cloud metadata addresses about
        # its host. No setting turns it off.
        with (
            mock.patch("ray._private.node.Node.start_api_server"),
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level=logging.ERROR,
                log_to_driver=False,
            )
    try:
        yield
    finally:
        ray.shutdown()
