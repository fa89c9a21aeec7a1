"""Which of a concept's sampled documents its names are written from, and which make its quizzes."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from chiscope.analysis.arrays import Hashes
from chiscope.analysis.passes import Workers
from chiscope.concepts.naming.samples import NOTHING, Sample, Sampler
from chiscope.concepts.naming.selection import Name, Quiz, Selection
from chiscope.store.hashing import generator, uniform

PER_PROMPT = 5
_STRATA = 10


class Drawn(NamedTuple):
    named: dict[Name, Sample]
    """In the order in which they are shown."""
    quizzed: dict[tuple[int, str, int], Sample]
    """By concept, side and size, so that two names of a concept take the same quiz."""


def quiz_key(quiz: Quiz) -> tuple[int, str, int]:
    return quiz.name.concept, quiz.side, quiz.windows


def draw(selection: Selection, workers: Workers) -> Drawn:
    settings, seed = selection.settings, selection.results.study["seed"]
    samples = dict(_samples(selection, workers))
    named, seen = {}, defaultdict(list)
    for name in selection.names:
        firing = samples[name.source].of(name.concept, fires=True)
        order = generator(seed, f"windows of {name.concept}").permutation
        named[name] = _stratified(firing, settings.windows, order)
        seen[name.concept].append(named[name].text)
    quizzed = {
        (concept, side, size): _quiz(
            samples[side], concept, np.concatenate(seen[concept]), size, seed
        )
        for concept, side, size in dict.fromkeys(map(quiz_key, selection.quizzes))
    }
    return Drawn(named, quizzed)


def _samples(selection: Selection, workers: Workers) -> Iterator[tuple[str, Sample]]:
    results, settings = selection.results, selection.settings
    wanted = defaultdict(set)
    for concept, name in (*selection.names, *(quiz_key(q)[:2] for q in selection.quizzes)):
        wanted[name].add(concept)
    quiz = 2 * max(settings.quiz_windows, settings.check_windows)
    sizes = quiz, max(_STRATA * settings.windows, settings.windows + quiz)
    for name, concepts in wanted.items():
        folder, ids, seed = results.run.folder, np.array(sorted(concepts)), results.study["seed"]
        sampler = Sampler(folder, results.dictionary, name, ids, sizes, seed)
        parts = range(len(results.dictionary.sets[name].parts))
        shares = [parts[i :: workers.count] for i in range(min(workers.count, len(parts)))]
        yield name, _merged(sampler, workers.map(sampler, shares))


def _merged(sampler: Sampler, samples: Iterable[Sample]) -> Sample:
    return reduce(lambda *both: sampler.merge(both), samples, NOTHING)


def _stratified(firing: Sample, count: int, shuffled: Callable[[Any], Any]) -> Sample:
    """As many from each tenth by peak, or all if there are no more."""
    groups = np.array_split(np.argsort(-firing.peak, kind="stable"), min(_STRATA, count))
    quotas = map(len, np.array_split(np.arange(count), len(groups)))
    chosen = [np.sort(group)[:quota] for group, quota in zip(groups, quotas, strict=True)]
    return firing.take(shuffled(np.concatenate(chosen)))


def _quiz(sample: Sample, concept: int, seen: Hashes, size: int, seed: int) -> Sample:
    """Shuffled ten at a time, so that a shorter quiz is the start of a longer one, and is free."""
    halves = []
    for fires in (True, False):
        own = sample.of(concept, fires)
        unseen = np.flatnonzero(~np.isin(own.text, seen))
        halves.append(
            own.take(unseen[np.argsort(_chance(own, concept, seed, "quiz")[unseen])[:size]])
        )
    both = Sample.joined(halves)
    block = np.concatenate([np.arange(len(half.order)) // PER_PROMPT for half in halves])
    return both.take(np.lexsort((_chance(both, concept, seed, "quiz order"), block)))


def _chance(sample: Sample, concept: int, seed: int, purpose: str) -> Any:
    return uniform(sample.text, seed, f"{purpose} {concept}")
