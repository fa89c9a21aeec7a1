"""What a worker does in each stage. Modules that need torch are imported only in the worker."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from threading import Lock
from typing import Any

from chiscope.capture.settings import CaptureJob, FitJob, Pass, Request
from chiscope.cluster.worker import Seat
from chiscope.concepts.atlas.records import Annotation, store_annotated
from chiscope.rollouts.settings import Imported, Prompted, Rollouts, Steering
from chiscope.store.checkpoints import ModelRef
from chiscope.store.dictionaries import write_directions
from chiscope.store.output import Output
from chiscope.store.shards import Shard


@dataclass(frozen=True)
class Calibrate:
    output: Output

    def open(self, seat: Seat) -> Callable[[Request], None]:
        from chiscope.capture.calibration import calibrate

        folder, device, alone = self.output.open(), seat.device(), Lock()

        def work(request: Request) -> None:
            with alone:
                calibration, tokenizer, directions = calibrate(request, device)
            folder.write(calibration.tokenizer_file, tokenizer.encode())
            write_directions(folder, request.decoder_file, directions)
            folder.write_json(request.file, asdict(calibration), once=True)

        return work


@dataclass(frozen=True)
class Sample:
    output: Output
    rollouts: Rollouts
    engine: str
    gpus: int

    def open(self, seat: Seat) -> Callable[[Prompted], str]:
        from chiscope.rollouts.shards import RolloutSampler

        steer = partial(_steer, self.rollouts.steering) if self.rollouts.steering else None
        sampler = RolloutSampler(self.rollouts, self.engine, seat.device(), self.gpus, steer)
        return partial(sampler.store, self.output.open())


def _steer(steering: Steering, model: Any, tokenizer: Any) -> None:
    from chiscope.capture.saes import load_sae
    from chiscope.concepts.steering.site import Site

    options: dict[str, Any] = {"sink_ratio": steering.sink_ratio, "check_fit": steering.check_fit}
    sites = [Site(model, tokenizer, load_sae(sae), **options) for sae, _ in steering.edits]
    for site, (_, edits) in zip(sites, steering.edits, strict=True):
        site.apply(edits)


def continue_truly(output: Output, rollouts: Rollouts, jobs: Sequence[Prompted]) -> int:
    from chiscope.rollouts.shards import store_true_continuations

    return store_true_continuations(output.open(), rollouts, jobs)


def decode_imported(output: Output, task: tuple[Imported, list[Shard]]) -> int:
    from chiscope.rollouts.shards import store_imported

    return store_imported(output.open(), *task)


@dataclass(frozen=True)
class Capture:
    output: Output
    plan: Pass
    shards: tuple[int, int] | None = None
    """The numbers of model actors and SAE actors, if one actor does not hold everything."""
    marks: bool = False
    """Whether its jobs are windows to be marked, instead of text shards."""

    def open(self, seat: Seat) -> Callable[[Any], None]:
        from chiscope.capture.marks import store_marks
        from chiscope.capture.replica import LocalReplica, Replica
        from chiscope.capture.shards import ShardCapture
        from chiscope.cluster.sharded import ShardedReplica

        folder = self.output.open()
        replica: Replica
        if self.shards:
            replica = ShardedReplica(self.plan, seat, *self.shards)
        else:
            replica = LocalReplica(self.plan, seat.device())
        capture = ShardCapture(self.plan, replica)
        return (
            partial(store_marks, capture, folder) if self.marks else partial(capture.store, folder)
        )


@dataclass(frozen=True)
class Annotate:
    output: Output
    plan: Annotation

    def open(self, seat: Seat) -> Callable[[CaptureJob], None]:
        from chiscope.concepts.atlas.annotator import Annotator

        annotator = Annotator(self.plan.annotator, seat.device())
        reading = (self.plan, annotator.annotate, annotator.tokenizer)
        return partial(store_annotated, *reading, self.output.open())


@dataclass(frozen=True)
class MeasureFit:
    output: Output
    model: ModelRef

    def open(self, seat: Seat) -> Callable[[FitJob], None]:
        from chiscope.capture.fit import FitMeter

        folder, alone = self.output.open(), Lock()
        meter = FitMeter(self.model, seat.device())

        def work(job: FitJob) -> None:
            shards = (folder.read_parquet(name, ["text"])[:count] for name, count in job.texts)
            texts = [text for shard in shards for text in shard["text"].to_pylist()]
            with alone:
                folder.write_json(job.file, meter(job.dictionary, texts), once=True)

        return work
