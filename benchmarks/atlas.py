"""Memory and time of clustering and merging, on synthetic tag vectors with a scripted judge.

python -m benchmarks.atlas      # a million tags of 768 numbers, and 62,557 concepts of 1,024
"""

import argparse
import re
import resource
import tempfile
import time
from collections import Counter
from contextlib import contextmanager

import faiss
import numpy as np
import pyarrow as pa

from chiscope.concepts.atlas.clusters import find_clusters
from chiscope.concepts.atlas.merging import Concept, merged
from chiscope.concepts.atlas.vectors import SHARD_ROWS, Vectors, write_vectors
from chiscope.concepts.atlas.work import Model, Work, batched
from chiscope.concepts.language.questions import Answer
from chiscope.configs.atlas import Atlas
from chiscope.store.folder import Folder
from chiscope.store.hashing import fingerprint

JUNK = 20
"""The judge finds one topic in so many meaningless."""


class Timed(Work):
    @contextmanager
    def stage(self, title, total=None, unit=""):
        start, used = time.perf_counter(), time.process_time()
        yield lambda amount: None
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        wall, cpu = time.perf_counter() - start, time.process_time() - used
        print(f"{title:26} {wall:6.1f} s {cpu:6.1f} CPU s   peak so far {peak:.2f} GiB", flush=True)


class Planted:
    """A text begins with its topic's number. Its vector is that topic's, plus noise."""

    def __init__(self, folder, topics, width, noise):
        self.folder, self.noise, self.random = folder, noise, np.random.default_rng(0)
        self.centres = self.random.standard_normal((topics, width), np.float32)

    def __call__(self, texts):
        files = []
        for part in batched(texts, SHARD_ROWS):
            x = self.noise * self.random.standard_normal((len(part), self.centres.shape[1]), "f4")
            x += self.centres[[int(text.split()[0]) for text in part]]
            faiss.normalize_L2(x)
            files.append(f"vectors/{fingerprint(part, x.shape)}.parquet")
            write_vectors(self.folder, files[-1], x)
        return Vectors(tuple(files), len(texts))


def judge(topic, questions):
    """Coherence is the share of the commonest topic, which is also the label."""
    answers = []
    for question in questions:
        found = re.findall(r"(\d+) topic", question.text)
        top, count = Counter(found).most_common(1)[0]
        rating = 1 if int(top) % JUNK == 0 else 10 * count / len(found)
        answers.append(Answer({"related": rating, "topic": f"{top} topic", "description": "."}))
    return answers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tags", type=int, default=1_000_000)
    parser.add_argument("--k", type=int, default=2000)
    parser.add_argument("--iterations", type=int, default=2)
    parser.add_argument("--concepts", type=int, default=62_557)
    given = parser.parse_args()
    clustering = {"k": given.k, "sweep": [], "iterations": given.iterations}
    settings = Atlas(output=".", domains={"web": {"files": "."}}, clustering=clustering)
    model, topics = Model("scripted", "scripted", judge), given.k // 4
    print(f"{given.tags:,} tags, k = {given.k:,}, {faiss.omp_get_max_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        work = Timed(folder := Folder(scratch))
        with work.stage("Planting"):
            own = np.random.default_rng(1).integers(topics, size=given.tags)
            tags = [f"{topic} topic {index}" for index, topic in enumerate(own.tolist())]
            table = pa.table({"tag": tags, "chunks": np.ones(given.tags, np.int64)})
            folder.write_parquet("vocabulary.parquet", table)
            vectors = Planted(folder, topics, 768, noise=0.7)(tags)
        with work.stage("Clustering, in all"):
            clusters = find_clusters(work, "vocabulary.parquet", vectors, model, settings).clusters
        kept = [row for row in folder.read_parquet(clusters).to_pylist() if row["kept"]]
        concepts = [Concept(row["name"], ".", [row["cluster"]], row["uses"]) for row in kept]
        merge(work, concepts, topics, model, settings)
        topics = given.concepts * 8 // 15
        labels = [Concept(f"{i % topics} topic", ".", [i], 1) for i in range(given.concepts)]
        merge(work, labels, topics, model, settings)


def merge(work, concepts, topics, model, settings):
    with work.stage("Merging, in all"):
        embed = Planted(work.folder, topics, 1024, noise=0.25)
        library = merged(work, concepts, embed, model, settings.merging, seed=0)
    print(
        f"{len(concepts):,} labelled clusters became {len(library):,} concepts, which name "
        f"{len({concept.name for concept in library}):,} of {topics:,} planted topics"
    )


if __name__ == "__main__":
    main()
