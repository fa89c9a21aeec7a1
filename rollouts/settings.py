"""What decides a set's rollouts. Importing this does not import torch."""

from dataclasses import dataclass

from chiscope.configs.sets import RolloutSet
from chiscope.store.checkpoints import ModelRef
from chiscope.store.hashing import digest, fingerprint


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

    @property
    def stream(self) -> str:
        tokens = self.spec.model_dump(include={"start", "stop", "remove_tokens"})
        length = (self.max_tokens, self.encoder_text_tokens)
        return fingerprint(
            "rollouts", self.name, self.generator.identity, tokens, self.seed, length
        )

    def seed_of(self, index: int) -> int:
        """A seed of its own, or replicas would all write the same text after the same prompt."""
        return digest(self.seed, self.name, index) >> 1
