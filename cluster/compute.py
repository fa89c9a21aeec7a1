"""What a job asks of Ray: actors for models, tasks on CPUs, and the reading of corpora."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from chiscope.cluster.corpora import Corpora
from chiscope.cluster.machines import Machines
from chiscope.cluster.pool import Pool
from chiscope.cluster.progress import Progress
from chiscope.cluster.session import joins_a_cluster
from chiscope.cluster.tasks import cpu_count, map_tasks
from chiscope.configs.cluster import Cluster
from chiscope.configs.errors import UserError
from chiscope.store.corpus.sampling import Piece
from chiscope.store.corpus.streams import Shuffled, Stream
from chiscope.store.output import Output
from chiscope.store.shards import Shard

Work = TypeVar("Work")
Result = TypeVar("Result")

_DOCUMENTS_PER_DRAW = 16_384
"""A task that draws from a file holds this many documents, at most, until it has them in order."""


class Compute:
    def __init__(self, settings: Cluster, output: Output, progress: Progress) -> None:
        self.output, self.progress = output, progress
        self.machines, self.pool = Machines(settings, progress), Pool(progress)
        if joins_a_cluster():
            _check_every_machine(output)

    def on_cpus(self, function: Callable[[Work], Result], work: Sequence[Work]) -> Iterator[Result]:
        """`function` of each piece, in any order. Idle actors make room if they must."""
        if joins_a_cluster() or cpu_count() - self.pool.cpus() < 1:
            self.pool.release()
        self.machines.require({"CPU": 1})
        return map_tasks(function, work)

    def survey(self, corpora: Corpora) -> None:
        streams, work = corpora.unsurveyed(), partial(_survey, self.output, corpora.shard_size())
        with self.progress.stage("Reading", sum(len(s.files) for s in streams), "files") as advance:
            for files in self.on_cpus(work, streams):
                advance(files)

    def draw(self, corpora: Corpora) -> None:
        unread, size = corpora.unread(), corpora.shard_size()
        step = max(1, _DOCUMENTS_PER_DRAW // size)
        tasks = [
            (piece, own[i : i + step]) for piece, own in unread for i in range(0, len(own), step)
        ]
        total = sum(len(shard) for _, shards in unread for shard in shards)
        with self.progress.stage("Drawing", total, "documents") as advance:
            for documents in self.on_cpus(partial(_draw, self.output, size), tasks):
                advance(documents)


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
