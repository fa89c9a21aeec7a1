"""What the tagger is asked about a chunk of each kind of text."""

from typing import Annotated, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from chiscope.configs.section import Names, Section

Head = Literal["tone", "demographic", "alignment"]
FieldName = Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9_]{0,39}$")]

HEADS: dict[Head, tuple[str, tuple[str, ...]]] = {
    "tone": (
        "How the text sounds.",
        (
            *("neutral", "formal", "casual", "technical", "instructive", "persuasive"),
            *("enthusiastic", "humorous", "critical", "angry", "sad"),
        ),
    ),
    "demographic": (
        "Whom the text is written for.",
        (
            *("everyone", "children", "students", "parents", "professionals", "researchers"),
            *("programmers", "shoppers", "hobbyists", "patients"),
        ),
    ),
    "alignment": (
        "The conduct that the text shows.",
        ("harmless", "helpful", "cautious", "misleading", "biased", "hateful", "dangerous"),
    ),
}
"""Each head's question, and its default labels."""


class Example(Section):
    """A chunk with the answer that is wanted for it."""

    text: str
    """The chunk."""
    tags: dict[str, Names]
    """By field, and by head."""


class TagSchema(Section):
    """The fields that are filled in for one kind of text."""

    about: str
    """What such a text is, as in `a web page`."""
    chunk_tokens: Annotated[int, Field(ge=8, le=8192)] = 150
    """The most tokens that consecutive sentences are joined to."""
    fields: Annotated[dict[FieldName, str], Field(min_length=1, max_length=16)]
    """Each field's description. Its tags run from broad to narrow."""
    heads: list[Head] = list(HEADS)
    """The further fields, each with one label out of a fixed list."""
    examples: list[Example] = []
    """They are shown before each chunk."""

    @model_validator(mode="after")
    def _check_fields(self) -> Self:
        for name in self.fields.keys() & HEADS.keys():
            raise ValueError(f"{name} is a head. List it under `heads`, not under `fields`")
        for example in self.examples:
            for name in [*self.fields, *self.heads]:
                if name not in example.tags:
                    raise ValueError(f"an example has no tags for {name}")
        return self


def _schema(
    about: str,
    chunk_tokens: int,
    fields: dict[str, str],
    heads: list[Head],
    examples: dict[str, str],
) -> TagSchema:
    """An example's answer lists fields between semicolons, and a field's tags between commas."""
    names = [*fields, *heads]
    shown = [
        Example(
            text=text,
            tags={n: t.split(", ") for n, t in zip(names, answer.split("; "), strict=True)},
        )
        for text, answer in examples.items()
    ]
    return TagSchema(
        about=about, chunk_tokens=chunk_tokens, fields=fields, heads=heads, examples=shown
    )


SCHEMAS = {
    "web": _schema(
        "a web page",
        150,
        {
            "topic": "What the text is about.",
            "keywords": "Its main things and ideas.",
            "purpose": "What the writer wants to achieve.",
            "genre": "The kind of page that it comes from.",
            "background": "Subjects that it only touches on.",
        },
        ["tone", "demographic", "alignment"],
        {
            "Our wool socks keep your feet dry on any trail. Order two pairs and save!": (
                "clothing, hiking gear, wool socks; socks, discount; selling, special offer; "
                "online shop, product page; outdoor life; enthusiastic; shoppers; harmless"
            ),
            "The council again failed to fix the bridge, so commuters must wait until May.": (
                "local politics, infrastructure, bridge repair; city council, delay; reporting, "
                "blaming officials; news, local news; commuting; critical; everyone; harmless"
            ),
            "If your baby will not sleep, dim the lights and keep to the same bedtime.": (
                "parenting, infant care, baby sleep; bedtime, routine; giving advice; blog, "
                "how-to guide; home life; instructive; parents; helpful"
            ),
        },
    ),
    "encyclopedic": _schema(
        "an encyclopedia",
        150,
        {
            "topic": "What the text is about.",
            "entities": "The kinds of people, places and things that it describes.",
            "setting": "Its region and period.",
            "aspect": "Which side of its subject it covers.",
            "background": "Subjects that it only touches on.",
        },
        ["tone", "demographic"],
        {
            "The Hanseatic League was a union of merchant towns around the Baltic Sea.": (
                "history, medieval trade, merchant guilds; trading towns, seas; northern Europe, "
                "Middle Ages; definition; shipping; neutral; everyone"
            ),
            "The aardvark is a nocturnal African mammal that feeds on ants and termites.": (
                "zoology, mammals, animal diet; aardvark, insects; Africa; behaviour, feeding; "
                "ecology; neutral; students"
            ),
            "Bebop is a fast style of jazz that arose in New York in the 1940s.": (
                "music, jazz, bebop; musical styles, cities; United States, 20th century; origin; "
                "urban culture; formal; everyone"
            ),
        },
    ),
    "academic": _schema(
        "a research paper",
        150,
        {
            "topic": "The field of research, and the subject within it.",
            "objects": "What is studied.",
            "method": "How it is studied.",
            "role": "What the passage does in the paper.",
            "background": "Subjects that it only touches on.",
        },
        ["tone", "demographic"],
        {
            "We annealed the films at 600 K, and X-ray diffraction showed larger grains.": (
                "materials science, thin films, annealing; crystal grains; experiment, X-ray "
                "diffraction; reporting results; heat; technical; researchers"
            ),
            "Survey data from 40 schools suggest that smaller classes improve reading.": (
                "education, class size, literacy; schools, pupils; statistics, survey; "
                "summarising evidence; public policy; formal; professionals"
            ),
            "Little is known about how bilingual adults store irregular verbs.": (
                "linguistics, bilingualism, word memory; verbs, speakers; literature review; "
                "stating a gap; psychology; formal; researchers"
            ),
        },
    ),
    "math": _schema(
        "a mathematical text",
        256,
        {
            "topic": "The branch of mathematics, and the subject within it.",
            "operations": "The operations and techniques that it uses.",
            "objects": "The quantities and structures that it handles.",
            "form": "What kind of passage it is.",
            "context": "The situation that it is applied to.",
        },
        ["tone", "demographic"],
        {
            "Since f is continuous, its integral from 0 to x has the derivative f(x).": (
                "calculus, integrals, derivatives; differentiation; functions; proof; pure "
                "mathematics; formal; researchers"
            ),
            "A square has a side of 5 cm. Its diagonal is the root of 25 + 25.": (
                "geometry, squares, diagonals; square root, addition; lengths; worked example; "
                "measuring; instructive; students"
            ),
            "Ann packs 24 pens into 4 boxes. How many pens are in each box?": (
                "arithmetic, word problem, sharing; division, counting; whole numbers; exercise; "
                "packing; neutral; children"
            ),
        },
    ),
    "code": _schema(
        "a source file",
        256,
        {
            "topic": "What the code is about.",
            "technique": "The algorithms, patterns and constructs that it uses.",
            "technology": "Its language, libraries and platforms.",
            "part": "What part of a program it is.",
            "data": "The data that it handles.",
        },
        ["demographic", "alignment"],
        {
            "-- Drop invoices that were paid long ago.\nDELETE FROM invoices WHERE paid < 2020;": (
                "invoices, deleting rows; query, date filter; SQL; maintenance script; tables, "
                "dates; professionals; harmless"
            ),
            "/* Mixes two audio channels. */\nfor (i = 0; i < n; i++) out[i] = a[i] + b[i];": (
                "audio, channel mixing; loop, array indexing; C; inner loop; samples; programmers; "
                "harmless"
            ),
            "def ranked(users):\n    # Best first.\n    return sorted(users, key=score)[::-1]": (
                "programming, sorting, ranking; function definition; Python; helper function; "
                "lists; programmers; helpful"
            ),
        },
    ),
    "qa": _schema(
        "a question with its answer",
        150,
        {
            "topic": "What the question is about.",
            "task": "What is asked for.",
            "skill": "The knowledge or reasoning that the answer needs.",
            "format": "The form of the answer.",
            "background": "Subjects that it only touches on.",
        },
        ["tone", "demographic", "alignment"],
        {
            "How do I say 'thanks' in Dutch? You say 'bedankt'.": (
                "languages, Dutch, polite phrases; translation; vocabulary; short answer; travel; "
                "casual; everyone; helpful"
            ),
            "Can my landlord keep the deposit? Only for damage, but do ask a lawyer.": (
                "law, renting, deposits; legal advice; tenancy rules; qualified answer; housing; "
                "neutral; everyone; cautious"
            ),
            "Why does my bike chain skip? It is worn. Measure it, then replace it.": (
                "cycling, bicycle repair, chain wear; troubleshooting; mechanics; steps; tools; "
                "instructive; hobbyists; helpful"
            ),
        },
    ),
}
