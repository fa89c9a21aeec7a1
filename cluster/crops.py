"""The crop pool of `chiscope pairs`: what it must keep clear of, and where it is stored."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from chiscope.capture.crops import audit_diversity, crop_pool
from chiscope.capture.spans import usable
from chiscope.cluster.job import Job
from chiscope.configs.errors import UserError
from chiscope.configs.pairs import Crops
from chiscope.store.checkpoints import ModelRef
from chiscope.store.corpus.listing import CorpusFile
from chiscope.store.hashing import fingerprint
from chiscope.store.pairs import Pairs, PairShard
from chiscope.store.rollouts import RolloutShard

Manifest = dict[str, Any]
Sources = Mapping[CorpusFile, RolloutShard]


class Cropper:
    def __init__(self, crops: Crops, job: Job, model: ModelRef) -> None:
        """Finds the other outputs that the settings name, and writes nothing."""
        self.crops, self.job, self.folder, self.model = crops, job, job.folder, model
        self.other_spans, self.other_pools = map(self._others, (crops.spans_of, crops.earlier))
        for other in self.other_spans:
            if other.manifest["settings"]["split"] == crops.split:
                raise UserError(f"crops.split: {other.folder.url()} has pairs of {crops.split}.")
        self.earlier_texts = {t for p in self.other_pools for t in p.crops()["text"].to_pylist()}

    def pool(self, sources: Sources, shards: list[Manifest]) -> Manifest:
        """Cuts it unless it is stored, and audits it. `shards` are this run's pairs."""
        crops = self.crops
        others = [shard for other in self.other_spans for shard in other.manifest["shards"]]
        inputs = (
            crops.model_dump(include={"split", "window", "validation", "seed", "deduplicate"}),
            (self.model.identity, list(sources)),
            [shard["sha256"] for shard in shards + others],
            [other.manifest["crops"]["fingerprint"] for other in self.other_pools],
        )
        name = f"crops/{fingerprint(inputs)}"
        if not all(self.folder.exists(name + ending) for ending in (".parquet", ".json")):
            with self.job.progress.stage("Cutting crops", 1, "pools") as advance:
                self._cut(name, sources, shards)
                advance(1)
        report = self.folder.read_json(f"{name}.json")
        texts = self.folder.read_parquet(report["file"], ["text"])["text"].to_pylist()
        return report | {"repeats": audit_diversity(texts, crops.uses_per_epoch, crops.max_repeat)}

    def _cut(self, name: str, sources: Sources, shards: list[Manifest]) -> None:
        from chiscope.rollouts.vocabulary import (
            Vocabulary,  # it imports transformers, which is slow
        )

        crops = self.crops
        vocabulary, skipped = Vocabulary.of(self.model), Counter(looping=0, thinking=0)
        words, size = vocabulary.tokenizer, vocabulary.size
        conversations = chain.from_iterable(
            usable(shard, shard.rows([crops.split]).tolist(), words, size, skipped).values()
            for shard in sources.values()
        )
        own = (PairShard(self.folder.url(shard["file"])) for shard in shards)
        training = chain(own, *(other.shards() for other in self.other_spans))
        pool, report = crop_pool(conversations, training, self.earlier_texts, crops, words)
        if not report["counts"]["windows"]:
            raise UserError(
                f"crops: no usable output in {crops.split} has the {crops.window} tokens of a "
                "window. Choose another `crops.split` or a smaller `crops.window`."
            )
        self.folder.write_parquet(f"{name}.parquet", pool)
        self.folder.write_json(
            f"{name}.json", report | {"file": f"{name}.parquet", "skipped": skipped}
        )

    def _others(self, outputs: Sequence[str]) -> list[Pairs]:
        others = [Pairs(output) for output in outputs]
        if any(other.folder.url() == self.folder.url() for other in others):
            raise UserError("crops: `spans_of` and `earlier` name other outputs than this one.")
        return others
