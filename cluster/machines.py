"""What the cluster has or can start, and what one replica asks of it."""

import json
import math
import time
from dataclasses import dataclass
from functools import cached_property

import ray
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2

from chiscope.cluster.progress import Progress
from chiscope.cluster.session import joins_a_cluster
from chiscope.configs.cluster import Cluster
from chiscope.configs.errors import UserError

Resources = dict[str, float]

_UNBOUNDED_REPLICAS = 256
_VERDICT_SECONDS = 5
"""How long the autoscaler must call a request infeasible before it is believed."""

_NOTICE_SECONDS = 30


class Unavailable(UserError):
    """No machine has these resources, and none can be started."""


@dataclass(frozen=True)
class Shape:
    """One replica's request."""

    resources: Resources
    """Of each of its actors."""
    threads: int | None
    """For work on a CPU. None on a GPU."""
    replicas: int
    """The most that are worth asking for."""
    in_flight: int
    """Shards under way per replica, so that reading and writing overlap the model's work."""
    needs_cuda: bool = False
    members: int = 0
    """If it is sharded: the actors that hold weights, beside the one that feeds them."""


class Machines:
    def __init__(self, settings: Cluster, progress: Progress) -> None:
        self.settings, self.progress = settings, progress

    @cached_property
    def use_gpus(self) -> bool:
        if self.settings.device != "auto" or self.settings.accelerator_type:
            return self.settings.device != "cpu"
        try:
            self.require({"GPU": 1})
        except Unavailable:
            return False
        return True

    @property
    def generator_gpus(self) -> int:
        """Over how many one engine spreads its model."""
        return self.settings.tensor_parallel if self.use_gpus else 1

    def shape(self, gpus: float = 1, members: int = 0) -> Shape:
        """For a replica of one actor, or of `members` that hold weights, with `gpus` each."""
        settings, actors = self.settings, max(members, 1)
        if self.use_gpus:
            resources = {"CPU": min(gpus, 1), "GPU": gpus}
            if settings.accelerator_type:
                resources[f"accelerator_type:{settings.accelerator_type}"] = 0.001
            present = int(sum(node.get("GPU", 0) // gpus for node in _nodes()) // actors)
            most = _UNBOUNDED_REPLICAS if autoscales() else max(present, 1)
            needs_cuda = settings.device == "cuda"
            return Shape(resources, None, settings.max_replicas or most, 4, needs_cuda, members)
        self.require({"CPU": 1})
        cores = [int(node["CPU"]) for node in _nodes() if node.get("CPU")]
        replicas = settings.max_replicas or (_UNBOUNDED_REPLICAS if autoscales() else len(cores))
        per_machine = actors if autoscales() else math.ceil(replicas * actors / len(cores))
        # One CPU of each machine is left unreserved, so that Ray Data's tasks can always run.
        reserved = max(min(cores) - 1, 0.75) / per_machine
        resources = {"CPU": math.floor(reserved) or math.floor(reserved * 1000) / 1000}
        return Shape(resources, max(1, min(cores) // per_machine), replicas, 2, members=members)

    def require(self, resources: Resources) -> None:
        """Returns once some machine has these resources, in use or not."""
        if _fits(resources):
            return
        custom = {name: amount for name, amount in resources.items() if name not in ("CPU", "GPU")}
        demand = ray.remote(
            num_cpus=resources.get("CPU", 0), num_gpus=resources.get("GPU", 0), resources=custom
        )(lambda: None).remote()
        try:
            watch = Watch([resources], self.progress)
            while not _fits(resources):
                watch.check()
                time.sleep(0.5)
        finally:
            ray.cancel(demand)


class Watch:
    """Follows an unplaced request: says what it waits for, or that it will never be placed."""

    def __init__(self, bundles: list[Resources], progress: Progress) -> None:
        self.bundles, self.progress = bundles, progress
        self.began = self.last_hope = time.monotonic()
        self.notice = _NOTICE_SECONDS

    def check(self) -> None:
        now = time.monotonic()
        wanted = {name: sum(b.get(name, 0) for b in self.bundles) for name in self.bundles[-1]}
        if _fits(*self.bundles) or (autoscales() and not _autoscaler_gave_up()):
            self.last_hope = now
        elif not autoscales() or now - self.last_hope > _VERDICT_SECONDS:
            raise Unavailable(
                f"One replica needs {_describe(wanted)}, which the cluster does not have and "
                f"cannot start. It has {_describe(ray.cluster_resources())}."
            )
        if now - self.began > self.notice:
            self.progress.note(
                f"Waiting for {_describe(wanted)} ({now - self.began:.0f} s so far)."
            )
            self.notice = min(2 * self.notice, self.notice + 600)


def autoscales() -> bool:
    if not joins_a_cluster():
        return False
    if is_autoscaler_v2():
        return True
    # The older autoscaler also runs on fixed clusters, where it names node types `node_<id>`.
    status = ray.experimental.internal_kv._internal_kv_get(b"__autoscaling_status")
    types = json.loads(status or "{}").get("autoscaler_report", {}).get("active_nodes", {})
    return any(not name.startswith("node_") for name in types)


def _autoscaler_gave_up() -> bool:
    reply = ray.experimental.internal_kv.internal_kv_get_gcs_client().get_cluster_status()
    state = autoscaler_pb2.GetClusterStatusReply.FromString(reply).autoscaling_state  # type: ignore[attr-defined]
    infeasible = state.infeasible_resource_requests or state.infeasible_gang_resource_requests
    trying = state.pending_instance_requests or state.pending_instances
    return bool(infeasible) and not trying and not state.failed_instance_requests


def _nodes() -> list[Resources]:
    return [dict(node["Resources"]) for node in ray.nodes() if node["Alive"]]


def _fits(*bundles: Resources) -> bool:
    """Whether the machines that are up could hold all the bundles, if they were idle."""
    nodes = _nodes()
    for bundle in reversed(bundles):
        roomy = [n for n in nodes if all(n.get(k, 0) + 1e-6 >= v for k, v in bundle.items())]
        if not roomy:
            return False
        roomy[0].update({name: roomy[0].get(name, 0) - used for name, used in bundle.items()})
    return True


def _describe(resources: Resources) -> str:
    counted = [f"{resources[name]:g} {name}" for name in ("GPU", "CPU") if resources.get(name)]
    kinds = [name.partition(":")[2] for name in resources if name.startswith("accelerator_type:")]
    return (" and ".join(counted) or "no CPU") + (f" ({', '.join(kinds)})" if kinds else "")
