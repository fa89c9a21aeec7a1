"""What an engine is asked, and what it answers. Importing this does not import torch."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from chiscope.configs.errors import UserError

MAX_CHOICES = 128
"""vLLM reports no more tokens than this by name."""


@dataclass(frozen=True)
class Prompt:
    ids: Sequence[int]
    length: int
    """The most new tokens."""
    seed: int = 0
    stop: Collection[int] = ()
    temperature: float = 1
    """0 is greedy."""
    choices: Sequence[int] = ()
    """If given, `length` is 1, and the answer is the likeliest of these tokens."""
    schema: dict[str, Any] | None = None
    """A JSON schema that the answer obeys. Only for engines that constrain."""

    def __post_init__(self) -> None:
        if not len(self.ids) or self.length < 1 or self.temperature < 0:
            raise ValueError("A prompt needs a token, a length, and a temperature of at least 0.")
        if self.choices and (self.length > 1 or len(self.choices) > MAX_CHOICES):
            raise ValueError(f"A choice is one token out of at most {MAX_CHOICES}.")


class Completion(NamedTuple):
    ids: list[int]
    """Up to and with the first stop token."""
    logprobs: list[float]
    """Of each of `ids` in the model's own softmax, whatever the temperature or the schema."""
    chances: list[float]
    """Of each of the prompt's `choices`, summing to 1."""

    @classmethod
    def chosen(cls, choices: Sequence[int], logprobs: Sequence[float]) -> "Completion":
        best = int(np.argmax(logprobs))
        weights = np.exp(np.subtract(logprobs, logprobs[best]))
        return cls([choices[best]], [logprobs[best]], (weights / weights.sum()).tolist())


class Engine(Protocol):
    """Any thread may call it, also while another does."""

    name: str
    dtype: str
    """What it computes in, such as `bfloat16`."""
    constrains: bool
    """Whether it takes a `schema`."""

    def generate(self, prompts: Sequence[Prompt]) -> list[Completion]:
        """No top-k, top-p or penalty is applied, whatever the model's own files ask for."""


def check_lengths(prompts: Sequence[Prompt], context: int) -> None:
    for prompt in prompts:
        if len(prompt.ids) + prompt.length > context:
            raise UserError(
                f"A prompt of {len(prompt.ids):,} tokens and {prompt.length:,} new ones do not "
                f"fit the context of {context:,}."
            )
