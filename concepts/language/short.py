"""A question as one short completion per field, which is all that a small model can keep to.

An answer is a form, with a line `name: value` per field. Each field's line is begun for the model
after the same conversation, so the engine computes that conversation once.
"""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from chiscope.concepts.language.chat import Message
from chiscope.concepts.language.questions import Choice, Field, Question, Rating, Text, Texts

_SEPARATOR = ";"

FirstToken = Callable[[str], int]


class Blank(NamedTuple):
    """How one field is asked for."""

    lead: str
    """The start of the reply."""
    tokens: int
    choices: Sequence[int] = ()
    """The tokens whose chances give the value, if it is not written out."""


def messages_of(question: Question, first_token: FirstToken) -> list[Message]:
    lines = (f"{f.name}: {f.description}{_form(f, first_token)}" for f in question.fields)
    system = f"{question.instructions}\n\nReply with these lines:\n" + "\n".join(lines)
    messages = [{"role": "system", "content": system}]
    for text, values in question.examples:
        filled = (f"{f.name}: {_written(f, values[f.name], first_token)}" for f in question.fields)
        messages.append({"role": "user", "content": text})
        messages.append({"role": "assistant", "content": "\n".join(filled)})
    return [*messages, {"role": "user", "content": question.text}]


def blank_of(field: Field, first_token: FirstToken) -> Blank:
    match field:
        case Text():
            return Blank(f"{field.name}:", field.tokens)
        case Texts():
            return Blank(f"{field.name}:", field.most * (field.tokens + 1))
        case Choice():
            marks = _marks(field, first_token)
            return Blank(f"{field.name}:", 1, [first_token(f" {mark}") for mark in marks])
    return Blank(f"{field.name}: ", 1, [first_token(str(digit)) for digit in _digits(field)])


def value_of(field: Field, text: str, ended: bool, chances: Sequence[float]) -> Any:
    """None if the line was cut off. A list that was keeps its whole items."""
    match field:
        case Text():
            return text.strip().strip('"') if ended else None
        case Texts():
            items = [item.strip().strip('".') for item in text.split(_SEPARATOR)]
            return items if ended else items[:-1] or None
        case Choice():
            return field.options[max(range(len(chances)), key=chances.__getitem__)]
    place = math.fsum(i * chance for i, chance in enumerate(chances)) / (len(chances) - 1)
    return field.low + min(place, 1) * (field.high - field.low)


def _digits(field: Rating) -> range:
    """A longer scale is squeezed into single digits, each of which is one token."""
    return range(field.low, min(field.high, 9) + 1)


def _marks(field: Choice, first_token: FirstToken) -> Sequence[str]:
    """The options themselves where their first tokens tell them apart, and else letters."""
    if len({first_token(f" {option}") for option in field.options}) == len(field.options):
        return field.options
    letters = string.ascii_uppercase + string.ascii_lowercase
    assert len(field.options) <= len(letters)
    return letters[: len(field.options)]


def _form(field: Field, first_token: FirstToken) -> str:
    match field:
        case Texts():
            return f" (up to {field.most}, with {_SEPARATOR} between them)"
        case Choice():
            pairs = zip(_marks(field, first_token), field.options, strict=True)
            return (
                f" ({', '.join(m if m == option else f'{m} for {option}' for m, option in pairs)})"
            )
        case Rating():
            return f" ({field.low} to {_digits(field)[-1]})"
    return ""


def _written(field: Field, value: Any, first_token: FirstToken) -> str:
    match field:
        case Texts():
            return f"{_SEPARATOR} ".join(value)
        case Choice():
            return _marks(field, first_token)[field.options.index(value)]
        case Rating():
            return str(min(round(value), 9))
    return str(value)
