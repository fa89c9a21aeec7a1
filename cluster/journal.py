"""Notes the driver's progress in the run folder, for `chiscope status`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace

from chiscope.cluster.progress import Advance, Progress
from chiscope.configs.errors import UserError, first_line
from chiscope.store.folder import Folder
from chiscope.store.status import ACTIVITY, Activity

_INTERVAL_SECONDS = 5
_KEPT_ERRORS = 50


class Journal(Progress):
    """Passes everything on to the user's `Progress` too."""

    def __init__(self, folder: Folder, shown: Progress, set_of: Callable[[str], str | None]):
        self.folder, self.shown, self.set_of = folder, shown, set_of
        self.activity = Activity()

    @contextmanager
    def running(self) -> Iterator[None]:
        """Spans the run, and notes how it ended."""
        self._write()
        try:
            yield
        except BaseException as error:
            self.activity.state = "failed" if isinstance(error, Exception) else "stopped"
            if isinstance(error, Exception):  # a library's message could quote a credential
                self._add(
                    first_line(error) if isinstance(error, UserError) else type(error).__name__
                )
            with suppress(UserError):  # storage may be what failed
                self._write(patience=0)
            raise
        self.activity.state = "finished"
        self._write()

    @contextmanager
    def stage(self, title: str, total: float | None = None, unit: str = "") -> Iterator[Advance]:
        stage = {"stage": title, "began": time.time(), "done": 0, "total": total or 0, "unit": unit}
        self.activity = replace(self.activity, **stage)  # type: ignore[arg-type]
        self._write()
        with self.shown.stage(title, total, unit) as show:

            def advance(amount: float) -> None:
                show(amount)
                self.activity.done += amount
                if time.time() > self.activity.updated + _INTERVAL_SECONDS:
                    self._write()

            yield advance

    def note(self, message: str) -> None:
        self.shown.note(message)

    def fault(self, message: str) -> None:
        self.shown.fault(message)
        self._add(message)
        self._write()

    def _add(self, message: str) -> None:
        self.activity.errors = [*self.activity.errors, (self.set_of(message), message)][
            -_KEPT_ERRORS:
        ]

    def _write(self, patience: float | None = None) -> None:
        self.activity.updated = time.time()
        folder = self.folder if patience is None else Folder(self.folder.url(), patience)
        folder.write_json(ACTIVITY, asdict(self.activity))
