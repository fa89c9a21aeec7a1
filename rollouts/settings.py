"""What decides a set's rollouts. Importing this does not import torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from chiscope.configs.errors import UserError
from chiscope.configs.sets import RolloutSet, ShardSet
from chiscope.configs.steering import Edit
from chiscope.store.checkpoints import ModelRef, SaeRef, find_model
from chiscope.store.corpus.listing import CorpusFile
from chiscope.store.corpus.sampling import allocate
from chiscope.store.hashing import digest, fingerprint
from chiscope.store.rollouts import RolloutShard, find_shards, writer_of
from chiscope.store.shards import Shard


@dataclass(frozen=True)
class Steering:
    """The edits that a generator writes under."""

    edits: list[tuple[SaeRef, list[Edit]]]
    sink_ratio: float | None
    check_fit: bool

    @property
    def identity(self) -> str:
        edits = [
            (s.identity, [e.model_dump(exclude={"sae"}) for e in own]) for s, own in self.edits
        ]
        return fingerprint(edits, self.sink_ratio)


@dataclass(frozen=True)
class Rollouts:
    """An endless stream of rollouts. Which engine samples them does not change their law."""

    name: str
    generator: ModelRef
    spec: RolloutSet
    seed: int
    max_tokens: int
    """How many of the encoder's tokens a rollout should be able to fill."""
    encoder_text_tokens: int
    """The length of the calibration text in the encoder's tokens."""
    steering: Steering | None = None

    @property
    def stream(self) -> str:
        keys = {"start", "stop", "remove_tokens"}
        keys |= {"precision"} if self.spec.precision != "auto" else set()
        length = (self.max_tokens, self.encoder_text_tokens)
        settings = self.spec.model_dump(include=keys)
        settings |= {"steer": self.steering.identity} if self.steering else {}
        return fingerprint(
            "rollouts", self.name, self.generator.identity, settings, self.seed, length
        )

    def stream_after(self, prompts: str, *, is_true: bool = False) -> str:
        """The stream with a rollout, or a true continuation, for each of a stream of prompts."""
        spec = self.spec
        limit = spec.max_prompt_tokens if spec.mode == "chat" else spec.prefix_tokens
        return fingerprint(self.stream, spec.mode, limit, prompts, is_true)

    def seed_of(self, index: int, *prompt_id: str) -> int:
        """A seed of its own, or replicas would all write the same text after the same prompt."""
        return digest(self.seed, self.name, index, *prompt_id) >> 1


class Prompted(NamedTuple):
    """A shard to be made, and the stored shards that hold the prompts of the same indices."""

    shard: Shard
    prompts: Sequence[Shard] = ()


@dataclass(frozen=True)
class Imported:
    """The conversations of one rollout shard, in a seeded order, as a stream of texts."""

    file: CorpusFile
    generator: ModelRef
    spec: ShardSet
    seed: int

    @property
    def stream(self) -> str:
        settings = self.spec.model_dump(include={"splits", "remove_tokens"})
        return fingerprint("imported", self.file, self.generator.identity, settings, self.seed)


def imported(name: str, spec: ShardSet, seed: int) -> list[tuple[Imported, int]]:
    """A set's streams, each with how many of its documents the set takes."""
    files = find_shards(spec.shards)
    shards = [RolloutShard(file.url) for file in files]
    model = find_model(spec.tokenizer) if spec.tokenizer else writer_of(shards, "tokenizer")
    counts = np.array([len(shard.rows(spec.splits)) for shard in shards], np.float64)
    if not counts.any():
        raise UserError(f"sets.{name}: the shards have no rollout in {', '.join(spec.splits)}.")
    quotas = allocate(min(spec.documents or 1 << 62, int(counts.sum())), counts, caps=counts)
    streams = (Imported(file, model, spec, digest(seed, name)) for file in files)
    return [(each, quota) for each, quota in zip(streams, quotas.tolist(), strict=True) if quota]
