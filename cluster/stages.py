"""The stages of a study that need Ray. Each does what the plan says is left."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from chiscope.analysis.matches import match_tables
from chiscope.analysis.passes import Workers
from chiscope.analysis.study import analyse
from chiscope.capture.settings import CaptureJob, DoesNotFit, FitJob, Pass, Request
from chiscope.cluster.compute import Compute
from chiscope.cluster.plan import Plan
from chiscope.cluster.tasks import cpu_count, map_tasks
from chiscope.cluster.workloads import (
    Annotate,
    Calibrate,
    Capture,
    MeasureFit,
    Sample,
    continue_truly,
    decode_imported,
)
from chiscope.concepts.atlas.records import Annotation
from chiscope.rollouts.settings import Prompted
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.marks import MarkJob
from chiscope.store.shards import Shard

Job = TypeVar("Job")

_SHARDS_PER_DECODING = 16
"""A task first loads a tokenizer, which takes longer than one shard does."""


class Stages:
    def __init__(self, plan: Plan, compute: Compute) -> None:
        self.plan, self.compute, self.settings = plan, compute, plan.study.cluster
        self.output, self.progress = compute.output, compute.progress
        self.machines, self.pool = compute.machines, compute.pool

    def calibrate(self, requests: Sequence[Request]) -> None:
        shape = self.machines.shape(self.settings.gpus_per_actor)
        with self.progress.stage("Calibrating", len(requests), "SAEs") as advance:
            for _ in self.pool.map(Calibrate(self.output), shape, requests, lambda r: r.sae.name):
                advance(1)

    def sample(self, name: str, shards: Sequence[Shard]) -> None:
        """Makes the texts of a set that is decoded from a model's tokens."""
        plan = self.plan
        if name in plan.inputs.imported:
            sources = (source for source, _ in plan.inputs.imported[name])
            own = ((s, s.stream) for s in sources)
            tasks = [(s, [each for each in shards if each.stream == stream]) for s, stream in own]
            work = partial(decode_imported, self.output)
            self._decode(name, shards, work, [task for task in tasks if task[1]])
        elif plan.sampled_set(name) != name:
            jobs, step = plan.with_prompts(name, shards), _SHARDS_PER_DECODING
            groups = [jobs[i : i + step] for i in range(0, len(jobs), step)]
            self._decode(
                name, shards, partial(continue_truly, self.output, plan.rollouts(name)), groups
            )
        else:
            self._generate(name, shards)

    def _decode(
        self, name: str, shards: Sequence[Shard], work: Callable[[Any], int], tasks: Sequence[Any]
    ) -> None:
        with self.progress.stage(f"Decoding {name}", sum(map(len, shards)), "documents") as advance:
            for documents in self.compute.on_cpus(work, tasks):
                advance(documents)

    def _generate(self, name: str, shards: Sequence[Shard]) -> None:
        rollouts = self.plan.rollouts(name)
        choice = "transformers" if rollouts.steering else self.plan.study.engine
        gpus = 1 if rollouts.steering else self.machines.generator_gpus
        workload = Sample(self.output, rollouts, choice, gpus)
        jobs, shape = self.plan.with_prompts(name, shards), self.machines.shape(gpus)
        engines = set()
        with self.progress.stage(f"Sampling {name}", sum(map(len, shards)), "rollouts") as advance:
            for job, engine in self.pool.map(workload, shape, jobs, partial(_rollouts, name)):
                engines.add(engine.split()[0])
                advance(len(job.shard))
        if "vllm" in engines:  # it gives memory back only when its process ends
            self.pool.release()
        elif self.machines.use_gpus and choice == "auto":
            self.progress.note(f"{name} was sampled without vLLM, which is much faster on a GPU.")

    def capture(self, plan: Pass | Annotation, jobs: Sequence[CaptureJob]) -> None:
        if isinstance(plan, Pass):
            title, done = (
                "Capturing",
                self._on_replicas(Capture(self.output, plan), jobs, self._describe),
            )
        else:
            shape, workload = (
                self.machines.shape(self.settings.gpus_per_actor),
                Annotate(self.output, plan),
            )
            title, done = "Annotating", self.pool.map(workload, shape, jobs, self._describe)
        with self.progress.stage(title, sum(job.documents for job in jobs), "documents") as advance:
            for job, _ in done:
                advance(job.documents)

    def mark(self, plan: Pass, jobs: Sequence[MarkJob]) -> None:
        workload, total = Capture(self.output, plan, marks=True), sum(len(j.rows) for j in jobs)
        with self.progress.stage("Marking", total, "windows") as advance:
            for job, _ in self._on_replicas(workload, jobs, lambda job: f"Marking {job.records}"):
                advance(len(job.rows))

    def fit(self, jobs: Sequence[FitJob]) -> None:
        shape = self.machines.shape(self.settings.gpus_per_actor)
        workload = MeasureFit(self.output, self.plan.inputs.model)
        with self.progress.stage("Measuring the fit", len(jobs), "samples") as advance:
            for _ in self.pool.map(workload, shape, jobs, lambda job: f"The fit of {job.set}", 1):
                advance(1)

    def analyse(self, dictionary: StoredDictionary) -> dict[str, pa.Table]:
        self.pool.release()
        self.machines.require({"CPU": 1})
        workers = Workers(map_tasks, cpu_count())
        with self.progress.stage("Analysing", len(dictionary.sets), "sets") as advance:
            return analyse(self.output.folder, self.plan.study, dictionary, workers, advance)

    def match(self, dictionaries: Sequence[StoredDictionary]) -> dict[str, pa.Table]:
        """Each dictionary's matches, if there are both SAEs and an annotator."""
        *saes, library = dictionaries
        if not (saes and library.is_annotator):
            return {}
        with self.progress.stage("Matching", len(saes), "SAEs") as advance:
            own, others = zip(
                *(match_tables(self.output.folder, s, library) for s in saes), strict=True
            )
            advance(len(saes))
        by_sae = {sae.name: table for sae, table in zip(saes, own, strict=True)}
        return by_sae | {library.name: pa.concat_tables(others)}

    def _on_replicas(
        self, workload: Capture, jobs: Sequence[Job], describe: Callable[[Job], str]
    ) -> Iterator[tuple[Job, Any]]:
        """Spreads each replica over several actors if the study says so, or if it must."""

        def spread(shards: tuple[int, int] | None) -> Iterator[tuple[Job, Any]]:
            shape = self.machines.shape(self.settings.gpus_per_actor, sum(shards or ()))
            return self.pool.map(replace(workload, shards=shards), shape, jobs, describe)

        asked = (self.settings.model_shards, self.settings.sae_shards)
        try:
            yield from spread((asked[0] or 1, asked[1] or 1) if any(asked) else None)
        except DoesNotFit as needed:
            self.progress.note(
                f"One GPU is too small, so each replica takes {needed.model_shards} for the "
                f"model and {needed.sae_shards} for the SAEs."
            )
            yield from spread((needed.model_shards, needed.sae_shards))

    def _describe(self, job: CaptureJob) -> str:
        stream = Shard.of_file(job.texts).stream
        corpora = self.plan.corpora
        pieces = corpora.pieces(job.set) if job.set in corpora.draws else []
        files = Counter(f.url for p in pieces if p.stream.name == stream for f in p.stream.files)
        origin = f" (from {next(iter(files))}{' and others' * (len(files) > 1)})" if files else ""
        return f"The shard {self.output.folder.url(job.texts)} of {job.set}{origin}"


def _rollouts(name: str, job: Prompted) -> str:
    return f"Sampling rollouts {job.shard.start} to {job.shard.stop - 1} of {name}"
