"""Runs a study from wherever it stands. Ray starts only if there is work for it."""

from collections import defaultdict
from contextlib import ExitStack
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa

from chiscope.capture.settings import MAX_ERROR
from chiscope.cluster.plan import Plan
from chiscope.cluster.progress import Progress
from chiscope.cluster.provenance import manifest_of, provenance_tables
from chiscope.cluster.session import ray_session
from chiscope.configs.study import Study
from chiscope.report.page import write_report
from chiscope.store import Run
from chiscope.store.folder import DamagedFile
from chiscope.store.output import Output
from chiscope.store.results import REPORT, describe_anew, is_published, publish

if TYPE_CHECKING:
    from chiscope.cluster.stages import Stages

_REMADE = ("surveys/", "texts/", "records/", "nll/", "sums/")


def run_study(study: Study, progress: Progress | None = None) -> Run:
    """Computes what is not stored yet, publishes the tables and writes the report."""
    plan = Plan(study)
    for corpus in plan.inputs.corpora.values():
        corpus.peek()
    with ExitStack() as stack:
        runner = _Runner(plan, progress or Progress(), stack)
        is_new = runner.run_and_repair()
    run = Run(study.output)
    if is_new or not run.folder.exists(REPORT):
        write_report(run)
    return run


class _Runner:
    def __init__(self, plan: Plan, progress: Progress, stack: ExitStack) -> None:
        self.plan, self.progress, self.stack = plan, progress, stack
        self.output = Output.claim(plan.folder)

    @cached_property
    def stages(self) -> "Stages":
        self.stack.enter_context(ray_session())
        from chiscope.cluster.stages import Stages  # it imports Ray, which the session sets up

        stages = Stages(self.plan, self.output, self.progress)
        self.stack.callback(stages.pool.release)
        return stages

    def run_and_repair(self) -> bool:
        """Whether the report is out of date. A damaged file is made again, once."""
        repaired = set()
        while True:
            try:
                self._calibrate()
                self._get_texts()
                for plan, jobs in self.plan.uncaptured():
                    self.stages.capture(plan, jobs)
                self.plan.refresh()
                return self._publish()
            except DamagedFile as damaged:
                if damaged.name in repaired or not damaged.name.startswith(_REMADE):
                    raise
                self.progress.note(f"{damaged} It is being made again.")
                repaired.add(damaged.name)
                self.plan.folder.remove(damaged.name)
                self.plan.refresh()

    def _calibrate(self) -> None:
        plan = self.plan
        if requests := plan.uncalibrated():
            self.stages.calibrate(requests)
            plan.refresh()
        for name, dictionary in plan.dictionaries().items():
            calibration, mode = dictionary.calibration, dictionary.calibration.mode
            if plan.study.check_fit:
                calibration.check_fit(dictionary.sae, plan.inputs.model)
            self.progress.note(
                f"{name}: explained variance {calibration.explained_variance:.2f}, L0 "
                f"{calibration.l0:.0f}; {mode.precision}, {mode.max_tokens:,} tokens, "
                f"{mode.layout}, {'fast encoder' if calibration.fast_encoder else 'plain sae.encode'}."
            )
            if calibration.error > MAX_ERROR:
                self.progress.note(
                    f"In {mode.dtype}, activations are {calibration.error:.0%} off float32's. "
                    "precision=auto would avoid that."
                )

    def _get_texts(self) -> None:
        plan = self.plan
        while streams := plan.unsurveyed():
            self.stages.survey(streams)
            plan.refresh()
        for name, corpus in plan.inputs.corpora.items():
            for note in corpus.notes(plan.pieces(name)):
                self.progress.note(f"{name}: {note}")
        if unread := plan.unread():
            self.stages.draw(unread)
        for name in plan.inputs.generators:
            if shards := plan.unsampled(name):
                self.stages.sample(name, shards)
        plan.refresh()

    def _publish(self) -> bool:
        manifest = manifest_of(self.plan)
        if is_published(self.plan.folder, manifest.version):
            return describe_anew(self.plan.folder, manifest)
        parts = defaultdict(list)
        for name, dictionary in manifest.dictionaries.items():
            tables = self.stages.analyse(dictionary) | provenance_tables(self.plan, name)
            for title, table in tables.items():
                names = pa.repeat(pa.scalar(name), len(table))
                parts[title].append(table.add_column(0, "dictionary", names))
        publish(
            self.plan.folder,
            manifest,
            {title: pa.concat_tables(own) for title, own in parts.items()},
        )
        return True
