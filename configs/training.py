"""The schema of `chiscope train-sae`."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from chiscope.configs.cluster import Cluster
from chiscope.configs.section import Section
from chiscope.configs.sets import CorpusSet, MixSet, as_corpus

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")
_WARMUP_STEPS = 1000


class Recipe(Section):
    """How one SAE is trained."""

    model: str | None = None
    """A hub name, `name@revision` or a folder."""
    hook: str | None = None
    """What the SAE reads, such as `blocks.8.hook_resid_pre` or `model.layers.8`."""
    expansion: Annotated[int, Field(ge=1, le=1024)] = 32
    """Latents per dimension of the activations."""
    latents: Annotated[int, Field(ge=1, le=1 << 24)] | None = None
    """The number of latents itself, instead of `expansion`."""
    k: PositiveInt = 64
    """Active latents per token, on average over a batch."""
    context: Annotated[int, Field(ge=2, le=131_072)] = 1024
    """A document runs in pieces of this many tokens, or of the model's positions if fewer."""
    prepend_bos: bool | None = None
    """Whether each piece follows a BOS. By default, if the tokenizer adds one by itself."""
    sink_ratio: Annotated[float, Field(gt=1)] | None = 5
    """A token whose residual norm is over this many medians is left out. `null` keeps all."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The model's. `auto` takes the fastest whose activations stay within 3% of float32's."""
    autocast: bool = False
    """Whether the SAE multiplies in bfloat16 while it trains. Its weights stay float32."""
    batch_tokens: PositiveInt = 4096
    """Tokens per step."""
    buffer_tokens: PositiveInt = 262_144
    """The most activations that are held and shuffled together."""
    learning_rate: PositiveFloat = 1e-4
    """Adam's, at the end of the warm-up. A cosine takes it down to a tenth at the cap."""
    adam_beta2: Annotated[float, Field(ge=0, lt=1)] = 0.9999
    """Adam's β2."""
    warmup_steps: NonNegativeInt | None = None
    """By default 1,000, or a tenth of the steps up to the cap if that is fewer."""
    aux_coefficient: NonNegativeFloat = 1
    """The weight of the loss by which dead latents learn what the others leave unexplained."""
    dead_steps: PositiveInt = 1000
    """A latent is dead once it has been silent for more than this many steps."""
    validation_tokens: Annotated[int, Field(ge=64)] = 2_000_000
    """How much text is held out."""
    validate_every: PositiveInt = 8_000_000
    """Training tokens between two measurements of the held-out explained variance."""
    patience: PositiveInt = 3
    """Training stops after this many measurements in a row without a gain."""
    min_gain: NonNegativeFloat = 0.0005
    """How far explained variance must rise above the last gain's to count as one."""
    floor_tokens: NonNegativeInt = 64_000_000
    """A plateau stops nothing before this."""
    cap_tokens: PositiveInt = 400_000_000
    """Training stops here, whatever the floor and the curve."""
    loss_tokens: PositiveInt = 262_144
    """The held-out tokens on which the export is verified and spliced into the model."""

    @property
    def steps(self) -> int:
        """Up to the cap."""
        return self.cap_tokens // self.batch_tokens

    @property
    def warmup(self) -> int:
        usual = min(_WARMUP_STEPS, self.steps // 10)
        return usual if self.warmup_steps is None else self.warmup_steps

    def problem(self) -> str | None:
        """What is wrong, once the defaults are filled in."""
        if not self.model or not self.hook:
            return f"{'hook' if self.model else 'model'} is required"
        if self.latents and self.k > self.latents:
            return f"k: {self.k} is more than the {self.latents} latents"
        for name in ("cap_tokens", "buffer_tokens", "validate_every"):
            if getattr(self, name) < self.batch_tokens:
                return f"{name} is less than batch_tokens, {self.batch_tokens:,}"
        if self.warmup >= self.steps:
            return f"warmup_steps: training has only {self.steps:,} steps up to cap_tokens"
        return None


def _kind(given: Any) -> str:
    keys = given if isinstance(given, dict) else getattr(given, "__dict__", {})
    return "<sources>" if "sources" in keys else "<files>"


AnyCorpus = Annotated[
    Annotated[CorpusSet, Tag("<files>")] | Annotated[MixSet, Tag("<sources>")], Discriminator(_kind)
]


class Training(Recipe):
    """SAEs to train on one corpus. Its own recipe gives their defaults."""

    output: Annotated[str, Field(min_length=1)]
    """A path or any fsspec URL. Each SAE becomes a folder in it."""
    corpus: Annotated[AnyCorpus, BeforeValidator(as_corpus)]
    """Files or a mix, as in a study's sets."""
    max_tokens: Annotated[int, Field(ge=2, le=131_072)] = 131_072
    """Where documents are cut."""
    saes: Annotated[dict[str, Recipe], Field(min_length=1, max_length=256)] = {"sae": Recipe()}
    """The SAEs by name, each with the settings in which it differs."""
    checkpoint_minutes: NonNegativeFloat = 10
    """The most training that a crash loses."""
    seed: NonNegativeInt = 0
    """Decides the sample, the held-out documents, the order of tokens and the first weights."""
    cluster: Cluster = Cluster()
    """How the work is spread."""

    def recipes(self) -> dict[str, Recipe]:
        """The SAEs, with the defaults filled in."""
        defaults = self.model_dump(include=set(Recipe.model_fields))
        recipes = {}
        for name, own in self.saes.items():
            given = own.model_dump(exclude_unset=True)
            width = {"latents": None} if "expansion" in given else {}
            recipes[name] = Recipe.model_validate(defaults | width | given)
        return recipes

    @model_validator(mode="after")
    def _check_recipes(self) -> Self:
        for name, recipe in self.recipes().items():
            if not _NAME.fullmatch(name):
                raise ValueError(
                    f"saes: {name!r} names a folder, so use only letters, digits and _ . -"
                )
            if problem := recipe.problem():
                is_named = "saes" in self.model_fields_set
                raise ValueError(f"saes.{name}: {problem}" if is_named else problem)
        if len({name.lower() for name in self.saes}) < len(self.saes):
            raise ValueError("saes: two names differ only by case, and may be one folder")
        return self
