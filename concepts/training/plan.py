"""What decides one SAE, and where its files are. Importing this does not import torch."""

from dataclasses import dataclass
from functools import cached_property

from chiscope.configs.training import Recipe
from chiscope.store.checkpoints import ModelRef
from chiscope.store.hashing import fingerprint
from chiscope.store.shards import Shard

CHECKPOINTS, TRAINED = "checkpoints", "trained"
CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
META, HISTORY, PLOT = "train_meta.json", "val_history.json", "val_history"


@dataclass(frozen=True)
class TrainingPlan:
    model: ModelRef
    recipe: Recipe
    texts: tuple[tuple[Shard, int], ...]
    """Text shards, each with how many of its first documents are taken."""
    max_tokens: int
    seed: int

    @cached_property
    def fingerprint(self) -> str:
        """It does not depend on the SAE's name, or on how the corpus is cut into shards."""
        streams = {shard.stream: shard.start + count for shard, count in sorted(self.texts)}
        recipe = self.recipe.model_dump(exclude={"model"})
        return fingerprint("sae", self.model.identity, recipe, streams, self.max_tokens, self.seed)

    @property
    def checkpoint_file(self) -> str:
        return f"{CHECKPOINTS}/{self.fingerprint}.zip"

    @property
    def progress_file(self) -> str:
        """What the actor last said of its work. Only the driver's display rests on it."""
        return f"{CHECKPOINTS}/{self.fingerprint}.json"

    def trained_file(self, name: str) -> str:
        """`META` is written last, and so marks the SAE as done."""
        return f"{TRAINED}/{self.fingerprint}/{name}"
