"""Themes of the random lists: one model proposes them, and two place each concept in one."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from chiscope.analysis.agreement import cohens_kappa, mean_over_concepts
from chiscope.analysis.arrays import mean
from chiscope.concepts.language.questions import Answer, Ask
from chiscope.concepts.naming import prompts
from chiscope.concepts.naming.prompts import UNCLEAR, Label
from chiscope.concepts.naming.quizzes import NOT_ASKED
from chiscope.concepts.naming.selection import Name, Selection
from chiscope.store.hashing import generator
from chiscope.store.tables import Row

SCHEMES = {
    "classes": ("random_over", "random_middle", "random_under"),
    "missing": ("missing_from_set_random", "missing_from_reference_random"),
}
FEWEST_NAMES, MOST_NAMES = 12, 300


class Coding(NamedTuple):
    scheme: str
    themes: list[Label]
    codes: dict[Name, tuple[str | None, str | None]]
    """Each coder's theme, or None where it gave none."""
    omitted: str | None = None

    def summary(self) -> Row:
        both = [(a, b) for a, b in self.codes.values() if a and b]
        return {
            "scheme": self.scheme,
            "concepts": len(self.codes),
            "coded_by_both": len(both),
            "same_share": mean(np.array([a == b for a, b in both])),
            "kappa": cohens_kappa([a for a, _ in both], [b for _, b in both]),
            "omitted": self.omitted,
        }


def code_themes(
    scheme: str, selection: Selection, labels: Mapping[Name, Label], first: Ask, second: Ask
) -> Coding:
    """The second coder sees the themes in reverse, so that a taste for early ones is not shared."""
    drawn = (name for entry, name in selection.listed.items() if entry.list in SCHEMES[scheme])
    names = sorted({name for name in drawn if name in labels})
    if len(names) < FEWEST_NAMES:
        reason = f"The random lists have {len(names)} names, and {FEWEST_NAMES} are needed."
        return Coding(scheme, [], {}, reason)
    shown = generator(selection.results.study["seed"], f"themes {scheme}").permutation(len(names))
    (answer,) = first(
        "names", [prompts.proposal([labels[names[i]].name for i in shown[:MOST_NAMES]])]
    )
    if len(themes := _themes_in(answer)) < 3:
        failure = (answer.failure or "malformed").replace("_", " ")
        return Coding(scheme, [], {}, f"The proposal was {failure}." if any(answer) else NOT_ASKED)
    coded = (
        [
            a.values and a.values["theme"]
            for a in ask("themes", [prompts.coding(labels[n], own) for n in names])
        ]
        for ask, own in ((first, themes), (second, themes[::-1]))
    )
    return Coding(scheme, themes, dict(zip(names, zip(*coded, strict=True), strict=True)))


def share_rows(coding: Coding, selection: Selection) -> Iterator[Row]:
    """By the first coder: of a list, of its agreed concepts, and of those that held-out has."""
    results = selection.results
    floor, seed = np.exp(results.settings.log_chi_floor), results.study["seed"]
    for name in results.compared:
        for title in SCHEMES[coding.scheme]:
            own = (n for entry, n in selection.listed.items() if entry[:2] == (name, title))
            if not (coded := [n for n in own if coding.codes.get(n, (None,))[0]]):
                continue
            first, second = np.array([coding.codes[n] for n in coded], object).T
            beyond_noise = np.zeros(len(coded), bool)
            if coding.scheme == "missing" and selection.held_out in selection.firing:
                is_low = results.chi(selection.held_out)[[n.concept for n in coded]] < floor
                beyond_noise = is_low if "from_reference" in title else ~is_low
            for theme, _ in coding.themes:
                inside = first == theme
                share, low, high = mean_over_concepts(inside, results.settings.resamples, seed)
                yield {"scheme": coding.scheme, "set": name, "list": title, "theme": theme} | {
                    "concepts": inside.sum(),
                    "share": share,
                    "share_low": low,
                    "share_high": high,
                    "share_agreed": mean(inside[first == second]),
                    "share_beyond_noise": mean(inside[beyond_noise]),
                }


def _themes_in(answer: Answer) -> list[Label]:
    lines = (line.partition(":") for line in (answer.values or {}).get("themes", ()))
    themes = {title.strip().lower(): Label(title.strip(), rest.strip()) for title, _, rest in lines}
    proposed = [theme for key, theme in themes.items() if key not in ("", UNCLEAR)]
    return [*proposed, Label(UNCLEAR, "The pattern is vague, or no other theme fits it.")]
