"""Samples the shards of a wave, behind the gates that need an engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from chiscope.capture.devices import hardware
from chiscope.configs.bundled import calibration_texts
from chiscope.configs.sets import SPLITS
from chiscope.rollouts.engine import open_engine
from chiscope.rollouts.gates import Report
from chiscope.rollouts.parity import parity_report
from chiscope.rollouts.prompts import Completion, Prompt
from chiscope.rollouts.rendering import Renderer
from chiscope.rollouts.vllm_engine import VllmEngine
from chiscope.rollouts.vocabulary import Vocabulary, tokenizer_sha
from chiscope.rollouts.waves import SEEDS, Wave
from chiscope.store.folder import Folder
from chiscope.store.hashing import digest, fingerprint
from chiscope.store.rollouts import Conversation, rollout_bytes
from chiscope.store.shards import Shard

_FEWEST_JUDGED = 32
"""In a smaller shard, a share is too noisy to stop a run."""

_Row = dict[str, Any]


class WaveSampler:
    """Several threads may store shards at once, which keeps vLLM's batch full between shards."""

    def __init__(self, wave: Wave, folder: Folder, device: torch.device, gpus: int = 1) -> None:
        self.wave, self.spec, self.folder, self.device = wave, wave.spec, folder, device
        self.vocabulary = Vocabulary(wave.generator, wave.spec)
        self.context = Renderer(self.vocabulary, wave.spec).context(wave.spec.length)
        self.engine = open_engine(
            wave.spec.engine, wave.generator, self.context, device, gpus, wave.spec.precision
        )
        self._piloted: dict[int, Completion] = {}

    def pass_gates(self, shards: Sequence[Shard]) -> None:
        """Samples the first seeds as a pilot, unless just such a worker has passed before."""
        spec, engine, folder = self.spec, self.engine, self.folder
        limits = (spec.gates.model_dump(), spec.parity)
        subject = {"subject": fingerprint(engine.name, engine.dtype, hardware(self.device), limits)}
        names = [self.wave.report(gate) for gate in ("tokenizer", "parity", "lengths")]
        stored = (folder.read_json(name) if folder.exists(name) else {} for name in names)
        if all((subject | {"passed": True}).items() <= report.items() for report in stored):
            return

        def enforce(report: Report) -> None:
            report.measured.update(subject)
            report.enforce(folder, self.wave.report(report.gate))

        rows = self._rows(shards, min(spec.gates.pilot, spec.documents))
        enforce(self._tokenizer_report(rows))
        prompts = [self._prompt(row) for row in rows]
        done = engine.generate(prompts)
        sampled = list(zip(prompts, done, strict=True))
        enforce(parity_report(engine, self.wave.generator, self.device, sampled, spec.parity))
        enforce(self._judge(rows, done)[1])
        self._piloted = {row["seed_hash"]: each for row, each in zip(rows, done, strict=True)}

    def store(self, shard: Shard) -> str:
        """Returns the engine's name."""
        rows = self._rows([shard], self.spec.documents)
        left = [row for row in rows if row["seed_hash"] not in self._piloted]
        new = iter(self.engine.generate([self._prompt(row) for row in left]))
        done = [self._piloted.get(row["seed_hash"]) or next(new) for row in rows]
        kept, report = self._judge(rows, done)
        if report.problem and len(rows) >= _FEWEST_JUDGED:
            report.enforce(self.folder, self.wave.report(f"lengths-{shard.start:09d}"))
        logprobs = [done[row].logprobs for row in kept]
        content = rollout_bytes(list(kept.values()), logprobs, self._meta(report.measured))
        self.folder.write(self.wave.file(shard, self.spec.documents), content, once=True)
        return self.engine.name

    def _rows(self, shards: Sequence[Shard], stop: int) -> list[_Row]:
        tables = (self.folder.read_parquet(s.file(SEEDS)) for s in shards if s.start < stop)
        return list(pa.concat_tables(tables)[: stop - shards[0].start].to_pylist())

    def _prompt(self, row: _Row) -> Prompt:
        length = min(self.spec.length, self.context - len(row["ids"]))
        seed = digest(self.spec.seed, row["seed_hash"]) >> 1
        return Prompt(row["ids"], length, seed, self.vocabulary.stop)

    def _judge(
        self, rows: list[_Row], done: list[Completion]
    ) -> tuple[dict[int, Conversation], Report]:
        """The conversations that are kept, by row, and the report on length and degeneracy."""
        kept, empty, looping = {}, 0, 0
        for index, (row, (ids, _, _)) in enumerate(zip(rows, done, strict=True)):
            both = np.array(row["ids"] + ids, np.int32)
            conversation = Conversation(both, len(row["ids"]), row["seed_hash"], row["split_id"])
            if self.vocabulary.is_blank(ids):
                empty += 1
            elif conversation.loops():
                looping += 1
            else:
                kept[index] = conversation
        cut_off = sum(each.ids[-1] not in self.vocabulary.stop for each in done)
        median, gates = float(np.median([len(each.ids) for each in done])), self.spec.gates
        problem = None
        if empty + looping > gates.max_dropped * len(rows):
            problem = (
                f"of {len(rows):,} rollouts, {empty:,} are empty and {looping:,} loop, which is "
                f"over `gates.max_dropped`, {gates.max_dropped:g}. Check `mode` and `stop`."
            )
        elif median < min(gates.min_median_tokens, self.spec.length):
            problem = (
                f"the median rollout has {median:g} tokens, and `gates.min_median_tokens` is "
                f"{gates.min_median_tokens}. Check `mode`, `start` and `stop`."
            )
        elif cut_off > gates.max_cut_off * len(rows):
            problem = (
                f"{cut_off:,} of {len(rows):,} rollouts do not end, which is over "
                f"`gates.max_cut_off`, {gates.max_cut_off:g}. Check `stop` and `max_new_tokens`."
            )
        counts = {
            "seeds": len(rows),
            "conversations": len(kept),
            "prompt_tokens": sum(each.prompt_len for each in kept.values()),
            "output_tokens": sum(len(each.output) for each in kept.values()),
            "empty": empty,
            "looping": looping,
            "cut_off": cut_off,
        }
        return kept, Report("lengths", problem, {"counts": counts, "median_tokens": median})

    def _tokenizer_report(self, rows: list[_Row]) -> Report:
        vocabulary, model = self.vocabulary, self.wave.generator.name
        own = vocabulary.tokenizer
        engines = self.engine.llm.get_tokenizer() if isinstance(self.engine, VllmEngine) else own
        shas = {
            "this machine": vocabulary.sha,
            "the engine": tokenizer_sha(engines),
            "the driver": self.folder.read_json(self.wave.report("renders"))["tokenizer_sha"],
            "`gates.tokenizer_sha`": self.spec.gates.tokenizer_sha or vocabulary.sha,
        }
        # Some models have no embedding for an added token that text never holds.
        largest = max(own.vocab_size - 1, *vocabulary.stop, *(max(row["ids"]) for row in rows))
        problem = None
        if other := next((name for name, sha in shas.items() if sha != vocabulary.sha), None):
            problem = f"{model} has the tokenizer {vocabulary.sha}, but {other} has {shas[other]}."
        elif any(engines.encode(text) != own.encode(text) for text in calibration_texts()):
            problem = f"the engine splits text otherwise than the tokenizer of {model} does."
        elif largest >= vocabulary.size:
            problem = (
                f"the tokenizer of {model} has the token {largest:,}, but the model has only "
                f"{vocabulary.size:,} embeddings. They do not belong together."
            )
        measured = {"tokenizer_sha": vocabulary.sha, "tokens": len(own)}
        return Report("tokenizer", problem, measured | {"embeddings": vocabulary.size})

    def _meta(self, measured: dict[str, Any]) -> dict[str, Any]:
        spec, (engine, version) = self.spec, self.engine.name.split()
        sampling: dict[str, Any] = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "seed": spec.seed}
        sampling |= {"max_new_tokens": spec.length, "stop_token_ids": self.vocabulary.stop}
        sampling |= {"enable_thinking": False} if spec.mode == "chat" else {}
        sampling |= {"prefix_tokens": spec.prefix_tokens} if spec.mode == "continuation" else {}
        return measured | {
            "model_id": self.wave.generator.name,
            "revision": self.wave.generator.revision,
            "mode": spec.mode,
            "engine": engine,
            "engine_version": version,
            "precision": self.engine.dtype,
            "tokenizer_sha": self.vocabulary.sha,
            "sampling": sampling,
            "splits": dict(zip(SPLITS, spec.shares, strict=True)),
        }
