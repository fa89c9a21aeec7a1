"""Time and memory of the whole analysis, through Ray Data, on synthetic records.

python -m benchmarks.analysis                 # 100,000 documents, 11,000 concepts firing in each
python -m benchmarks.analysis --firing 500 --scale 10
"""

import argparse
import pickle
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
from scipy import optimize, sparse

from chiscope.analysis.passes import Workers
from chiscope.analysis.resampling import resample
from chiscope.analysis.study import analyse
from chiscope.cluster.session import ray_session
from chiscope.store.folder import Folder
from chiscope.store.records import text_hashes
from chiscope.store.sets import HeldOutShare
from chiscope.store.shards import Shard
from tests import synthetic

WIDTH, SHARD = 65_536, 500
SIZES = {"reference": 40_000} | {f"set_{index}": 10_000 for index in range(6)}


def population_of(firing):
    """With the L0 at which a document fires about that many concepts."""

    def population(l0):
        return synthetic.Population(WIDTH, l0, window=256, windows=4)

    def surplus(l0):
        return np.count_nonzero(population(l0).draw(96, 0, length=0.69).s) / 96 - firing

    return population(optimize.brentq(surplus, 0.1, 300, rtol=0.005))


def on_side(ids, held_out, random):
    """The tokens in an order whose hash puts them in the held-out share, or outside it."""
    no_cluster = pa.chunked_array([pa.nulls(1)])
    while HeldOutShare(0.2, 0).holds(text_hashes([ids]), no_cluster)[0] != held_out:
        ids = random.permutation(ids)
    return ids


def write_set(folder, population, name, count):
    """A set's shards share one draw of firings, since drawing them all would take an hour."""
    index = list(SIZES).index(name)
    random = np.random.default_rng(index)
    factors = random.lognormal(0, 0.1 * index, WIDTH)
    sample = population.draw(SHARD, index, factors=factors, length=0.75 - 0.03 * index)
    firings, parts = synthetic.firings_in(sample), []
    for start in range(0, count, SHARD):
        tokens = [random.permutation(ids) for ids in sample.tokens]
        for ids in tokens[: 5 * index]:
            ids[:] = ids[0] if len(ids) < 64 else np.resize(ids[:16], len(ids))  # loops
        if name == "reference":  # capture stores a shard's held-out documents together
            tokens = [on_side(ids, row < SHARD // 5, random) for row, ids in enumerate(tokens)]
        own = replace(sample, tokens=tokens, nll=random.normal(3, 0.4 + 0.05 * index, SHARD))
        parts.append(synthetic.store_part(folder, Shard(name, start, start + SHARD), own, firings))
    return tuple(parts)


def write_study(output, firing, scale):
    population, folder = population_of(firing), Folder(output)
    with ProcessPoolExecutor() as pool:
        work = {
            name: pool.submit(write_set, folder, population, name, int(scale * count))
            for name, count in SIZES.items()
        }
    study = synthetic.study_of(output, SIZES, rollouts=list(SIZES)[2:])
    parts = {name: done.result() for name, done in work.items()}
    return folder, study, synthetic.dictionary_of(study, parts, population, model_width=4096)


class PeakMemory(threading.Thread):
    """Of this process and of all that it starts, with shared pages counted once."""

    def __init__(self):
        super().__init__(daemon=True)
        self.driver = self.total = 0
        self.start()

    def run(self):
        driver = psutil.Process()
        while True:
            self.driver = max(self.driver, driver.memory_info().rss)
            self.total = max(self.total, sum(map(_own_bytes, [driver, *driver.children(True)])))
            time.sleep(0.5)


def _own_bytes(process):
    try:
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        return 1024 * int(rollup.split("Pss:")[1].split()[0])
    except (OSError, IndexError):  # it has just ended
        return 0


def time_analysis(arguments):
    memory, start = PeakMemory(), time.perf_counter()
    with ray_session():
        from chiscope.cluster.tasks import cpu_count, map_tasks

        tables = analyse(*arguments, Workers(map_tasks, cpu_count()))
    documents = sum(tables["sets"]["documents"].to_pylist())
    firing = np.mean(tables["sets"]["concepts_per_document"].to_numpy())
    print(f"{documents:,} documents, {WIDTH:,} concepts, {firing:,.0f} firing in each")
    print(f"analysis, with the start of Ray: {time.perf_counter() - start:.0f} s")
    print(f"peak memory: {memory.total / 2**30:.1f} GiB, driver {memory.driver / 2**30:.1f} GiB")


def time_bootstrap(firing, documents=8000, resamples=1000):
    """The group sums, bootstrap, jackknife and halves, against a sparse product per resample."""
    sample = sparse.csr_array(population_of(firing).draw(SHARD, 0, length=0.75).s)
    matrix = sparse.vstack([sample] * (documents // SHARD), format="csr")
    reference = sample.sum(axis=0, dtype=np.float64)
    concepts, random = reference > 0, np.random.default_rng(0)
    start = time.perf_counter()
    for _ in range(20):
        weights = np.bincount(random.integers(documents, size=documents), minlength=documents)
        totals = (weights.astype(np.float32) @ matrix)[concepts]
        np.log(np.maximum(totals, 1e-9)) @ np.log(reference[concepts])
    plain, start = (time.perf_counter() - start) * resamples / 20, time.perf_counter()
    groups = np.zeros((256, WIDTH), np.float32)
    for row in range(documents):
        own = slice(*matrix.indptr[row : row + 2])
        groups[row % 256, matrix.indices[own]] += matrix.data[own]
    resample(reference, concepts, resamples, 50, 0, groups)
    ours = time.perf_counter() - start
    print(
        f"{resamples:,} resamples: {ours:.2f} s; SciPy {plain:.0f} s (from 20); {plain / ours:.0f}×"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--firing", type=int, default=11_000, help="concepts per document")
    parser.add_argument("--scale", type=float, default=1, help="of the number of documents")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    options = parser.parse_args()
    output = options.folder.resolve() / f"analysis-{options.firing}-{options.scale:g}"
    saved = output / "arguments.pickle"
    if not saved.exists():
        saved.write_bytes(pickle.dumps(write_study(output, options.firing, options.scale)))
        sys.exit(subprocess.call(sys.orig_argv))  # afresh, so that writing costs it no memory
    shutil.rmtree(output / "sums", ignore_errors=True)
    time_analysis(pickle.loads(saved.read_bytes()))
    time_bootstrap(options.firing)


if __name__ == "__main__":
    main()
