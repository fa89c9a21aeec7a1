"""The loop that feeds actors, with workloads that misbehave."""

import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import pytest

from chiscope.configs.errors import UserError
from tests.studies import Work

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_session")]


@dataclass(frozen=True)
class Crashing:
    """Job 3 kills its actor, until it has done so some number of times."""

    folder: Path
    crashes: int

    def open(self, seat):
        def work(job):
            if job == 3 and len(list(self.folder.iterdir())) < self.crashes:
                (self.folder / str(os.getpid())).touch()
                os._exit(1)
            return job * job

        return work


@dataclass(frozen=True)
class Preempted:
    """The first five actors all die while they load."""

    folder: Path

    def open(self, seat):
        if len(list(self.folder.iterdir())) < 5:
            (self.folder / str(os.getpid())).touch()
            while len(list(self.folder.iterdir())) < 5:
                time.sleep(0.05)
            os._exit(1)
        return abs


@pytest.fixture
def pool():
    import ray

    from chiscope.cluster.pool import Pool

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    made = Pool(Work())
    yield made
    made.release()


def shape(cpus=0.1, replicas=1):
    from chiscope.cluster.machines import Shape

    return Shape({"CPU": cpus}, threads=1, replicas=replicas, in_flight=2)


def test_each_job_is_answered_once_though_its_actor_dies(pool, tmp_path):
    results = list(pool.map(Crashing(tmp_path, 2), shape(), range(8)))
    assert sorted(results) == [(job, job * job) for job in range(8)]
    assert len(pool.progress.notes) == 2


def test_a_job_that_keeps_crashing_stops_the_stage_and_is_named(pool, tmp_path):
    with pytest.raises(UserError, match="The shard 3 crashed its actor 4 times"):
        list(pool.map(Crashing(tmp_path, 99), shape(), range(8), lambda job: f"The shard {job}"))


def test_a_job_whose_checkpoints_advance_is_not_given_up_on(pool, tmp_path):
    done = pool.map(
        Crashing(tmp_path, 5), shape(), [3], reached=lambda _: len(os.listdir(tmp_path))
    )
    assert list(done) == [(3, 9)]


def test_actors_that_are_preempted_together_do_not_stop_the_stage(pool, tmp_path):
    assert len(list(pool.map(Preempted(tmp_path), shape(replicas=5), range(5)))) == 5


def test_a_long_wait_says_for_what(pool, tmp_path, monkeypatch):
    import ray

    from tests.servers import wait_for

    monkeypatch.setattr("chiscope.cluster.machines._NOTICE_SECONDS", 0.5)
    cpus = ray.cluster_resources()["CPU"]
    other_user = ray.util.placement_group([{"CPU": cpus}])
    ray.get(other_user.ready())

    def leave_once_it_has_spoken():
        wait_for(lambda: pool.progress.notes, 60)
        ray.util.remove_placement_group(other_user)

    threading.Thread(target=leave_once_it_has_spoken, daemon=True).start()
    assert list(pool.map(Crashing(tmp_path, 0), shape(1), [2])) == [(2, 4)]
    assert pool.progress.notes[0].startswith("Waiting for 1 CPU")
