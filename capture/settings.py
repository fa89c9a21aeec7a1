"""What decides a record. Importing this does not import torch, so planning stays quick."""

from dataclasses import dataclass
from typing import Literal

from chiscope.configs.errors import UserError
from chiscope.store.checkpoints import ModelRef, SaeRef
from chiscope.store.folds import Keep
from chiscope.store.hashing import fingerprint
from chiscope.store.sets import HeldOutShare

Layout = Literal["packed", "padded", "single"]
"""How documents share a forward pass: in one row, in a row each, or not at all."""

Dtype = Literal["float32", "bfloat16", "float16"]

MAX_ERROR = 0.03
"""How far a 16-bit type's activations may be from float32's, as the median relative error."""

MIN_EXPLAINED_VARIANCE = 0.5
_MAX_L0_FACTOR = 3


@dataclass(frozen=True)
class Mode:
    """How the model runs. SAEs that agree on it are served by one forward pass."""

    max_tokens: int
    prepend_bos: bool
    layout: Layout
    dtype: Dtype
    float8: bool = False
    """Whether the blocks' linear layers multiply in float8."""

    @property
    def precision(self) -> str:
        return "float8" if self.float8 else self.dtype


@dataclass(frozen=True)
class Request:
    """What a study asks of calibration."""

    model: ModelRef
    sae: SaeRef
    max_tokens: int
    max_tokens_is_set: bool
    """If not, it is lowered to the model's positions instead of being refused."""
    precision: str

    @property
    def file(self) -> str:
        """Where the calibration is stored."""
        tokens = (self.max_tokens, self.max_tokens_is_set)
        name = fingerprint(self.model.identity, self.sae.identity, tokens, self.precision)
        return f"calibrations/{name}.json"

    @property
    def decoder_file(self) -> str:
        return f"dictionaries/{self.sae.identity}.safetensors"


@dataclass(frozen=True)
class Calibration:
    """What was measured for one SAE on the bundled text. The first result stored binds all."""

    mode: Mode
    hook: str
    width: int
    fast_encoder: bool
    """Whether the fast encoder gave the latents of `sae.encode`."""
    median_norm: float
    l0: float
    explained_variance: float
    error: float
    """The median relative error of the activations in `mode.dtype`, against float32."""
    tokenizer: str
    """The fingerprint of the tokenizer."""
    text_tokens: int
    """The length of the calibration text, by which other tokenizers are compared with this one."""
    device: str
    hardware: str

    @property
    def tokenizer_file(self) -> str:
        return f"dictionaries/tokenizer-{self.tokenizer}.json"

    def check_fit(self, sae: SaeRef, model: ModelRef) -> None:
        """Refuses an SAE that was not trained on these activations: its χ would mean nothing."""
        l0_is_off = sae.l0 and not 1 / _MAX_L0_FACTOR <= self.l0 / sae.l0 <= _MAX_L0_FACTOR
        if self.explained_variance >= MIN_EXPLAINED_VARIANCE and not l0_is_off:
            return
        stated = f" (stated: {sae.l0:.0f})" if sae.l0 else ""
        raise UserError(
            f"The SAE {sae.name} does not fit {model.name} at {self.hook}: explained variance is "
            f"{self.explained_variance:.2f} (at least {MIN_EXPLAINED_VARIANCE} is needed) and L0 "
            f"is {self.l0:.0f}{stated}. Check `model` and the SAE's hook, or set check_fit=false."
        )


@dataclass(frozen=True)
class HookCalibration:
    """What was measured at a hook that has no SAE yet. The fields are as in `Calibration`."""

    mode: Mode
    hook: str
    dimensions: int
    """Of one activation."""
    median_norm: float
    error: float


@dataclass(frozen=True)
class Dictionary:
    """A calibrated SAE."""

    sae: SaeRef
    calibration: Calibration


@dataclass(frozen=True)
class Pass:
    """Everything that a replica loads and computes."""

    model: ModelRef
    mode: Mode
    dictionaries: tuple[Dictionary, ...]
    window: int
    sink_ratio: float | None
    nll: bool = True
    """Whether any document needs the blocks past the last hook."""

    def records_folder(self, dictionary: Dictionary, keep: Keep | None = None) -> str:
        settings = (dictionary.sae.identity, self.window, self.sink_ratio, keep)
        return f"records/{fingerprint(self._model_settings(), settings)}"

    def nll_folder(self, share: HeldOutShare | None) -> str:
        return f"nll/{fingerprint(self._model_settings(), share)}"

    def _model_settings(self) -> tuple[object, ...]:
        mode = self.mode
        return self.model.identity, mode.max_tokens, mode.prepend_bos, mode.dtype, mode.float8


@dataclass(frozen=True)
class CaptureJob:
    """The files that are still to be made from one text shard."""

    texts: str
    documents: int
    records: tuple[str | None, ...]
    """One for each dictionary of the pass, or None where it is stored already."""
    nll: str | None
    nll_share: HeldOutShare | None
    """The documents that need NLL, if not all do."""
    set: str
    keep: Keep | None = None


@dataclass(frozen=True)
class FitJob:
    """A sample of a set on which to measure an SAE's fit."""

    file: str
    set: str
    dictionary: Dictionary
    texts: tuple[tuple[str, int], ...]
    """Text shards, each with how many of its first documents are taken."""


class DoesNotFit(Exception):
    """The weights are too many for one GPU. The arguments say over how many actors they fit."""

    def __init__(self, model_shards: int, sae_shards: int) -> None:
        super().__init__(model_shards, sae_shards)
        self.model_shards, self.sae_shards = model_shards, sae_shards
