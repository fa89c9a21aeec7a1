"""Reading and sampling JSON Lines in zstd, beside streaming with Hugging Face `datasets`.

python -m benchmarks.reading    # needs `datasets` and `zstandard`

Every measurement is a process of its own, with its imports outside the clock. chiscope's times
include storing text shards, except in `read`, where both sides only yield each text.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from chiscope.configs.sets import CorpusSet
from chiscope.store.corpus.sampling import NotSurveyed
from chiscope.store.corpus.sets import CorpusDraw
from chiscope.store.corpus.streams import InOrder, Shuffled, Survey
from chiscope.store.folder import Folder
from chiscope.store.shards import StoredShards

SAMPLE, SHARD, CHARACTERS = 2000, 1024, 1 << 16


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak_mib: int
    documents: int


def write_corpus(path, documents):
    """Rows like Dolma's: about 3.5 kB of words by Zipf's law, in lines, with some metadata."""
    random = np.random.default_rng(0)
    letters = np.array(list("etaoinshrdlcumwfgypb"))
    words = ["".join(random.choice(letters, 2 + int(np.log(i + 1) / 2))) for i in range(30_000)]
    words[20], words[90], words[300] = ".\n", '"so"', "it’s"
    odds = 1 / np.arange(3, len(words) + 3)
    pool = np.array(words, object)[random.choice(len(words), 8_000_000, p=odds / odds.sum())]
    lengths = random.lognormal(6.05, 1, documents).clip(5, 50_000).astype(int)
    with pa.CompressedOutputStream(str(path), "zstd") as file:
        for number, length in enumerate(lengths):
            start = random.integers(len(pool) - length)
            row = {
                "id": random.bytes(16).hex(),
                "text": " ".join(pool[start : start + length].tolist()),
                "metadata": {"url": f"https://example.org/{number}", "quality": random.random()},
            }
            file.write(orjson.dumps(row) + b"\n")
        return file.tell()


def chiscope_reader(path, task):
    spec = CorpusSet(files=path, documents=SAMPLE if task == "sample" else None)

    def read():
        (sampler,) = CorpusDraw("web", spec, CHARACTERS, 0).samplers.values()
        stream = InOrder(tuple(sampler.files), spec, None, CHARACTERS)
        return sum(bool(document.text) for document, _ in stream.scan(Survey()))

    def draw():
        with tempfile.TemporaryDirectory() as output:
            return sum(piece.documents for piece in stored_pieces(spec, Folder(output)))

    pa.array(["pyarrow imports pandas at its first array"])
    return read if task == "read" else draw


def stored_pieces(spec, folder):
    """What a run's stages do, in one process."""
    corpus, surveys = CorpusDraw("web", spec, CHARACTERS, 0), {}
    corpus.peek()

    def surveyed(streams):
        if missing := [stream for stream in streams if stream.name not in surveys]:
            raise NotSurveyed(missing)
        return [surveys[stream.name] for stream in streams]

    while True:
        try:
            pieces = corpus.pieces(surveyed, None)
            break
        except NotSurveyed as missing:
            surveys |= {stream.name: stream.survey(folder, SHARD) for stream in missing.streams}
    for stream, documents, survey in pieces:
        if isinstance(stream, Shuffled):
            shards = StoredShards([]).cover(stream.name, documents, SHARD)
            stream.store(folder, shards, survey.documents)
    return pieces


def datasets_reader(path, task, batched):
    os.environ.update(HF_HUB_OFFLINE="1", HF_HOME=str(Path(path).parent / "hf"))
    import datasets

    def texts():
        rows = datasets.load_dataset("json", data_files=path, split="train", streaming=True)
        if batched:
            batches = rows.select_columns("text").with_format("arrow").iter(1000)
            return (text for batch in batches for text in batch["text"].to_pylist())
        return (row["text"] for row in rows)

    def sample():
        """A reservoir: `shuffle` and `take` would draw from the top of the file only."""
        kept, slots = [], np.random.default_rng(0).random(1 << 20).tolist()
        for seen, text in enumerate(texts(), 1):
            if seen <= SAMPLE:
                kept.append(text)
            elif (slot := int(slots[seen] * seen)) < SAMPLE:
                kept[slot] = text
        return len(kept)

    return sample if task == "sample" else lambda: sum(map(bool, texts()))


def measure(reader, *arguments):
    work = reader(*arguments)
    wall, cpu = time.perf_counter(), time.process_time()
    documents = work()
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    return Cost(wall, cpu, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, documents)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=int, default=150_000, help="in the larger file")
    documents = parser.parse_args().documents
    with tempfile.TemporaryDirectory() as folder:
        small, large = (f"{folder}/{name}.jsonl.zst" for name in ("small", "large"))
        apart(write_corpus, small, documents // 10)
        inflated, stored = apart(write_corpus, large, documents), os.path.getsize(large)
        print(f"{documents:,} documents: {inflated / 1e6:.0f} MB, stored in {stored / 1e6:.0f} MB")
        print(f"{'':34}wall s   CPU s   peak MiB   chiscope's speed-up: wall, CPU")
        for task in ("read", "sample"):
            own = apart(measure, chiscope_reader, large, task)
            show(f"{task}: chiscope", own)
            for name, batched in (("rows", False), ("Arrow batches", True)):
                peer = apart(measure, datasets_reader, large, task, batched)
                assert peer.documents == own.documents
                ratios = f"{peer.wall / own.wall:.2f}×, {peer.cpu / own.cpu:.2f}×"
                show(f"{task}: datasets, {name}", peer, ratios)
        show("store all: chiscope", apart(measure, chiscope_reader, large, "store all"))
        for task in ("sample", "store all"):
            show(f"{task}: chiscope, a tenth", apart(measure, chiscope_reader, small, task))


def show(name, cost, ratios=""):
    print(f"{name:34}{cost.wall:6.2f}{cost.cpu:8.2f}{cost.peak_mib:11}   {ratios}", flush=True)


if __name__ == "__main__":
    main()
