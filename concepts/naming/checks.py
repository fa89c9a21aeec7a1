"""Whether a concept means the same in two sets: gaps between the scores of its two names."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from chiscope.analysis.agreement import WEAK_NAME, mean_over_concepts, usual_gap
from chiscope.analysis.arrays import mean
from chiscope.concepts.naming.quizzes import Score
from chiscope.concepts.naming.selection import CHECKED_LISTS, Quiz, Selection
from chiscope.store.tables import Row

ALL = "all"
_ROUNDING = 1e-9
"""Scores are fractions, so a gap often equals the threshold."""


def check_rows(selection: Selection, scores: Mapping[Quiz, Score]) -> Iterator[Row]:
    """gap = the score of the reference's name − that of the set's, both on held-out."""
    for entry in selection.checks:
        own, other = (scores[quiz] for quiz in selection.check_quizzes(entry))
        yield entry._asdict() | {
            "kind": selection.kind(entry.set),
            "firing_documents": selection.firing[entry.set][entry.concept],
            "chi": selection.results.chi(entry.set)[entry.concept],
            "score_reference": own.score,
            "score_set": other.score,
            "gap": own.score - other.score,
            "unscored": own.unscored or other.unscored,
        }


def check_summary_rows(selection: Selection, checks: Sequence[Row]) -> Iterator[Row]:
    """Per kind of text: all entries, each list, and the splits by evidence."""
    analysis, seed = selection.results.settings, selection.results.study["seed"]
    cells = defaultdict(list)
    for row in checks:
        is_few = row["firing_documents"] < selection.settings.windows
        is_missing = row["chi"] < np.exp(analysis.log_chi_floor)
        splits = (
            "few_documents" if is_few else "enough_documents",
            ("present", "missing")[int(is_missing)],
        )
        for cell in (ALL, row["list"], *splits):
            cells[row["kind"], cell].append(row)
    order = (ALL, *CHECKED_LISTS, "few_documents", "enough_documents", "missing", "present")
    for kind in dict.fromkeys(row["kind"] for row in checks):
        for cell in (cell for cell in order if (kind, cell) in cells):
            pairs = np.array([(r["score_reference"], r["score_set"]) for r in cells[kind, cell]])
            own, other = pairs[~np.isnan(pairs).any(axis=1)].T
            gap, low, high = mean_over_concepts(own - other, analysis.resamples, seed)
            yield {"kind": kind, "cell": cell, "entries": len(pairs), "scored": len(own)} | {
                "gap": gap,
                "gap_low": low,
                "gap_high": high,
                "score_reference": mean(own),
                "score_set": mean(other),
                "weak_reference": mean(own < WEAK_NAME),
                "weak_set": mean(other < WEAK_NAME),
            }


def agreement_rows(selection: Selection, scores: Mapping[Quiz, Score]) -> list[Row]:
    """Two names agree if neither loses by more than names from two samples of the reference do.

    Those baseline rows come last, with held-out as their set.
    """

    def row(name: str, title: str, concept: int) -> Row:
        own = [scores[quiz] for quiz in selection.both_sides(concept, name)]
        a, b, c, d = (each.score for each in own)
        return {"set": name, "list": title, "concept": concept} | {
            "reference_on_reference": a,
            "set_on_reference": b,
            "reference_on_set": c,
            "set_on_set": d,
            "gap_on_reference": a - b,
            "gap_on_set": d - c,
            "unscored": next(filter(None, (each.unscored for each in own)), None),
        }

    concepts = dict.fromkeys(entry.concept for entry in selection.movers)
    baseline = [row(selection.held_out, "baseline", concept) for concept in concepts]
    rows = [row(*entry) for entry in selection.movers] + baseline
    gaps = np.array([(each["gap_on_reference"], each["gap_on_set"]) for each in rows]).reshape(
        -1, 2
    )
    threshold, worst = usual_gap(gaps[len(selection.movers) :]), gaps.max(axis=1)
    return [
        each
        | {
            "threshold": threshold,
            "agree": None if np.isnan(gap + threshold) else gap <= threshold + _ROUNDING,
        }
        for each, gap in zip(rows, worst, strict=True)
    ]
