"""Runs `chiscope steer`: ranks the concepts, and spreads the trials of edits over actors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

import pyarrow as pa

from chiscope.cluster.job import Job
from chiscope.cluster.progress import Progress
from chiscope.cluster.repair import repairing
from chiscope.concepts.steering.pairs import note_on
from chiscope.concepts.steering.plan import STEERING, SteeringPlan
from chiscope.concepts.steering.results import Design, tables_of
from chiscope.configs.steering import Edit, Steering
from chiscope.configs.version import VERSION
from chiscope.store.folder import Folder
from chiscope.store.output import Output

if TYPE_CHECKING:
    from chiscope.cluster.worker import Seat

Trial = Edit | Literal["estimates"] | None
"""The scores under an edit or under none, or the estimates for all concepts."""

_SUMMARY = f"{STEERING}/steering.json"
_FIGURES = [f"{name}.{kind}" for name in ("ablation", "response") for kind in ("png", "svg")]


class Steered(NamedTuple):
    url: str
    """The folder with the tables and figures."""
    tables: dict[str, pa.Table]


@dataclass(frozen=True)
class Try:
    output: Output
    plan: SteeringPlan
    stays_loaded: ClassVar[bool] = True

    def open(self, seat: "Seat") -> Callable[[Trial], None]:
        from chiscope.concepts.steering.experiment import Experiment

        folder, plan = self.output.open(), self.plan
        experiment = Experiment(
            plan.sae,
            plan.model,
            plan.pairs,
            prefix=plan.prefix,
            device=seat.device(),
            precision=plan.precision,
            sink_ratio=plan.sink_ratio,
            check_fit=plan.check_fit,
        )

        def work(trial: Trial) -> None:
            if isinstance(trial, str):
                table = experiment.estimates()
            else:
                table = experiment.scores(trial) if trial else experiment.scores()
            folder.write_parquet(_file(plan, trial), table, once=True)

        return work


def run_steering(settings: Steering, progress: Progress | None = None) -> Steered:
    """Runs the trials that are not stored yet, and writes the tables and figures."""
    plan = SteeringPlan.of(settings)
    with Job(settings.output, settings.cluster, progress, [f"{STEERING}/"], "steer") as job:
        if note := note_on(plan.pairs):
            job.progress.note(note)
        return repairing(job, lambda: _run(job, plan, settings), STEERING)


def _run(job: Job, plan: SteeringPlan, settings: Steering) -> Steered:
    folder = job.folder
    _try(job, plan, "Ranking", ["estimates", None], replicas=1)
    design = Design.of(settings, folder.read_parquet(plan.estimates_file))
    _try(job, plan, "Editing", design.ablations + design.additions)
    tables = tables_of(design, plan.pairs, lambda edit: folder.read_parquet(plan.trial_file(edit)))
    _publish(folder, plan, settings, tables)
    return Steered(folder.url(STEERING), tables)


def _try(
    job: Job, plan: SteeringPlan, title: str, trials: Sequence[Trial], replicas: int | None = None
) -> None:
    stored = job.folder.names(plan.estimates_file.rpartition("/")[0])
    if not (left := [trial for trial in trials if _file(plan, trial) not in stored]):
        return
    # Hooks belong to the whole model, so an actor runs one trial at a time.
    shape = replace(job.compute.machines.shape(job.settings.gpus_per_actor), in_flight=1)
    done = job.compute.pool.map(Try(job.output, plan), shape, left, _describe, replicas)
    with job.progress.stage(title, len(left), "trials") as advance:
        for _ in done:
            advance(1)


def _file(plan: SteeringPlan, trial: Trial) -> str:
    return plan.estimates_file if isinstance(trial, str) else plan.trial_file(trial)


def _describe(trial: Trial) -> str:
    return f"The trial of {trial}" if isinstance(trial, Edit) else "Ranking the concepts"


def _publish(
    folder: Folder, plan: SteeringPlan, settings: Steering, tables: dict[str, pa.Table]
) -> None:
    """The summary goes first and comes back last: where it is, all beside it is of one run."""
    from chiscope.concepts.steering.figures import figure_files

    figures = dict(figure_files(tables, settings.unit))
    for name in (_SUMMARY, *(f"{STEERING}/{name}" for name in _FIGURES)):
        folder.remove(name)
    for name, table in tables.items():
        folder.write_parquet(f"{STEERING}/{name}.parquet", table)
    for name, content in figures.items():
        folder.write(f"{STEERING}/{name}", content)
    summary = {
        "settings": settings.model_dump(mode="json", exclude={"cluster"}),
        "model": {"name": plan.model.name, "revision": plan.model.revision},
        "fingerprint": plan.fingerprint,
        "version": VERSION,
    }
    folder.write_json(_SUMMARY, summary)
