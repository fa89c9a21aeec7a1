"""Which documents are compared: count matching, views and position windows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from chiscope.analysis.arrays import Mask
from chiscope.analysis.documents import Documents
from chiscope.analysis.selections import Selection
from chiscope.configs.study import Study

ALL, LENGTH_MATCHED, GARBLED_REMOVED, LOOPS_REMOVED, COUNT_CONTROL = VIEWS = (
    "all",
    "length_matched",
    "garbled_removed",
    "loops_removed",
    "count_control",
)
NO_NLL = "It does not apply: an annotator has no language model, and so no NLL."


class Matched(NamedTuple):
    """Equally many documents of a set and of held-out."""

    own: Selection
    held_out: Selection


class Sides(NamedTuple):
    """The documents behind a view's per-concept results."""

    own: Selection
    counted: Selection
    """Where the set's firing counts come from. Only `match: all` makes it more than `own`."""
    reference_lengths: tuple[float, ...]
    """The weight of the reference's documents in each length bin."""


@dataclass
class Plan:
    """Everything for which one set is compared with the reference."""

    sides: dict[str, Sides] = field(default_factory=dict)
    """By view."""
    matched: dict[str, list[Matched]] = field(default_factory=dict)
    """By view. Only the count control has more than one draw."""
    windows: dict[int, Matched] = field(default_factory=dict)
    too_small: dict[str | int, str] = field(default_factory=dict)
    """Why a view or window has no matched documents."""


class Planner:
    """Plans each set from its own, held-out's and the reference's documents.

    Other sets matter only under `match: all`.
    """

    def __init__(self, sets: Mapping[str, Documents], study: Study, has_nll: bool = True) -> None:
        self._sets, self._study, self._has_nll = sets, study, has_nll
        self._least = study.analysis.min_documents
        nll = sets[study.held_out_set].nll
        nll = nll[~np.isnan(nll)].astype(np.float64)
        percentile = study.analysis.garbled_percentile
        self.garbled_nll = np.percentile(nll, percentile) if len(nll) else np.float64(np.nan)

    def garbled(self, documents: Documents) -> Mask:
        """Documents whose mean NLL is above held-out's 99th percentile."""
        return np.greater(documents.nll, self.garbled_nll)

    def plan(self, name: str) -> Plan:
        plan = Plan()
        whole = self._kept(name, lambda documents: documents.everything)
        kept = {
            ALL: whole,
            LENGTH_MATCHED: self._length_matched(whole),
            GARBLED_REMOVED: self._kept(name, lambda documents: documents.nll <= self.garbled_nll),
            LOOPS_REMOVED: self._kept(name, lambda documents: ~documents.loops),
        }
        for view, masks in kept.items():
            if reason := self._too_small(name, masks):
                plan.too_small[view] = reason
            else:
                plan.matched[view] = [self._match(name, masks, _smallest(masks))]
            if masks[name].sum() >= (1 if view == ALL else self._least):
                plan.sides[view] = self._sides(name, view, masks[name], plan)
        if GARBLED_REMOVED in plan.matched:
            count = _smallest(kept[GARBLED_REMOVED])
            draws = range(self._study.analysis.count_control_draws)
            plan.matched[COUNT_CONTROL] = [self._match(name, whole, count, draw=d) for d in draws]
        else:
            plan.too_small[COUNT_CONTROL] = f"It needs the count of the view {GARBLED_REMOVED}."
        if not self._has_nll:
            plan.too_small |= dict.fromkeys((GARBLED_REMOVED, COUNT_CONTROL), NO_NLL)
        for window in range(len(self._sets[name].in_window)):
            self._plan_window(name, window, plan)
        return plan

    def _plan_window(self, name: str, window: int, plan: Plan) -> None:
        def inside(documents: Documents) -> Mask:
            return np.asarray(documents.in_window[window] > 0)

        masks = self._kept(name, inside)
        if reason := self._too_small(name, masks):
            plan.too_small[window] = reason
        elif not inside(self._sets[self._study.reference]).any():
            plan.too_small[window] = "No document of the reference is this long."
        else:
            plan.windows[window] = self._match(name, masks, _smallest(masks), window)

    def _kept(self, name: str, rule: Callable[[Documents], Mask]) -> dict[str, Mask]:
        """What a rule keeps of a set, and of each set that its count is matched with."""
        masks = {n: rule(self._sets[n]) for n in (name, self._study.held_out_set)}
        if self._study.match == "all":
            for other, documents in self._sets.items():
                if (
                    other != self._study.reference
                    and (mask := rule(documents)).sum() >= self._least
                ):
                    masks[other] = mask
        return masks

    def _length_matched(self, masks: dict[str, Mask]) -> dict[str, Mask]:
        """In each length bin, every set is cut to the smallest count."""
        matched = {name: np.zeros_like(mask) for name, mask in masks.items()}
        for length in range(self._study.analysis.length_bin_count):
            inside = {name: self._sets[name].length_bin == length for name in masks}
            count = _smallest(inside)
            for name, mask in inside.items():
                matched[name] |= self._sets[name].units.subsample(mask, count, "draw 0")
        return matched

    def _too_small(self, name: str, masks: dict[str, Mask]) -> str | None:
        for member in (name, self._study.held_out_set):
            if (count := int(masks[member].sum())) < self._least:
                return f"It needs {self._least} documents, and {member} has {count} here."
        return None

    def _match(
        self,
        name: str,
        masks: dict[str, Mask],
        count: int,
        window: int | None = None,
        draw: int = 0,
    ) -> Matched:
        def cut(member: str) -> Selection:
            chosen = self._sets[member].units.subsample(masks[member], count, f"draw {draw}")
            return Selection.of(member, chosen, window)

        return Matched(cut(name), cut(self._study.held_out_set))

    def _sides(self, name: str, view: str, mask: Mask, plan: Plan) -> Sides:
        own = counted = Selection.of(name, mask)
        if self._study.match == "all" and view in plan.matched:
            own = plan.matched[view][0].own
        bins = self._study.analysis.length_bin_count
        if view != LENGTH_MATCHED:
            return Sides(own, counted, (1.0,) * bins)
        # Beside the whole reference, a set of short documents would keep every shift that
        # shortness causes. So the reference is weighted to the same mix of lengths.
        wanted = np.bincount(self._sets[name].length_bin[mask], minlength=bins)
        reference = self._sets[self._study.reference]
        present = np.bincount(reference.length_bin, reference.size, minlength=bins)
        return Sides(own, counted, tuple(wanted / np.maximum(present, 1)))


def _smallest(masks: dict[str, Mask]) -> int:
    return min(int(mask.sum()) for mask in masks.values())
