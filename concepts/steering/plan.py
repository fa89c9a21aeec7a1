"""What decides an experiment's results. Importing this does not import torch."""

from dataclasses import dataclass
from functools import cached_property

from chiscope.concepts.steering.pairs import Pair, read_pairs
from chiscope.configs.errors import UserError
from chiscope.configs.steering import Edit, Steering
from chiscope.store.checkpoints import ModelRef, SaeRef, find_model, find_sae
from chiscope.store.hashing import fingerprint

STEERING = "steering"


def find_sae_and_model(sae: str, model: str | None) -> tuple[SaeRef, ModelRef]:
    found = find_sae(sae)
    if not (name := model or found.model):
        raise UserError(f"model is required, since the SAE {sae} does not name its own.")
    return found, find_model(name)


@dataclass(frozen=True)
class SteeringPlan:
    sae: SaeRef
    model: ModelRef
    pairs: tuple[Pair, ...]
    prefix: str
    precision: str
    sink_ratio: float | None
    check_fit: bool

    @classmethod
    def of(cls, settings: Steering) -> "SteeringPlan":
        pairs = tuple(read_pairs(settings.pairs, settings.first, settings.second))
        rest = (settings.prefix, settings.precision, settings.sink_ratio, settings.check_fit)
        sae, model = find_sae_and_model(settings.sae, settings.model)
        sae.check_ids("concepts", settings.concepts)
        return cls(sae, model, pairs, *rest)

    @cached_property
    def fingerprint(self) -> str:
        texts = (self.prefix, [list(pair) for pair in self.pairs])
        settings = (self.precision, self.sink_ratio, self.check_fit)
        return fingerprint(self.sae.identity, self.model.identity, texts, settings)

    @property
    def estimates_file(self) -> str:
        return f"{STEERING}/trials/{self.fingerprint}/estimates.parquet"

    def trial_file(self, edit: Edit | None) -> str:
        """Every pair's scores under one edit, or under none."""
        name = fingerprint(edit.model_dump(exclude={"sae"})) if edit else "unedited"
        return f"{STEERING}/trials/{self.fingerprint}/{name}.parquet"
