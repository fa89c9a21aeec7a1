"""Runs a study from wherever it stands. Ray starts only if there is work for it."""

from functools import cached_property
from typing import TYPE_CHECKING

from chiscope.capture.settings import MAX_ERROR, Calibration
from chiscope.cluster.job import Job
from chiscope.cluster.outlook import outlook
from chiscope.cluster.plan import Plan
from chiscope.cluster.progress import Progress
from chiscope.cluster.provenance import manifest_of, provenance_tables
from chiscope.cluster.records import Records
from chiscope.cluster.repair import repairing
from chiscope.cluster.reuse import Lender
from chiscope.configs.errors import UserError
from chiscope.configs.study import Study
from chiscope.store import Run
from chiscope.store.dictionaries import write_directions
from chiscope.store.hashing import fingerprint
from chiscope.store.marks import WINDOWS, Marker
from chiscope.store.results import (
    REPORT,
    describe_anew,
    is_published,
    joined,
    publish,
    withdraw_names,
)
from chiscope.store.status import write_layout

if TYPE_CHECKING:
    from chiscope.cluster.stages import Stages

_REMADE = ("surveys/", "texts/", "records/", "folds/", "nll/", "fits/", "sums/")


def run_study(study: Study, progress: Progress | None = None) -> Run:
    """Computes what is not stored yet, publishes the tables and writes the report."""
    plan, progress = Plan(study), progress or Progress()
    progress.planned(outlook(plan))
    with Job(study.output, study.cluster, progress, set_of=plan.set_named_in) as job:
        runner = _Runner(plan, job)
        repairing(job, runner.compute, _REMADE, plan.refresh)
        try:
            repairing(job, runner.name, WINDOWS)
        except UserError:  # the statistics stand, and deserve their report
            runner.report()
            raise
        return runner.report()


class _Runner:
    def __init__(self, plan: Plan, job: Job) -> None:
        self.plan, self.job, self.progress = plan, job, job.progress
        self.records = Records(plan)
        self.lenders = [Lender(url, plan, job.progress) for url in plan.study.reuse]
        self.namer = None
        if plan.study.naming:
            from chiscope.cluster.naming import Namer  # slow to import

            self.namer = Namer(job, plan.study.naming)

    @cached_property
    def stages(self) -> "Stages":
        compute = self.job.compute
        from chiscope.cluster.stages import Stages  # it imports Ray, which `compute` sets up

        return Stages(self.plan, compute)

    def compute(self) -> None:
        self._calibrate()
        self._survey()
        self._get_texts()
        self._capture()
        self._publish()

    def name(self) -> None:
        if self.namer:
            self.namer.run(list(self.plan.inputs.named), self._marker)
        else:
            withdraw_names(self.plan.folder)

    def report(self) -> Run:
        run = Run(self.plan.study.output)
        if not run.folder.exists(REPORT):
            from chiscope.report.page import write_report  # slow to import

            with self.progress.stage("Writing the report", 1, "pages") as advance:
                write_report(run)
                advance(1)
        return run

    def _marker(self, name: str) -> Marker:
        by_token = self.records.token_pass(name)
        folder = f"{WINDOWS}/{fingerprint(by_token.records_folder(by_token.dictionaries[0]))}"
        return Marker(folder, lambda jobs: self.stages.mark(by_token, jobs))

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
        if (own := plan.inputs.annotation) and not plan.folder.exists(own.decoder_file):
            plan.folder.write(own.tokenizer_file, own.annotator.tokenizer().to_str().encode())
            write_directions(plan.folder, own.decoder_file, own.annotator.directions())

    def _survey(self) -> None:
        plan = self.plan
        while plan.corpora.unsurveyed():
            write_layout(plan.folder, self.records.layout())
            if not any(lender.surveys() for lender in self.lenders):
                self.job.compute.survey(plan.corpora)
                plan.refresh()
        for note in plan.corpora.notes():
            self.progress.note(note)
        self.records.bind_kept_share()
        write_layout(plan.folder, self.records.layout())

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
        passes, fits = self.records.uncaptured(), self.plan.unfitted()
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
        tables = {
            name: self.stages.analyse(dictionary) | provenance_tables(self.plan, name)
            for name, dictionary in manifest.dictionaries.items()
        }
        for name, matches in self.stages.match(list(manifest.dictionaries.values())).items():
            tables[name]["matches"] = matches
        return publish(folder, manifest, joined(tables))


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
