"""Which concepts are named, from which set's text, and which quizzes their names take."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, zip_longest
from typing import NamedTuple

import numpy as np

from chiscope.configs.errors import UserError
from chiscope.configs.naming import LISTS, Naming
from chiscope.store.hashing import generator
from chiscope.store.tables import Results

CHECKED_LISTS = (
    *("random_under", "random_middle", "random_over"),
    *("extreme_under_filtered", "extreme_over_filtered", "extreme_under", "extreme_over"),
)
MOVER_LISTS = ("mass_gain", "mass_loss", "controls")
FAMILY_MEMBERS, MOVED_FAMILIES = 16, 10


class Name(NamedTuple):
    """A concept, and the set from whose windows it is named."""

    concept: int
    source: str


class Quiz(NamedTuple):
    name: Name
    side: str
    """The set whose windows it shows."""
    windows: int


class Entry(NamedTuple):
    set: str
    list: str
    concept: int


class Selection:
    def __init__(self, results: Results, settings: Naming) -> None:
        self.results, self.settings = results, settings
        self.reference, self.held_out = results.reference, results.held_out
        self.firing = {
            name: results.columns("chi", set=name, window="all")["firing_documents"]
            for name in results.sets
        }
        self._first: dict[tuple[int, str], Name] = {}
        self.checks = self._checks()
        self.movers = self._movers() if settings.agreement else []
        own = [
            Name(c, s) for at, _, c in (*self.checks, *self.movers) for s in (self.reference, at)
        ]
        for name in own:
            self._first.setdefault((name.concept, self.kind(name.source)), name)
        self.listed = {
            entry: self._name(entry.concept, self._side(entry)) for entry in self._listed()
        }
        chosen = [self._name(concept, self._richest(concept)) for concept in self._chosen()]
        self.families = {
            family: [self._name(concept, self._richest(concept)) for concept in members]
            for family, members in self._families().items()
        }
        shown = [*self.listed.values(), *chosen, *chain(*self.families.values())]
        baseline = [Name(entry.concept, self.held_out) for entry in self.movers]
        self.names = list(dict.fromkeys([*shown, *own, *baseline]))
        quizzes = [self.own_quiz(name) for name in shown if settings.score]
        quizzes += chain(*map(self.check_quizzes, self.checks))
        for at, _, concept in self.movers:
            quizzes += [*self.both_sides(concept, at), *self.both_sides(concept, self.held_out)]
        self.quizzes = list(dict.fromkeys(quizzes))

    def kind(self, name: str) -> str:
        """Sets of one kind of text share their names."""
        name = self.reference if name == self.held_out else name
        is_sampled = self.results.dictionary.sets[name].kind == "rollouts"
        ungrouped = "rollouts" if is_sampled and name != self.reference else name
        return self.results.place_of(name)[0] or ungrouped

    def own_quiz(self, name: Name) -> Quiz:
        """On its own kind of text. For the reference that is held-out, if it fires enough there."""
        windows, side = self.settings.quiz_windows, name.source
        if side == self.reference and self.held_out in self.firing:
            unseen = self.firing[side][name.concept] - self.settings.windows
            if self.firing[self.held_out][name.concept] >= min(windows, unseen):
                side = self.held_out
        return Quiz(name, side, windows)

    def check_quizzes(self, entry: Entry) -> list[Quiz]:
        """The reference's name, then the set's."""
        names = (Name(entry.concept, source) for source in (self.reference, entry.set))
        return [Quiz(name, self.held_out, self.settings.check_windows) for name in names]

    def both_sides(self, concept: int, other: str) -> list[Quiz]:
        """The reference's name and the other's, on the reference's side and then on the other."""
        sides = (self.reference if other == self.held_out else self.held_out, other)
        names = [Name(concept, source) for source in (self.reference, other)]
        return [Quiz(name, side, self.settings.quiz_windows) for side in sides for name in names]

    def _name(self, concept: int, source: str) -> Name:
        """One that exists for this kind of text, unless it rests on fewer windows."""
        name = self._first.setdefault((concept, self.kind(source)), Name(concept, source))
        wanted = min(self.settings.windows, self.firing[source][concept])
        return name if self.firing[name.source][concept] >= wanted else Name(concept, source)

    def _side(self, entry: Entry) -> str:
        if entry.list.endswith("covered") or entry.list.startswith("missing_from_reference"):
            return entry.set
        return self._richest(entry.concept, entry.set)

    def _richest(self, concept: int, *among: str) -> str:
        """The reference, unless another set can show the concept in more windows."""
        others = among or [name for name in self.results.sets if name != self.held_out]
        most = self.settings.windows
        return max(self.reference, *others, key=lambda name: min(self.firing[name][concept], most))

    def _entries(self, name: str, title: str) -> list[Entry]:
        rows = self.results.columns("lists", set=name, list=title)
        return [Entry(name, title, concept) for concept in rows["concept"].tolist()]

    def _listed(self) -> list[Entry]:
        titles = [title for title in LISTS if title in self.settings.lists]
        sets, length = (self.reference, *self.results.compared), self.settings.list_length
        return [e for title in titles for name in sets for e in self._entries(name, title)[:length]]

    def _others(self) -> list[str]:
        """The sets that can be compared with the reference on held-out text."""
        compared = [name for name in self.results.compared if name != self.held_out]
        return compared if self.held_out in self.firing else []

    def _checks(self) -> list[Entry]:
        """Per kind of text, distinct concepts from each list in turn, which fire on both sides."""
        pools: dict[str, dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        for name in self._others():
            fires = (self.firing[name] > 0) & (self.firing[self.reference] > 0)
            for title in CHECKED_LISTS:
                own = self._entries(name, title)
                pools[self.kind(name)][title] += [entry for entry in own if fires[entry.concept]]
        checks = []
        for kind, by_list in pools.items():
            random = generator(self.results.study["seed"], f"name check {kind}")
            shuffled = [[own[i] for i in random.permutation(len(own))] for own in by_list.values()]
            seen: set[int] = set()
            in_turn = chain(*zip_longest(*(_unseen(own, seen) for own in shuffled)))
            checks += list(filter(None, in_turn))[: self.settings.check_entries]
        return checks

    def _movers(self) -> list[Entry]:
        """A concept that moved in several sets is tested in the one where it moved most."""
        return [
            Entry(name, title, row["concept"])
            for name in self._others()
            for title in MOVER_LISTS
            for row in self.results.rows("lists", set=name, list=title)[: self.settings.list_length]
            if row["moved_most_in"] in (name, None)
        ]

    def _chosen(self) -> list[int]:
        if self.settings.concepts == "all":
            return list(range(self.results.width))
        return _known("concept", self.settings.concepts, self.results.width)

    def _families(self) -> dict[int, list[int]]:
        """Each family's members of the highest χ, over all sets."""
        results, wanted = self.results, self.settings.families
        family = results.columns("family_members")["family"]
        if wanted == "moved":
            moved = (
                sorted(
                    results.rows("families", set=name, moved=way), key=lambda row: -abs(row["r"])
                )
                for name in results.compared
                for way in ("over", "under")
            )
            wanted = [row["family"] for rows in moved for row in rows[:MOVED_FAMILIES]]
        chi = np.sum([results.chi(name) for name in results.sets], axis=0)
        order = np.argsort(-chi, kind="stable")
        known = _known("family", wanted, family.max() + 1)
        return {each: order[family[order] == each][:FAMILY_MEMBERS].tolist() for each in known}


def _unseen(entries: list[Entry], seen: set[int]) -> Iterator[Entry]:
    for entry in entries:
        if entry.concept not in seen:
            seen.add(entry.concept)
            yield entry


def _known(what: str, ids: list[int], count: int) -> list[int]:
    if unknown := [each for each in ids if each >= count]:
        raise UserError(f"naming: there is no {what} {unknown[0]}. Ids run from 0 to {count - 1}.")
    return ids
