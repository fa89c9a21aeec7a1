"""What is measured of each set: the questions put to its records, and their answers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from chiscope.analysis.arrays import Floats, Ints
from chiscope.analysis.coverage import Coverage, chi_of
from chiscope.analysis.documents import Documents
from chiscope.analysis.families import family_sums
from chiscope.analysis.passes import Question, Reader
from chiscope.analysis.peaks import CommonTokens, PeakSample, PeakTypes, common_tokens
from chiscope.analysis.reruns import Reruns, rerun_chi, rerun_frequent
from chiscope.analysis.resampling import MIN_GROUPS, Resampled, resample
from chiscope.analysis.selections import Selection
from chiscope.analysis.shape import has_slope, slope_concepts
from chiscope.analysis.shifts import Moments, moments_of, weighted_moments
from chiscope.analysis.tallies import GroupFirings, GroupSums, MomentSums, Totals, WindowFirings
from chiscope.configs.study import Study


@dataclass
class Wanted:
    """The selections of one set's documents, by what is needed of them."""

    rerun: Selection
    """The documents behind the lists."""
    totals: list[Selection] = field(default_factory=list)
    moments: list[Selection] = field(default_factory=list)
    resampled: list[Selection] = field(default_factory=list)
    two_corpus: bool = False


@dataclass
class Measured:
    """One set's dictionary-sized results."""

    documents: Documents
    coverage: Coverage
    """Of all its documents."""
    windows: list[Coverage]
    totals: dict[Selection, Floats]
    """Σ_d s(c, d)."""
    moments: dict[Selection, Moments]
    resampled: dict[Selection, Resampled]
    """Without the selections that have too few units, or too few slope concepts."""
    families: Moments
    reruns: Reruns
    peak_tokens: CommonTokens
    halves: list[tuple[Floats, Floats, int]]
    """Of each of two random halves: Σ s, firing documents and documents."""
    peak_types: Ints | None
    by_length: Floats | None
    """Of a reference with clusters: Σ s as [length bin, group, concept]."""

    def at_lengths(self, weights: Sequence[float]) -> Moments:
        """The reference's moments, with a weight for each length bin.

        They come from sums per bin, so a new set does not read the reference's records again.
        """
        bins = [self.moments[each] for each in length_bins(self.documents, len(weights))]
        moments = weighted_moments(bins, weights)
        if self.by_length is None:
            return moments
        groups = np.tensordot(np.array(weights, np.float32), self.by_length, 1)
        return moments_of(groups[groups.any(axis=1)], moments.firing_documents)


def length_bins(documents: Documents, count: int) -> list[Selection]:
    return [Selection.of(documents.name, documents.length_bin == bin) for bin in range(count)]


class Measurer:
    def __init__(self, reader: Reader, study: Study, family: Ints, token_types: Ints) -> None:
        self.reader, self.layout, self.family, self.types = (
            reader,
            reader.layout,
            family,
            token_types,
        )
        self.settings, self.seed = study.analysis, study.seed

    def measure(self, documents: Documents, wanted: Wanted, reference: Coverage | None) -> Measured:
        """Without a `reference`, the set is the reference."""
        name, units, layout = documents.name, documents.units, self.layout
        everything = Selection.of(name, documents.everything)
        windows = [
            Selection.of(name, inside > 0, i) for i, inside in enumerate(documents.in_window)
        ]
        group = units.groups(documents.everything, self.settings.groups)
        totals = Totals([*wanted.totals, *windows], layout)
        moment_sums = MomentSums([everything, *wanted.moments], documents, layout)
        questions: dict[Hashable, Question] = {
            "totals": Question(totals),
            "moments": Question(moment_sums),
            "windows": Question(WindowFirings(len(windows), layout)),
            "peaks": Question(PeakSample(units, layout), common_tokens),
            **self._of_groups(everything, wanted, group, documents.size),
        }
        if reference:
            questions |= self._resampling(documents, wanted.resampled, reference)
        if units.hold_different_texts and reference:
            for each in moment_sums.selections:
                questions["clusters", each] = Question(self._groups(documents, each), _of_units)
        elif units.hold_different_texts:
            cells = documents.length_bin * (group.max() + 1) + group
            shape = (self.settings.length_bin_count, int(group.max()) + 1)
            questions["by length"] = Question(
                GroupSums(everything, cells, layout, shape[0] * shape[1])
            )
        answers = self.reader.answer(documents, questions)

        sums = dict(zip(totals.selections, answers["totals"][0], strict=True))
        moments = moment_sums.moments(answers["moments"][0])
        for each, plain in moments.items():
            if of_units := answers.get(("clusters", each)):
                moments[each] = Moments(*of_units)._replace(firing_documents=plain.firing_documents)
            sums[each] = plain.total
        firing, halves = (
            moments[everything].firing_documents,
            np.bincount(group % 2, documents.size, minlength=2),
        )
        return Measured(
            documents=documents,
            coverage=Coverage(chi_of(sums[everything]), firing, documents.count),
            windows=[
                Coverage(chi_of(sums[each]), fired, int(inside.sum()))
                for each, fired, inside in zip(
                    windows, answers["windows"][0], documents.in_window, strict=True
                )
            ],
            totals=sums,
            moments=moments,
            resampled={s: Resampled(*answers[s]) for s in wanted.resampled if s in answers},
            families=Moments(*answers["families"]),
            reruns=Reruns(*answers["rerun chi"], *answers["rerun frequent"]),
            peak_tokens=CommonTokens(*answers["peaks"]),
            halves=list(zip(answers["half sums"], answers["half firings"], halves, strict=True)),
            peak_types=answers["types"][0] if wanted.two_corpus else None,
            by_length=answers["by length"][0].reshape(*shape, -1)
            if "by length" in answers
            else None,
        )

    def _of_groups(
        self, everything: Selection, wanted: Wanted, group: Ints, size: Ints
    ) -> dict[Hashable, Question]:
        settings, firings = self.settings, GroupFirings(group, size, self.layout)
        listed = GroupSums(wanted.rerun, group, self.layout)
        draws = (settings.rerun_share, settings.reruns, self.seed, everything.set)
        questions: dict[Hashable, Question] = {
            "families": Question(listed, partial(_of_families, self.family)),
            "rerun chi": Question(listed, partial(rerun_chi, draws)),
            "rerun frequent": Question(
                firings, partial(rerun_frequent, draws, settings.extreme_firing)
            ),
            "half sums": Question(GroupSums(everything, group, self.layout), _halves),
            "half firings": Question(firings, _halves),
        }
        if wanted.two_corpus:
            questions["types"] = Question(PeakTypes(self.types, self.layout))
        return questions

    def _resampling(
        self, documents: Documents, selections: list[Selection], reference: Coverage
    ) -> dict[Hashable, Question]:
        settings, questions = self.settings, dict[Hashable, Question]()
        for each in dict.fromkeys(selections):
            groups = self._groups(documents, each)
            concepts = slope_concepts(reference, each.documents, settings)
            if groups.shape[0] >= MIN_GROUPS and has_slope(reference.chi, concepts):
                draws = (settings.resamples, settings.splits, self.seed)
                questions[each] = Question(
                    groups, partial(resample, reference.chi, concepts, *draws)
                )
        return questions

    def _groups(self, documents: Documents, selection: Selection) -> GroupSums:
        group = documents.units.groups(selection.weights > 0, self.settings.groups)
        return GroupSums(selection, group, self.layout)


def _of_units(groups: Floats) -> Moments:
    return moments_of(groups, np.empty(0))


def _of_families(family: Ints, groups: Floats) -> Moments:
    """A family fires in most documents, so groups lose nothing as its units."""
    return _of_units(family_sums(groups[groups.any(axis=1)], family))


def _halves(groups: Any) -> list[Floats]:
    return [groups[parity::2].sum(axis=0, dtype=np.float64) for parity in range(2)]
