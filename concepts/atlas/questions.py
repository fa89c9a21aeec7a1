"""Everything that the atlas asks a language model."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from chiscope.concepts.atlas.work import Model, batched
from chiscope.concepts.language.questions import (
    Choice,
    Field,
    Question,
    Rating,
    Text,
    Texts,
    Values,
    quoted,
)
from chiscope.configs.atlas import Tagging
from chiscope.configs.tag_schemas import HEADS, TagSchema

WAVE = 100_000
"""The most questions under one topic, all of which are in memory at once."""

NAME_WORDS = 6


def answers(model: Model, topic: str, questions: Sequence[Question]) -> list[Values | None]:
    waves = enumerate(batched(questions, WAVE))
    return [a.values for i, wave in waves for a in model.ask(f"{topic}/{i:05d}", wave)]


def tagging(schema: TagSchema, settings: Tagging) -> Callable[[str], Question]:
    """The question for a chunk. Examples whose labels the settings have replaced are left out."""
    names, most = list(schema.fields)[: settings.fields], settings.tags_per_field
    fields: list[Field] = [Texts(name, schema.fields[name], most) for name in names]
    fields += [Choice(head, HEADS[head][0], settings.options(head)) for head in schema.heads]
    examples = []
    for example in schema.examples:
        values: dict[str, Any] = {name: example.tags[name][:most] for name in names}
        values |= {head: example.tags[head][0] for head in schema.heads}
        if all(values[head] in settings.options(head) for head in schema.heads):
            examples.append((quoted(example.text), values))
    instructions = (
        f"You index passages from {schema.about}. Describe the passage with tags of one to four "
        "words, from broad to narrow."
    )
    shared = tuple(fields), tuple(examples)
    return lambda text: Question(instructions, quoted(text), *shared)


def _listed(tags: Iterable[str]) -> str:
    return quoted(", ".join(tags))


def _how_related(tags: Iterable[str]) -> str:
    """A small model rates at chance unless the question stands beside each text."""
    return f"How related are these words? {_listed(tags)}"


COHERENCE = Rating("related", "1 if they are unrelated, 10 if all are one concept.", 1, 10)
_COHERENCE_EXAMPLES = tuple(
    (_how_related(tags), {COHERENCE.name: rating})
    for rating, *tags in (
        (10, "dental care", "dentistry", "oral hygiene", "teeth cleaning"),
        (1, "blue", "mortgage", "the following", "volleyball"),
        (1, "butter", "invoice", "lizard", "tram"),
        (9, "knitting", "knitting patterns", "wool craft", "yarn"),
        (9, "income tax", "tax forms", "tax return", "deductions"),
        (1, "chess", "hammer", "peru", "wedding"),
        (9, "boats", "harbour", "sailing", "ships"),
        (1, "insurance", "moss", "opera", "printer"),
    )
)


def coherence(tags: Iterable[str]) -> Question:
    """Tags are sorted, so that equal samples of a small cluster are one question."""
    instructions = "Judge lists of tags by their meaning."
    return Question(instructions, _how_related(sorted(tags)), (COHERENCE,), _COHERENCE_EXAMPLES)


_LABEL = (
    Text("topic", f"The concept's name, in 1 to {NAME_WORDS} words.", 16),
    Text("description", "One sentence on what it covers.", 48),
)
_LABELS = (
    {"topic": "Dental care", "description": "Caring for teeth, such as flossing and braces."},
    {"topic": "Knitting", "description": "The craft of knitting, with its yarn and patterns."},
    {"topic": "Taxes", "description": "Paying taxes, including forms and refunds."},
)
_TAGS = (
    ("dentistry", "dental floss", "oral hygiene", "teeth cleaning", "gums", "braces"),
    ("yarn", "knitting", "needles", "knitting patterns"),
    ("income tax", "filing taxes", "deductions", "tax forms", "refund"),
)
_DUPLICATES = (
    ("Dentistry: Teeth and braces.", "Oral hygiene: Brushing and flossing."),
    ("Knitting: A craft with patterns.", "Hand knitting: Working with yarn."),
    ("Tax filing: Sending in tax forms.", "Taxes: Payments and refunds."),
)


def _about(listing: str) -> str:
    return f"{listing}\nWhat are these about?"


def labelling(tags: Iterable[str]) -> Question:
    texts = [_about(_listed(each)) for each in (tags, *_TAGS)]
    examples = tuple(zip(texts[1:], _LABELS, strict=True))
    return Question("Find the one topic of some tags.", texts[0], _LABEL, examples)


def relabelling(labels: Iterable[str]) -> Question:
    texts = [_about("\n".join(map(quoted, each))) for each in (labels, *_DUPLICATES)]
    examples = tuple(zip(texts[1:], _LABELS, strict=True))
    return Question("Find the one topic that covers similar topics.", texts[0], _LABEL, examples)


def placing(label: str, path: Sequence[str], options: Sequence[str]) -> Question:
    instructions = "File a concept in a library's classification."
    within = f"\nIt is within: {quoted(' > '.join(path))}" if path else ""
    field = Choice("class", "The class in which it fits best.", tuple(options))
    return Question(instructions, f"Concept: {quoted(label)}{within}", (field,))


def _how_much(text: str, label: str) -> str:
    return f"{quoted(text)}\nHow much is this about {quoted(label)}?"


RELEVANCE = Rating(
    "relevance", "1 if unrelated, 2 if it is faintly there, 5 if it is the main subject.", 1, 5
)
_RELEVANCE_EXAMPLES = tuple(
    (_how_much(text, label), {RELEVANCE.name: rating})
    for text, label, rating in (
        ("Floss once a day to protect your gums.", "dental care", 5),
        ("The ferry leaves at noon from the north pier.", "knitting", 1),
        ("Cast on forty stitches with thick needles.", "tax returns", 1),
        ("The ferry was late, so we missed our train.", "public transport", 5),
        ("File your tax return by April.", "taxes", 5),
        ("White moves the queen and gives check.", "dentistry", 1),
    )
)


def relevance(text: str, label: str) -> Question:
    instructions = "Rate how relevant a topic is to a passage."
    return Question(instructions, _how_much(text, label), (RELEVANCE,), _RELEVANCE_EXAMPLES)
