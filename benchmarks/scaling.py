"""The driver's own limits: feeding many replicas, and planning many shards.

python -m benchmarks.scaling
"""

import argparse
import os
import shutil
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from chiscope.cluster.outlook import outlook
from chiscope.cluster.plan import Plan
from chiscope.cluster.progress import Progress
from chiscope.cluster.provenance import manifest_of
from chiscope.cluster.records import Records
from chiscope.cluster.session import ray_session
from chiscope.cluster.study import run_study
from chiscope.configs.study import Study
from chiscope.store.texts import TEXTS


@dataclass(frozen=True)
class Wait:
    """Stands in for capture: a device that one shard at a time holds for a while."""

    seconds: float

    def open(self, seat):
        device = threading.Lock()

        def work(job):
            with device:
                time.sleep(self.seconds)

        return work


def feeding(seconds=0.5, shards_each=40):
    """Shards per second, with the actors up. A real shard takes ten times as long, or more."""
    import ray

    from chiscope.cluster.machines import Shape
    from chiscope.cluster.pool import Pool

    ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
    rates = {}
    for replicas in (1, 16):
        pool, shape = Pool(Progress()), Shape({"CPU": 0.05}, 1, replicas, in_flight=4)
        list(pool.map(Wait(seconds), shape, range(replicas * shards_each * 2)))
        start = time.perf_counter()
        done = list(pool.map(Wait(seconds), shape, range(replicas * shards_each)))
        rates[replicas] = len(done) / (time.perf_counter() - start)
        pool.release()
    print(
        f"1 replica {rates[1]:.2f} shards/s; 16: {rates[16]:.2f}, {rates[16] / rates[1] / 16:.0%}"
    )


def planning(folder, shards=100_000):
    """A study whose texts are all stored, and whose records all but a tenth are."""
    from tests import tiny

    shutil.rmtree(folder, ignore_errors=True)
    model = tiny.save_model(folder / "model")
    settings = {
        "output": str(folder / "run"),
        "sae": tiny.save_sae(folder / "sae", model),
        "check_fit": False,
        "cluster": {"shard_documents": 16},
    }
    small, large = (
        Study.model_validate(settings | {"sets": {"a": {"model": model, "documents": 16 * count}}})
        for count in (1, shards)
    )
    run_study(small)
    plan = Plan(large)
    texts = [shard.file(TEXTS) for shard in plan.unsampled("a")]
    jobs = Records(plan).uncaptured()[0][1][: -shards // 10]
    for name in [*texts, *(name for job in jobs for name in (*job.records, job.nll))]:
        os.close(os.open(folder / "run" / name, os.O_CREAT))

    start = time.perf_counter()
    plan = Plan(large)
    outlook(plan), Records(plan).layout(), plan.orphans(), plan.unsampled("a"), plan.unfitted()
    left = len(Records(plan).uncaptured()[0][1])
    resumed = time.perf_counter() - start
    plan.refresh()
    manifest_of(plan)
    print(
        f"{shards:,} shards, {left:,} left: {resumed:.0f} s until work resumes, "
        f"{time.perf_counter() - start:.0f} s with the listing after it"
    )
    shutil.rmtree(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    folder = parser.parse_args().folder.resolve() / "scaling"
    with ray_session():
        feeding()
        planning(folder)


if __name__ == "__main__":
    main()
