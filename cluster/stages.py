"""The stages of a study that need Ray. Each does what the plan says is left."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import pyarrow as pa
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from chiscope.analysis.passes import Workers
from chiscope.analysis.study import analyse
from chiscope.capture.settings import CaptureJob, DoesNotFit, FitJob, Pass, Request
from chiscope.cluster.machines import Machines
from chiscope.cluster.plan import Plan
from chiscope.cluster.pool import Pool
from chiscope.cluster.progress import Advance, Progress
from chiscope.cluster.session import joins_a_cluster
from chiscope.cluster.tasks import cpu_count, map_tasks
from chiscope.cluster.workloads import Calibrate, Capture, MeasureFit, Sample
from chiscope.configs.errors import UserError
from chiscope.store.corpus.sampling import Piece
from chiscope.store.corpus.streams import Shuffled, Stream
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.output import Output
from chiscope.store.shards import Shard

Work = TypeVar("Work")

_DOCUMENTS_PER_DRAW = 16_384
"""A task that draws from a file holds this many documents, at most, until it has them in order."""


class Stages:
    def __init__(self, plan: Plan, output: Output, progress: Progress) -> None:
        self.plan, self.output, self.progress = plan, output, progress
        self.settings = plan.study.cluster
        self.machines, self.pool = Machines(self.settings, progress), Pool(progress)
        if joins_a_cluster():
            _check_every_machine(output)

    def calibrate(self, requests: Sequence[Request]) -> None:
        shape = self.machines.shape(self.settings.gpus_per_actor)
        with self.progress.stage("Calibrating", len(requests), "SAEs") as advance:
            for _ in self.pool.map(Calibrate(self.output), shape, requests, lambda r: r.sae.name):
                advance(1)

    def survey(self, streams: Sequence[Stream]) -> None:
        work = partial(_survey, self.output, self.plan.shard_size)
        with self.progress.stage("Reading", sum(len(s.files) for s in streams), "files") as advance:
            for files in self._on_cpus(work, streams):
                advance(files)

    def draw(self, unread: Sequence[tuple[Piece, list[Shard]]]) -> None:
        size = self.plan.shard_size
        step = max(1, _DOCUMENTS_PER_DRAW // size)
        tasks = [
            (piece, own[i : i + step]) for piece, own in unread for i in range(0, len(own), step)
        ]
        total = sum(len(shard) for _, shards in unread for shard in shards)
        with self.progress.stage("Drawing", total, "documents") as advance:
            for documents in self._on_cpus(partial(_draw, self.output, size), tasks):
                advance(documents)

    def sample(self, name: str, shards: Sequence[Shard]) -> None:
        gpus = self.settings.tensor_parallel if self.machines.use_gpus else 1
        workload = Sample(self.output, self.plan.rollouts(name), self.plan.study.engine, gpus)
        jobs = self.pool.map(workload, self.machines.shape(gpus), shards, partial(_rollouts, name))
        engines = set()
        with self.progress.stage(f"Sampling {name}", sum(map(len, shards)), "rollouts") as advance:
            for shard, engine in jobs:
                engines.add(engine.split()[0])
                advance(len(shard))
        if "vllm" in engines:  # it gives memory back only when its process ends
            self.pool.release()
        elif self.machines.use_gpus and self.plan.study.engine == "auto":
            self.progress.note(f"{name} was sampled without vLLM, which is much faster on a GPU.")

    def capture(self, plan: Pass, jobs: Sequence[CaptureJob]) -> None:
        asked = (self.settings.model_shards, self.settings.sae_shards)
        shards = (asked[0] or 1, asked[1] or 1) if any(asked) else None
        with self.progress.stage(
            "Capturing", sum(j.documents for j in jobs), "documents"
        ) as advance:
            try:
                self._capture(plan, jobs, shards, advance)
            except DoesNotFit as needed:
                self.progress.note(
                    f"One GPU is too small, so each replica takes {needed.model_shards} for the "
                    f"model and {needed.sae_shards} for the SAEs."
                )
                self._capture(plan, jobs, (needed.model_shards, needed.sae_shards), advance)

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

    def _capture(
        self,
        plan: Pass,
        jobs: Sequence[CaptureJob],
        shards: tuple[int, int] | None,
        advance: Advance,
    ) -> None:
        shape = self.machines.shape(self.settings.gpus_per_actor, sum(shards or ()))
        workload = Capture(self.output, plan, shards)
        for job, _ in self.pool.map(workload, shape, jobs, self._describe):
            advance(job.documents)

    def _on_cpus(self, function: Callable[[Work], int], work: Sequence[Work]) -> Iterator[int]:
        if joins_a_cluster() or ray.available_resources().get("CPU", 0) < 1:
            self.pool.release()
        self.machines.require({"CPU": 1})
        return map_tasks(function, work)

    def _describe(self, job: CaptureJob) -> str:
        stream = Shard.of_file(job.texts).stream
        pieces = self.plan.pieces(job.set) if job.set in self.plan.inputs.corpora else []
        files = Counter(f.url for p in pieces if p.stream.name == stream for f in p.stream.files)
        origin = f" (from {next(iter(files))}{' and others' * (len(files) > 1)})" if files else ""
        return f"The shard {self.output.folder.url(job.texts)} of {job.set}{origin}"


def _rollouts(name: str, shard: Shard) -> str:
    return f"Sampling rollouts {shard.start} to {shard.stop - 1} of {name}"


def _survey(output: Output, shard_size: int, stream: Stream) -> int:
    stream.survey(output.open(), shard_size)
    return len(stream.files)


def _draw(output: Output, shard_size: int, task: tuple[Piece, list[Shard]]) -> int:
    (stream, _, survey), shards = task
    if isinstance(stream, Shuffled):
        stream.store(output.open(), shards, survey.documents)
    else:  # its survey stored these shards, and they have since been deleted
        stream.survey(output.open(), shard_size)
    return sum(map(len, shards))


def _check_every_machine(output: Output) -> None:
    """Machines that join later are checked when they get work."""

    @ray.remote(num_cpus=0)
    def check() -> UserError | None:
        try:
            output.open()
        except UserError as error:
            return error
        return None

    places = [
        NodeAffinitySchedulingStrategy(n["NodeID"], soft=True) for n in ray.nodes() if n["Alive"]
    ]
    for error in ray.get([check.options(scheduling_strategy=place).remote() for place in places]):
        if error:
            raise error
