"""Every question that naming asks. None tells the model a concept's id, set, list or class."""

from collections.abc import Sequence
from typing import NamedTuple

from chiscope.concepts.language.questions import Choice, Question, Text, Texts, quoted
from chiscope.concepts.naming.windows import CLOSE, OPEN

YES, UNCLEAR = "yes", "unclear"


class Label(NamedTuple):
    name: str
    description: str


_LABEL = (
    Text("name", "What sets it off, in one sentence of at most 15 words.", 32),
    Text("description", "The tokens and contexts involved, in one or two sentences.", 96),
)


def naming(windows: Sequence[str]) -> Question:
    return Question(
        f"A detector reads text, and responds to the tokens between {OPEN} and {CLOSE} in the "
        "excerpts below. Work out what sets it off. That may be a word, a topic, a grammatical "
        "role, a kind of formatting, or what is about to come. Some excerpts are weak responses, "
        "so describe what holds for most. Someone who has only your words must be able to tell "
        "whether it responds to a new excerpt. Do not mention the detector or the marks.",
        "\n".join(map(quoted, windows)),
        _LABEL,
    )


def quiz(label: Label, windows: Sequence[str]) -> Question:
    excerpts = (f"excerpt_{i}: {quoted(window)}" for i, window in enumerate(windows, 1))
    return Question(
        "You are given a pattern and some excerpts. Decide for each excerpt alone whether the "
        "pattern occurs anywhere in it. Any number of them may have it.",
        "\n".join([_described("pattern", label), *excerpts]),
        tuple(
            Choice(f"excerpt_{i}", "Does it have the pattern?", (YES, "no"))
            for i in range(1, len(windows) + 1)
        ),
    )


def family(labels: Sequence[Label]) -> Question:
    return Question(
        "Each line says what one of a group of related detectors responds to in text. Work out "
        "what sets off the group as a whole. If the lines share little, say so.",
        "\n".join(quoted(label.name) for label in labels),
        _LABEL,
    )


def proposal(names: Sequence[str]) -> Question:
    form = "Each is a title of a few words, a colon, and one sentence on what belongs to it."
    return Question(
        "Each line describes a pattern in text. Propose 8 to 12 themes that do not overlap, and "
        f"that together hold nearly all of the patterns. A theme {UNCLEAR!r} is added for you.",
        "\n".join(map(quoted, names)),
        (Texts("themes", form, most=12, tokens=40, least=8),),
    )


def coding(label: Label, themes: Sequence[Label]) -> Question:
    """The themes are a model's words, so they stand in the text, as data."""
    lines = [_described("theme", theme) for theme in themes]
    return Question(
        "You are given some themes and a pattern in text. Place the pattern in one theme.",
        "\n".join([*lines, _described("pattern", label)]),
        (Choice("theme", "The one that fits best.", tuple(theme.name for theme in themes)),),
    )


def _described(what: str, label: Label) -> str:
    return f"{what}: {quoted(label.name)}, {quoted(label.description)}"
