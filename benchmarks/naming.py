"""How busy the naming stage keeps a server that takes 200 ms, and how often it reads the records.

    python -m benchmarks.naming

The records are synthetic, and no model encodes documents again: that part is capture's own speed.
"""

import multiprocessing
import tempfile
import time
from collections import Counter
from unittest import mock

import numpy as np
import typer

from chiscope.concepts.naming import samples
from chiscope.store.marks import write_marks
from tests import synthetic
from tests.endpoints import Server
from tests.naming import planted
from tests.report import runs

LATENCY = 0.2


def answer(text, schema):
    return {key: each.get("enum", [text[:60]])[0] for key, each in schema["properties"].items()}


def serve(urls):
    server = Server(answer, latency=LATENCY)
    urls.put(server.url)
    server.serve_forever()


def measure(run, url, title, concepts, **settings):
    reads, row_groups = Counter(), samples.row_groups

    def counted(folder, stored, part, columns):
        reads[stored.name, part.records] += 1
        return row_groups(folder, stored, part, columns)

    def encode(jobs):
        for job in jobs:
            write_marks(run.folder, job, np.zeros((len(job.rows), job.width), np.float32))

    only = {"lists": [], "check_entries": 0, "agreement": False, "themes": False, "scorer": None}
    began = time.perf_counter()
    with mock.patch.object(samples, "row_groups", counted):
        named = planted.name(run, url, encode, model=title, concepts=concepts, **only, **settings)
    seconds = time.perf_counter() - began
    requests = sum(named.table("naming_costs")["requests"].to_pylist())
    busy = requests * LATENCY / seconds / settings["concurrency"]
    print(
        f"{title}: {len(concepts):,} concepts, {requests:,} requests in {seconds:.1f} s, "
        f"{busy:.1%} of the concurrency; each set's records read {max(reads.values())} time(s)"
    )


def main(documents: int = 5000, concepts: int = 2000, quizzed: int = 200):
    urls = multiprocessing.Queue()
    multiprocessing.Process(target=serve, args=(urls,), daemon=True).start()
    url, population = urls.get(), synthetic.Population(4096)
    sets = {"web": population.draw(documents, 0), "model": population.draw(documents // 5, 1)}
    common = np.argsort(-population.rates).tolist()
    with tempfile.TemporaryDirectory() as output:
        planted.claim(output)
        run = runs.published(output, population, sets, rollouts=["model"])
        measure(run, url, "warm-up", common[:1], concurrency=16)
        measure(run, url, "names alone, 16 at once", common[:concepts], concurrency=16, score=False)
        for api, at_once in (("openai", 16), ("anthropic", 16), ("openai", 64)):
            title = f"names and quizzes, {api}, {at_once} at once"
            measure(run, url, title, common[:quizzed], concurrency=at_once, api=api)


if __name__ == "__main__":
    typer.run(main)
