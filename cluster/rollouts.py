"""Runs `chiscope rollouts` from wherever it stands. Ray starts only if there is work for it."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any, NoReturn

import numpy as np
import pyarrow as pa

from chiscope.cluster.job import Job
from chiscope.cluster.progress import Progress
from chiscope.cluster.repair import repairing
from chiscope.cluster.worker import Seat
from chiscope.configs.rollouts import Generation, RolloutsConfig
from chiscope.configs.sets import SPLITS
from chiscope.rollouts.gates import has_passed
from chiscope.rollouts.waves import ENTRIES, Wave
from chiscope.store.corpus.sets import PROMPTS
from chiscope.store.hashing import digest
from chiscope.store.output import Output
from chiscope.store.rollouts import MANIFEST, RolloutShard
from chiscope.store.shards import Shard
from chiscope.store.tensors import BadTensors
from chiscope.store.texts import TEXTS

_FIRST_ROUND, _LARGEST_ROUND = 4096, 1 << 18
_REMADE = ("surveys/", "texts/", "seeds/", "gates/")
_CPU_SHARD, _GPU_SHARD = 64, 2048
_CHARACTERS, _CHARACTERS_PER_TOKEN = 1 << 16, 32


def run_rollouts(config: RolloutsConfig, progress: Progress | None = None) -> dict[str, Any]:
    """Samples what is not stored yet, and returns the manifest."""
    job = Job(config.output, config.cluster, progress, ENTRIES, "rollouts")
    runner = WaveRunner(config, job)
    with job:
        return runner.run()


@dataclass(frozen=True)
class Generate:
    output: Output
    wave: Wave
    pilot: Sequence[Shard]
    gpus: int

    def open(self, seat: Seat) -> Callable[[Shard], str]:
        from chiscope.rollouts.generation import WaveSampler

        sampler = WaveSampler(self.wave, self.output.open(), seat.device(), self.gpus)
        sampler.pass_gates(self.pilot)
        return sampler.store


class WaveRunner:
    def __init__(self, spec: Generation, job: Job) -> None:
        """Finds all that the settings name, and writes nothing."""
        self.spec, self.job, self.folder = spec, job, job.folder
        if spec.prompts:
            job.find({PROMPTS: spec.prompt_corpus(spec.documents)})
        self.wave, self.ledger = Wave.of(spec, job.folder, job.entries)

    def run(self) -> dict[str, Any]:
        return repairing(self.job, self._run, _REMADE)

    def _run(self) -> dict[str, Any]:
        seeds = self._stored_seeds() or self._choose()
        files = {shard: self.wave.file(shard, self.spec.documents) for shard in seeds}
        stored = self._describe(list(files.values()))
        if left := [shard for shard, file in files.items() if file not in stored]:
            self._generate(left, seeds)
            stored |= self._describe([files[shard] for shard in left])
        shards = [stored[file] for file in files.values()]
        freshness = self.folder.read_json(self.wave.report("freshness"))
        if freshness["chosen"] < self.spec.documents:
            self.job.progress.note(
                f"The prompts give only {freshness['chosen']:,} seeds. All are taken."
            )
        manifest = {
            "settings": self.spec.model_dump(mode="json"),
            "gates": self.wave.report("*"),
            "skipped_seeds": freshness["skipped"],
            "counts": total([each["counts"] for each in shards]),
            "splits": total([each["splits"] for each in shards]),
            "shards": shards,
        }
        self.folder.write_json(MANIFEST, manifest)
        return manifest

    def _stored_seeds(self) -> list[Shard]:
        """No shards, unless they were chosen for this many `documents`, and passed their gates."""
        name, stored = self.wave.report("freshness"), self.wave.stored_seeds(self.folder)
        if not has_passed(self.folder, name):
            return []
        report = self.folder.read_json(name)
        shards = stored.cover(self.wave.stream, report["chosen"], report["chosen"])
        is_whole = report["asked"] == self.spec.documents and all(s in stored for s in shards)
        return shards if is_whole else []

    def _choose(self) -> list[Shard]:
        from chiscope.rollouts.seeds import SeedChooser  # it imports transformers, which is slow

        @cache
        def shard_size() -> int:
            return self.job.settings.shard_documents or (
                _GPU_SHARD if self.job.compute.machines.use_gpus else _CPU_SHARD
            )

        SeedChooser(self.wave, self.ledger).store(self.folder, self._documents(), shard_size)
        return self._stored_seeds()

    def _documents(self) -> Iterator[tuple[str, str | None]]:
        """The texts and clusters of the prompts, in a random order that no count changes.

        How many rows give enough seeds is not known beforehand. So ever larger samples are read,
        each of which contains the last, and what each adds is shuffled.
        """
        spec, size, taken = self.spec, _FIRST_ROUND, Counter[str]()
        characters = max(_CHARACTERS, _CHARACTERS_PER_TOKEN * spec.prefix_tokens)
        while spec.prompts:
            corpus = {PROMPTS: spec.prompt_corpus(size)}
            read = self.job.read(self.job.find(corpus, spec.seed, characters), _no_tokenizer)
            tables = []
            for shard, stop in read[PROMPTS]:
                start, stop = max(shard.start, taken[shard.stream]), min(shard.stop, stop)
                if start < stop:
                    table = self.folder.read_parquet(shard.file(TEXTS), ["id", "text", "cluster"])
                    tables.append(table[start - shard.start : stop - shard.start])
                    taken[shard.stream] = stop
            if tables:
                table = pa.concat_tables(tables).combine_chunks()
                keys = np.array([digest(spec.seed, n) for n in table["id"].to_pylist()], np.uint64)
                for row in np.argsort(keys, kind="stable").tolist():
                    yield table["text"][row].as_py(), table["cluster"][row].as_py()
            if taken.total() < size:
                return
            size += min(3 * size, _LARGEST_ROUND)

    def _generate(self, shards: list[Shard], seeds: list[Shard]) -> None:
        compute, progress, count = self.job.compute, self.job.progress, self.spec.documents
        gpus = compute.machines.generator_gpus
        pilot = [shard for shard in seeds if shard.start < self.spec.gates.pilot]
        workload, engines = Generate(self.job.output, self.wave, pilot, gpus), set()
        sizes = {shard: min(shard.stop, count) - shard.start for shard in shards}
        done = compute.pool.map(workload, compute.machines.shape(gpus), shards, _described)
        with progress.stage("Sampling", sum(sizes.values()), "rollouts") as advance:
            for shard, engine in done:
                engines.add(engine)
                advance(sizes[shard])
        if any(engine.startswith("vllm") for engine in engines):
            compute.pool.release()  # vLLM gives memory back only when its process ends

    def _describe(self, files: list[str]) -> dict[str, dict[str, Any]]:
        """Those of the files that are stored and whole. One that is damaged is removed."""

        def describe(name: str) -> dict[str, Any] | None:
            try:
                shard = RolloutShard(self.folder.url(name))
            except BadTensors as damage:
                self.job.progress.fault(f"{damage} It is being made again.")
                self.folder.remove(name)
                return None
            splits = {split: len(shard.rows([split])) for split in SPLITS}
            return {"file": name, "counts": shard.meta["counts"], "splits": splits}

        stored = self.folder.names(f"rollouts/{self.wave.stream}").intersection(files)
        with ThreadPoolExecutor(1 if self.folder.is_local else 32) as threads:
            return {each["file"]: each for each in threads.map(describe, stored) if each}


def total(counts: Sequence[dict[str, int]]) -> dict[str, int]:
    return {key: sum(each[key] for each in counts) for key in counts[0]}


def _described(shard: Shard) -> str:
    return f"Sampling rollouts {shard.start} to {shard.stop - 1}"


def _no_tokenizer() -> NoReturn:
    raise AssertionError("Only a mix is weighed by tokens.")
