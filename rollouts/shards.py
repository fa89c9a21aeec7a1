"""A study's text shards from a generator's tokens: sampled, true continuations, or imported."""

import json
import math
from collections.abc import Callable, Sequence
from threading import RLock
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from chiscope.capture.devices import hardware
from chiscope.capture.tokens import DocumentTokenizer
from chiscope.configs.bundled import calibration_texts
from chiscope.configs.sets import RolloutSet
from chiscope.rollouts.engine import open_engine
from chiscope.rollouts.gates import has_passed
from chiscope.rollouts.parity import parity_report
from chiscope.rollouts.prompts import Completion, Prompt
from chiscope.rollouts.rendering import Renderer, origins
from chiscope.rollouts.settings import Imported, Prompted, Rollouts
from chiscope.rollouts.transformers_engine import TransformersEngine
from chiscope.rollouts.vocabulary import Vocabulary
from chiscope.store.folder import Folder
from chiscope.store.hashing import fingerprint, uniform
from chiscope.store.pretrained import load_config, positions
from chiscope.store.rollouts import RolloutShard
from chiscope.store.shards import Shard
from chiscope.store.texts import TEXTS, Document, write_texts

_OTHER_TOKENIZER_MARGIN = 1.5
"""How two tokenizers compare varies with the text, by up to about this much."""


class RolloutSampler:
    def __init__(
        self,
        rollouts: Rollouts,
        engine: str,
        device: torch.device,
        gpus: int = 1,
        steer: Callable[[Any, Any], None] | None = None,
    ) -> None:
        """`steer` edits the `transformers` engine's model, given it and its tokenizer."""
        self.rollouts, self.device, spec = rollouts, device, rollouts.spec
        self.vocabulary = Vocabulary(rollouts.generator, spec)
        self.renderer = Renderer(self.vocabulary, spec)
        self.length = rollout_length(rollouts, self.vocabulary)
        self.context = self.renderer.context(self.length)
        self.engine = open_engine(
            engine, rollouts.generator, self.context, device, gpus, spec.precision
        )
        self._steer, self._gate = steer, RLock()

    def store(self, folder: Folder, job: Prompted) -> str:
        """Returns the engine's name. Empty rollouts are stored, so that they can be counted."""
        documents, prompts = self._prompts(folder, job)
        self._start_steering(folder, list(prompts.values()))
        completions = self.engine.generate(list(prompts.values()))
        if completions:
            self._check_parity(folder, list(zip(prompts.values(), completions, strict=True)))
        outputs = {row: done.ids for row, done in zip(prompts, completions, strict=True)}
        vocabulary = self.vocabulary
        documents = [_written(d, outputs.get(i, []), vocabulary) for i, d in enumerate(documents)]
        start = " ".join(vocabulary.names(self.renderer.head)) or None
        made_by = _made_by(self.engine.name, vocabulary, self.length, start)
        write_texts(folder, job.shard, documents, made_by)
        return self.engine.name

    def _prompts(self, folder: Folder, job: Prompted) -> tuple[list[Document], dict[int, Prompt]]:
        """The shard's documents, and by row, the prompts of those that have one."""
        rollouts, stop, first = self.rollouts, self.vocabulary.stop, job.shard.start
        if not job.prompts:
            indices, head = range(first, job.shard.stop), self.renderer.head
            prompts = {
                i - first: Prompt(head, self.length, rollouts.seed_of(i), stop) for i in indices
            }
            return [Document(f"{rollouts.name}-{index}", "") for index in indices], prompts
        documents, prompts = _read_prompts(folder, job), {}
        found = (origins(document.text, rollouts.spec.mode) for document in documents)
        given = {row: own[0] for row, own in enumerate(found) if own}
        for row, (ids, skipped) in zip(given, self.renderer(list(given.values())), strict=True):
            if not skipped:
                seed = rollouts.seed_of(first + row, documents[row].id)
                prompts[row] = Prompt(ids, min(self.length, self.context - len(ids)), seed, stop)
        return documents, prompts

    def _start_steering(self, folder: Folder, prompts: list[Prompt]) -> None:
        """Teacher forcing knows no edits, so the engine passes its gate before they are made."""
        with self._gate:
            if self._steer and (first := prompts[:2]):
                self._check_parity(
                    folder, list(zip(first, self.engine.generate(first), strict=True))
                )
                assert isinstance(self.engine, TransformersEngine)
                self._steer(self.engine.model, self.vocabulary.tokenizer)
                self._steer = None

    def _check_parity(self, folder: Folder, sampled: list[tuple[Prompt, Completion]]) -> None:
        """Once for a model, an engine and a kind of machine, before any of its text is stored."""
        engine, generator, tolerance = (
            self.engine,
            self.rollouts.generator,
            self.rollouts.spec.parity,
        )
        subject = (generator.identity, engine.name, engine.dtype, hardware(self.device), tolerance)
        name = f"calibrations/parity-{fingerprint(subject)}.json"
        with self._gate:
            if not has_passed(folder, name):
                report = parity_report(engine, generator, self.device, sampled, tolerance)
                report.enforce(folder, name)


def store_true_continuations(folder: Folder, rollouts: Rollouts, jobs: Sequence[Prompted]) -> int:
    """What follows each prefix in its document, cut and decoded as the rollout after it is."""
    vocabulary, prefix = Vocabulary(rollouts.generator, rollouts.spec), rollouts.spec.prefix_tokens
    renderer = Renderer(vocabulary, rollouts.spec)
    length = renderer.context(rollout_length(rollouts, vocabulary)) - renderer.longest
    tokenizer = DocumentTokenizer(rollouts.generator, prefix + length, prepend_bos=False)
    for job in jobs:
        documents = _read_prompts(folder, job)
        tokens, cuts = tokenizer([document.text for document in documents])
        rests = (ids[prefix:].tolist() for ids in tokens)
        documents = [
            document._replace(text=vocabulary.text(rest)[0], cut_off=cut or document.cut_off)
            for document, rest, cut in zip(documents, rests, cuts, strict=True)
        ]
        write_texts(folder, job.shard, documents)
    return sum(len(job.shard) for job in jobs)


def store_imported(folder: Folder, source: Imported, shards: Sequence[Shard]) -> int:
    """The outputs of a rollout shard's conversations."""
    file, model = RolloutShard(source.file.url), source.generator
    spec = RolloutSet(model=model.name, documents=1, remove_tokens=source.spec.remove_tokens)
    vocabulary = Vocabulary(model, spec)
    vocabulary.check_wrote(file)
    rows = file.rows(source.spec.splits)
    rows = rows[np.argsort(uniform(rows.astype(np.uint64), source.seed, source.file.name))]
    wanted = [int(row) for shard in shards for row in rows[shard.start : shard.stop]]
    found = dict(zip(wanted, file.conversations(wanted, vocabulary.size), strict=True))
    engine = " ".join(str(file.meta.get(key) or "") for key in ("engine", "engine_version"))
    made_by = _made_by(engine.strip(), vocabulary, int(file.output_len.max()), None)
    for shard in shards:
        documents = [
            _written(Document(f"{source.file.name}:{r}", ""), found[r].output.tolist(), vocabulary)
            for r in rows[shard.start : shard.stop].tolist()
        ]
        write_texts(folder, shard, documents, made_by)
    return len(wanted)


def rollout_length(rollouts: Rollouts, vocabulary: Vocabulary) -> int:
    """Enough of the generator's tokens to fill `max_tokens` of the encoder's, if it can."""
    own = len(vocabulary.tokenizer.encode(" ".join(calibration_texts()), add_special_tokens=False))
    ratio = own / rollouts.encoder_text_tokens
    wanted = math.ceil(rollouts.max_tokens * (1 if ratio == 1 else ratio * _OTHER_TOKENIZER_MARGIN))
    limit = positions(load_config(rollouts.generator))
    return min(wanted, limit - 1) if limit else wanted


def _read_prompts(folder: Folder, job: Prompted) -> list[Document]:
    columns = ["id", "text", "source", "cluster", "score", "cut_off"]
    table = pa.concat_tables(folder.read_parquet(s.file(TEXTS), columns) for s in job.prompts)
    rows = table.slice(job.shard.start - job.prompts[0].start, len(job.shard)).to_pylist()
    return [Document(**row) for row in rows]


def _written(document: Document, ids: list[int], vocabulary: Vocabulary) -> Document:
    """The document with a model's output in place of its own text."""
    ended = bool(ids) and ids[-1] in vocabulary.stop
    generated = ids[:-1] if ended else ids
    text, retokenized = vocabulary.text(generated)
    cut_off = bool(ids) and not ended
    return document._replace(
        text=text, cut_off=cut_off, generated=generated, retokenized=retokenized
    )


def _made_by(engine: str, vocabulary: Vocabulary, length: int, start: str | None) -> dict[str, str]:
    sampling: dict[str, Any] = {"engine": engine, "length": length, "start": start}
    return {"sampling": json.dumps(sampling | {"stop": vocabulary.names(vocabulary.stop)})}
