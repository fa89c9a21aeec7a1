"""Makes a damaged file again, where a job can."""

from collections.abc import Callable
from typing import TypeVar

from chiscope.cluster.job import Job
from chiscope.store.folder import DamagedFile

Result = TypeVar("Result")


def repairing(
    job: Job,
    work: Callable[[], Result],
    remade: str | tuple[str, ...],
    forget: Callable[[], None] = lambda: None,
) -> Result:
    """Deletes a damaged file whose name starts with `remade`, once, and starts the work over."""
    repaired = set()
    while True:
        try:
            return work()
        except DamagedFile as damaged:
            if damaged.name in repaired or not damaged.name.startswith(remade):
                raise
            job.progress.fault(f"{damaged} It is being made again.")
            repaired.add(damaged.name)
            job.folder.remove(damaged.name)
            forget()
