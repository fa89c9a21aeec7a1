"""Runs a study from wherever it stands. Ray starts only if there is work for it."""

from collections import defaultdict
from functools import cached_property
from typing import TYPE_CHECKING

import pyarrow as pa

from chiscope.capture.settings import MAX_ERROR, Calibration
from chiscope.cluster.job import Job
from chiscope.cluster.outlook import outlook
from chiscope.cluster.plan import Plan
from chiscope.cluster.progress import Progress
from chiscope.cluster.provenance import manifest_of, provenance_tables
from chiscope.cluster.reuse import Lender
from chiscope.configs.study import Study
from chiscope.store import Run
from chiscope.store.folder import DamagedFile
from chiscope.store.results import REPORT, describe_anew, is_published, publish
from chiscope.store.status import write_layout

if TYPE_CHECKING:
    from chiscope.cluster.stages import Stages

_REMADE = ("surveys/", "texts/", "records/", "folds/", "nll/", "fits/", "sums/")


def run_study(study: Study, progress: Progress | None = None) -> Run:
    """Computes what is not stored yet, publishes the tables and writes the report."""
    plan, progress = Plan(study), progress or Progress()
    progress.planned(outlook(plan))
    with Job(study.output, study.cluster, progress, set_of=plan.set_named_in) as job:
        _Runner(plan, job).run_and_repair()
        run = Run(study.output)
        if not run.folder.exists(REPORT):
            from chiscope.report.page import write_report  # slow to import

            with job.progress.stage("Writing the report", 1, "pages") as advance:
                write_report(run)
                advance(1)
    return run


class _Runner:
    def __init__(self, plan: Plan, job: Job) -> None:
        self.plan, self.job, self.progress = plan, job, job.progress
        self.lenders = [Lender(url, plan, job.progress) for url in plan.study.reuse]

    @cached_property
    def stages(self) -> "Stages":
        compute = self.job.compute
        from chiscope.cluster.stages import Stages  # it imports Ray, which `compute` sets up

        return Stages(self.plan, compute)

    def run_and_repair(self) -> None:
        """A damaged file is made again, once."""
        repaired = set()
        while True:
            try:
                self._calibrate()
                self._survey()
                self._get_texts()
                self._capture()
                return self._publish()
            except DamagedFile as damaged:
                if damaged.name in repaired or not damaged.name.startswith(_REMADE):
                    raise
                self.progress.fault(f"{damaged} It is being made again.")
                repaired.add(damaged.name)
                self.plan.folder.remove(damaged.name)
                self.plan.refresh()

    def _calibrate(self) -> None:
        plan = self.plan
        for lender in self.lenders:
            lender.calibrations()
        if requests := plan.uncalibrated():
            self.stages.calibrate(requests)
            plan.refresh()
        for name, dictionary in plan.dictionaries().items():
            if plan.study.check_fit:
                dictionary.calibration.check_fit(dictionary.sae, plan.inputs.model)
            self.progress.note(f"{name}: {_described(dictionary.calibration)}")

    def _survey(self) -> None:
        plan = self.plan
        while plan.corpora.unsurveyed():
            write_layout(plan.folder, plan.layout())
            if not any(lender.surveys() for lender in self.lenders):
                self.job.compute.survey(plan.corpora)
                plan.refresh()
        for note in plan.corpora.notes():
            self.progress.note(note)
        plan.bind_kept_share()
        write_layout(plan.folder, plan.layout())

    def _get_texts(self) -> None:
        plan = self.plan
        if orphans := plan.orphans():
            for name in orphans:
                plan.folder.remove(name)
            plan.refresh()
        for lender in self.lenders:
            lender.texts()
        if plan.corpora.unread():
            self.job.compute.draw(plan.corpora)
            plan.refresh()
        for name in plan.inputs.generators:
            if shards := plan.unsampled(name):
                self.stages.sample(name, shards)
                plan.refresh()

    def _capture(self) -> None:
        for lender in self.lenders:
            lender.records()
        passes, fits = self.plan.uncaptured(), self.plan.unfitted()
        for each, jobs in passes:
            self.stages.capture(each, jobs)
        if fits:
            self.stages.fit(fits)
        if passes or fits:
            self.plan.refresh()

    def _publish(self) -> None:
        folder, manifest = self.plan.folder, manifest_of(self.plan)
        if is_published(folder, manifest.version):
            return describe_anew(folder, manifest)
        parts = defaultdict(list)
        for name, dictionary in manifest.dictionaries.items():
            tables = self.stages.analyse(dictionary) | provenance_tables(self.plan, name)
            for title, table in tables.items():
                names = pa.repeat(pa.scalar(name), len(table))
                parts[title].append(table.add_column(0, "dictionary", names))
        return publish(folder, manifest, {t: pa.concat_tables(own) for t, own in parts.items()})


def _described(calibration: Calibration) -> str:
    mode = calibration.mode
    encoder = "fast encoder" if calibration.fast_encoder else "plain sae.encode"
    text = (
        f"explained variance {calibration.explained_variance:.2f}, L0 {calibration.l0:.0f}; "
        f"{mode.precision}, {mode.max_tokens:,} tokens, {mode.layout}, {encoder}."
    )
    if calibration.error > MAX_ERROR:
        text += f" Activations are {calibration.error:.0%} off float32's: use precision=auto."
    return text
