"""The detection quiz: from a name alone, a model tells firing windows from the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chiscope.analysis.agreement import balanced_accuracy
from chiscope.analysis.arrays import Mask
from chiscope.concepts.language.questions import Answer, Question
from chiscope.concepts.naming import prompts
from chiscope.concepts.naming.draws import PER_PROMPT
from chiscope.concepts.naming.prompts import Label

NOT_ASKED = "The budget ran out."
FEWEST_WINDOWS = 10

_ANSWERED = 0.9


class Score(NamedTuple):
    firing: int
    non_firing: int
    answered: int = 0
    score: float = np.nan
    unscored: str | None = None
    """Why there is no score."""


def obstacle(label: Label | None, fires: Mask, wanted: int) -> str | None:
    """Why a quiz is not worth asking."""
    fewest, firing, others = min(FEWEST_WINDOWS, wanted), fires.sum(), (~fires).sum()
    if not label:
        return "It has no name."
    if others < fewest:
        return (
            f"It fires nearly everywhere: {others} documents without it, and {fewest} are needed."
        )
    if firing < fewest:
        return f"It is too rare: {firing} unseen documents with it, and {fewest} are needed."
    return None


def questions_of(label: Label, windows: Sequence[str]) -> list[Question]:
    starts = range(0, len(windows), PER_PROMPT)
    return [prompts.quiz(label, windows[start : start + PER_PROMPT]) for start in starts]


def score_of(fires: Mask, answers: Sequence[Answer]) -> Score:
    """Windows without an answer are left out, and too many of them leave it unscored."""
    answered = np.repeat([bool(answer.values) for answer in answers], PER_PROMPT)[: len(fires)]
    said = [value == prompts.YES for answer in answers for value in (answer.values or {}).values()]
    counts = Score(int(fires.sum()), int((~fires).sum()), int(answered.sum()))
    if answered.mean() >= _ANSWERED:
        return counts._replace(score=balanced_accuracy(fires[answered], np.array(said)))
    if not all(map(any, answers)):
        return counts._replace(unscored=NOT_ASKED)
    return counts._replace(
        unscored=f"Only {counts.answered} of {len(fires)} windows were answered."
    )
