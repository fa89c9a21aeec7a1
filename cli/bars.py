"""Progress bars on a terminal, and a line now and then in a log."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta

import rich.progress
from rich.text import Text

from chiscope.cli.console import errors
from chiscope.cli.overview import print_outlook
from chiscope.cluster.outlook import Outlook
from chiscope.cluster.progress import Advance, Progress

_LOG_SECONDS = 20


class Bars(Progress):
    @contextmanager
    def stage(self, title: str, total: float | None = None, unit: str = "") -> Iterator[Advance]:
        name = rich.progress.TextColumn("{task.description:<18}", markup=False)
        columns = (rich.progress.SpinnerColumn(), name, rich.progress.BarColumn(24), _Figures())
        live = errors.is_terminal
        with rich.progress.Progress(
            *columns, console=errors, disable=not live, transient=True
        ) as bar:
            task = bar.add_task(title, total=total, unit=unit, rate=None, at=0)
            logged = time.monotonic()

            def advance(amount: float) -> None:
                nonlocal logged
                state = bar.tasks[0]
                elapsed = max(state.elapsed or 0, 1e-9)
                bar.update(
                    task, advance=amount, rate=(state.completed + amount) / elapsed, at=elapsed
                )
                if not live and not state.finished and time.monotonic() - logged > _LOG_SECONDS:
                    logged = time.monotonic()
                    self.note(f"{title}: {_figures(state)}")

            if not live:
                self.note(f"{title}...")
            yield advance
            self.note(f"{title}: {_figures(bar.tasks[0], done=True)}")

    def planned(self, sets: Mapping[str, Outlook]) -> None:
        print_outlook(sets, errors)

    def note(self, message: str) -> None:
        errors.print(message)


class _Figures(rich.progress.ProgressColumn):
    def render(self, task: rich.progress.Task) -> Text:
        return Text(_figures(task))


def _figures(task: rich.progress.Task, done: bool = False) -> str:
    """Such as `512/2,000 documents, 31.4/s, 0:00:47 left`."""
    unit, rate, elapsed = task.fields["unit"], task.fields["rate"], task.elapsed or 0
    speed = f"{rate:,.0f}/s" if rate and rate >= 100 else f"{rate or 0:.3g}/s"
    if done:
        if task.completed == 1:
            return f"1 {unit.removesuffix('s')} in {_clock(elapsed)}"
        return f"{task.completed:,.0f} {unit} in {_clock(elapsed)} ({speed})"
    if not rate or not task.total:
        return f"{task.completed:,.0f}/{task.total or 0:,.0f} {unit}, {_clock(elapsed)}"
    left = (task.total - task.completed) / rate - (elapsed - task.fields["at"])
    return f"{task.completed:,.0f}/{task.total:,.0f} {unit}, {speed}, {_clock(max(left, 0))} left"


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))
