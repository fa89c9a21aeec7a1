"""The one loop that feeds shards to actors, for every stage that runs a model."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from chiscope.capture.settings import DoesNotFit
from chiscope.cluster.machines import Resources, Shape, Watch
from chiscope.cluster.progress import Progress
from chiscope.cluster.session import KEEP_FREED_MEMORY, joins_a_cluster
from chiscope.cluster.worker import Worker, Workload
from chiscope.configs.errors import UserError, first_line

Job = TypeVar("Job")

MAX_CRASHES = 4
_LOADING = -1


@dataclass(eq=False)
class _Replica:
    actor: Any
    group: PlacementGroup | None
    state: Literal["pending", "loading", "ready"] = "pending"
    jobs: set[int] = field(default_factory=set)
    attempt: int = 0
    """Failed rounds of loading before its own. Replicas that are preempted together are one."""

    def end(self) -> None:
        ray.kill(self.actor)
        if self.group:
            remove_placement_group(self.group)


class Pool:
    """Actors that are not placed yet are the autoscaler's demand, and are given no job.

    An actor that dies is replaced, and its jobs go to whichever is free first. Jobs are
    idempotent, so it does no harm if the old one finishes them after all.
    """

    def __init__(self, progress: Progress) -> None:
        self.progress = progress
        self._replicas: list[_Replica] = []
        self._shape: Shape | None = None
        self._reserved: Workload | None = None

    def release(self) -> None:
        """Gives all resources back."""
        while self._replicas:
            self._replicas.pop().end()
        self._reserved = None

    def cpus(self) -> float:
        """Those that its actors hold. Ray's own count includes tasks that have just ended."""
        each = sum(bundle["CPU"] for bundle in _bundles(self._shape)) if self._shape else 0
        return each * len(self._replicas)

    def reserve_for(self, workload: Workload) -> None:
        """The actors serve no other: vLLM gives memory back only when its process ends."""
        self._reserved = workload

    def map(
        self,
        workload: Workload,
        shape: Shape,
        jobs: Sequence[Job],
        describe: Callable[[Job], str] = str,
        replicas: int | None = None,
        reached: Callable[[Job], int] = lambda job: 0,
    ) -> Iterator[tuple[Job, Any]]:
        """Yields each job with its result, as it is done. Actors of an equal shape are reused.

        A job that saves checkpoints says how far it has `reached`. While that grows, it is not
        given up on, however often its machine is taken away.
        """
        if shape != self._shape or self._reserved not in (None, workload):
            self.release()
        self._shape = shape
        queue, left = deque(range(len(jobs))), len(jobs)
        crashes: Counter[int] = Counter()
        furthest: Counter[int] = Counter()
        calls: dict[Any, tuple[_Replica, int | None]] = {}
        watch = None
        for replica in self._replicas:
            replica.state = "pending"
            calls[replica.actor.placed.remote()] = replica, None
        try:
            while left:
                while queue and len(self._replicas) < min(replicas or shape.replicas, left):
                    self._replicas.append(replica := _start(shape))
                    replica.attempt = crashes[_LOADING]
                    calls[replica.actor.placed.remote()] = replica, None
                for replica, index in self._assign(queue, crashes, shape.in_flight):
                    calls[replica.actor.run.remote(jobs[index])] = replica, index
                if not queue:
                    calls = self._drop(calls, *filter(_is_surplus, self._replicas))
                if all(replica.state == "pending" for replica in self._replicas):
                    (watch := watch or Watch(_bundles(shape), self.progress)).check()
                else:
                    watch = None
                for call in ray.wait(list(calls), timeout=1)[0]:
                    replica, done = calls.pop(call)
                    try:
                        result = _result(call)
                    except _Crash as crash:
                        calls = self._drop(calls, replica)
                        queue.extendleft(replica.jobs)
                        for index in replica.jobs:
                            before, furthest[index] = furthest[index], reached(jobs[index])
                            crashes[index] = 1 if furthest[index] > before else crashes[index] + 1
                        if not replica.jobs:
                            crashes[_LOADING] = max(crashes[_LOADING], replica.attempt + 1)
                        _give_up_if_hopeless(crashes, lambda i: describe(jobs[i]), crash)
                        lost = [describe(jobs[index]) for index in replica.jobs] or ["Loading"]
                        self.progress.fault(f"{lost[0]} is tried again: its actor died. {crash}")
                        continue
                    if done is not None:
                        replica.jobs.remove(done)
                        del crashes[done], crashes[_LOADING]
                        left -= 1
                        yield jobs[done], result
                    elif replica.state == "pending":
                        replica.state, replica.attempt = "loading", crashes[_LOADING]
                        calls[replica.actor.load.remote(workload)] = replica, None
                    else:
                        replica.state = "ready"
        except BaseException:
            self.release()
            raise

    def _assign(
        self, queue: deque[int], crashes: Counter[int], in_flight: int
    ) -> Iterator[tuple[_Replica, int]]:
        """Gives jobs to the least busy. One that was in a crash runs alone, as a suspect."""
        placed = [replica for replica in self._replicas if replica.state != "pending"]
        while queue:
            # Replicas that are still loading keep their share of a short queue.
            share = -(-(len(queue) + sum(len(r.jobs) for r in placed)) // max(len(placed), 1))
            limit = 1 if crashes[queue[0]] else min(in_flight, share)
            free = [
                replica
                for replica in placed
                if replica.state == "ready"
                and len(replica.jobs) < limit
                and not any(crashes[index] for index in replica.jobs)
            ]
            if not free:
                return
            replica = min(free, key=lambda replica: len(replica.jobs))
            replica.jobs.add(index := queue.popleft())
            yield replica, index

    def _drop(self, calls: dict[Any, tuple[_Replica, Any]], *replicas: _Replica) -> dict[Any, Any]:
        for replica in replicas:
            self._replicas.remove(replica)
            replica.end()
        return {call: owner for call, owner in calls.items() if owner[0] not in replicas}


def _is_surplus(replica: _Replica) -> bool:
    """Once every job is given out. On a private machine, an idle actor waits for the next stage."""
    return not replica.jobs and (replica.state != "ready" or joins_a_cluster())


class _Crash(Exception):
    pass


def _result(call: Any) -> Any:
    """A job's result. A user's mistake is raised as it is, and a bug with its traceback."""
    try:
        return ray.get(call)
    except RayError as error:
        cause: BaseException = error
        while isinstance(cause, RayTaskError):
            cause = cause.cause
        if isinstance(cause, UserError | DoesNotFit):
            raise cause from None
        if isinstance(cause, RayError):  # the actor died, or one of a sharded replica's did
            raise _Crash(first_line(cause)) from None
        raise


def _give_up_if_hopeless(
    crashes: Counter[int], describe: Callable[[int], str], why: _Crash
) -> None:
    index, count = crashes.most_common(1)[0]
    if count >= MAX_CRASHES:
        what = "Loading the model" if index == _LOADING else describe(index)
        raise UserError(
            f"{what} crashed its actor {count} times ({why}). Most often the machine ran out of "
            "memory. All other work is stored."
        )


def _bundles(shape: Shape) -> list[Resources]:
    """The actor that feeds a sharded replica reserves nothing, and sits in its first bundle."""
    return [shape.resources] * max(shape.members, 1)


def actor_options(
    resources: Resources, threads: int | None, group: PlacementGroup | None, bundle: int
) -> dict[str, Any]:
    # OpenMP's count is per thread, and only the environment sets it for all of an actor's.
    on_cpu = KEEP_FREED_MEMORY | {"OMP_NUM_THREADS": str(threads)}
    custom = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")}
    return {
        "num_cpus": resources.get("CPU", 0),
        "num_gpus": resources.get("GPU", 0),
        "resources": custom,
        "runtime_env": {"env_vars": on_cpu} if threads else None,
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, bundle) if group else None,
    }


_Worker = ray.remote(Worker)


def _start(shape: Shape) -> _Replica:
    group = placement_group(_bundles(shape), strategy="PACK") if shape.members else None
    options = actor_options({} if group else shape.resources, shape.threads, group, 0)
    return _Replica(
        _Worker.options(**options, max_concurrency=shape.in_flight).remote(shape), group
    )
