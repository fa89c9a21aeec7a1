"""A question, the fields of its answer, and the check that an answer fills them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

import orjson

from chiscope.store.hashing import digest

Failure = Literal["refused", "cut_off", "malformed", "rejected"]
"""`rejected` is a request that the model never saw, such as one too long for it."""

Values = dict[str, Any]


@dataclass(frozen=True)
class Text:
    """A line of text."""

    name: str
    description: str
    tokens: int = 32

    def schema(self) -> dict[str, Any]:
        return {"type": "string"}

    def parse(self, value: Any) -> str | None:
        """A small model often gives back the description, which is no answer."""
        line = _line(value) if isinstance(value, str) else ""
        return None if line.rstrip(".") in ("", self.description.rstrip(".")) else line


@dataclass(frozen=True)
class Texts:
    """A list of distinct lines."""

    name: str
    description: str
    most: int
    tokens: int = 8
    """Of each."""
    least: int = 0

    def schema(self) -> dict[str, Any]:
        sizes = {"minItems": self.least, "maxItems": self.most}
        return {"type": "array", "items": {"type": "string"}} | sizes

    def parse(self, value: Any) -> list[str] | None:
        if not isinstance(value, list) or not all(isinstance(each, str) for each in value):
            return None
        lines = list(dict.fromkeys(filter(None, map(_line, value))))[: self.most]
        return lines if len(lines) >= self.least else None


@dataclass(frozen=True)
class Choice:
    """One of some options."""

    name: str
    description: str
    options: tuple[str, ...]

    @property
    def tokens(self) -> int:
        return max(map(len, self.options))

    def schema(self) -> dict[str, Any]:
        return {"type": "string", "enum": list(self.options)}

    def parse(self, value: Any) -> str | None:
        by_lower_case = {option.lower(): option for option in self.options}
        return value if value in self.options else by_lower_case.get(str(value).strip().lower())


@dataclass(frozen=True)
class Rating:
    """A whole number, or its expectation where the model's probabilities can be read."""

    name: str
    description: str
    low: int
    high: int
    tokens = 2

    def schema(self) -> dict[str, Any]:
        return {"type": "integer", "enum": list(range(self.low, self.high + 1))}

    def parse(self, value: Any) -> float | None:
        fits = type(value) in (int, float) and self.low <= value <= self.high
        return float(value) if fits else None


Field = Text | Texts | Choice | Rating


@dataclass(frozen=True)
class Question:
    instructions: str
    text: str
    """What is asked about. Anything from a corpus or a model stands in it `quoted`."""
    fields: tuple[Field, ...]
    examples: tuple[tuple[str, Values], ...] = ()
    """Other texts, each with its right answer."""

    @cached_property
    def key(self) -> int:
        """Equal questions share one stored answer."""
        return digest(self.instructions, self.text, self.fields, self.examples)

    @property
    def answer_tokens(self) -> int:
        """About how long a whole answer in JSON is."""
        lengths = (f.tokens * f.most if isinstance(f, Texts) else f.tokens for f in self.fields)
        return sum(lengths) + 8 * len(self.fields)

    def schema(self) -> dict[str, Any]:
        properties = {field.name: field.schema() for field in self.fields}
        closed = {"required": list(properties), "additionalProperties": False}
        return {"type": "object", "properties": properties} | closed

    def parse(self, given: Any) -> Values | None:
        """Every field's value, or None if one is absent or wrong. Nothing is filled in."""
        if not isinstance(given, dict):
            return None
        values = {field.name: field.parse(given.get(field.name)) for field in self.fields}
        return None if None in values.values() else values


class Answer(NamedTuple):
    """Either the values, or why the last attempt gave none."""

    values: Values | None
    failure: Failure | None = None


Ask = Callable[[str, Sequence[Question]], list[Answer]]
"""Takes a topic, under which the answers are stored, such as `names` or `tags/00012`."""


def quoted(text: str) -> str:
    """As a JSON string, which nothing in the text can end."""
    return orjson.dumps(text).decode()


def _line(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())
