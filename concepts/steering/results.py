"""Which edits an experiment tries, and the tables that their stored scores make."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.special import stdtrit

from chiscope.concepts.steering.pairs import Pair
from chiscope.configs.errors import UserError
from chiscope.configs.steering import Edit, Steering
from chiscope.store.hashing import uniform

_EFFECT = dict.fromkeys(("effect", "effect_low", "effect_high"), pa.float64())
_EDIT = {"concept": pa.int32(), "strength": pa.float64()}
_SCORES = {"preference": pa.float64(), "nll": pa.float64()}

SCHEMAS = {
    "pairs": pa.schema({"pair": pa.int32(), "first": pa.string(), "second": pa.string()} | _SCORES),
    "concepts": pa.schema(
        {"rank": pa.int32(), "concept": pa.int32(), "token": pa.string()}
        | {"firing_pairs": pa.int64()}
        | dict.fromkeys(("estimate", "estimate_se", "magnitude"), pa.float64())
        | _EFFECT
    ),
    "response": pa.schema(_EDIT | {"control": pa.bool_()} | _SCORES | _EFFECT),
    "trials": pa.schema(_EDIT | {"pair": pa.int32()} | _SCORES),
}


class Design(NamedTuple):
    ranked: pa.Table
    ablations: list[Edit]
    additions: list[Edit]
    controls: list[int]

    @classmethod
    def of(cls, settings: Steering, estimates: pa.Table) -> "Design":
        """A concept that fires in no pair ranks last, and is only tried if it is asked for."""
        width = len(estimates)
        if (highest := max(settings.concepts, default=0)) >= width:
            raise UserError(
                f"concepts: there is no concept {highest}. Ids run from 0 to {width - 1}."
            )
        column = "estimate" if settings.rank_by == "mean" else "magnitude"
        fires = estimates["firing_pairs"].to_numpy() > 0
        order = np.lexsort((-np.abs(estimates[column].to_numpy()), ~fires))
        ablated, steered = (
            list(dict.fromkeys([*order[: min(count, fires.sum())].tolist(), *settings.concepts]))
            for count in (settings.top, settings.steered)
        )
        shuffled = np.argsort(uniform(np.arange(width, dtype=np.uint64), settings.seed, "control"))
        controls = shuffled[~np.isin(shuffled, ablated + steered)][: settings.controls].tolist()
        additions = [
            Edit(concept=concept, strength=strength, unit=settings.unit)
            for concept in (steered + controls if steered else [])
            for strength in sorted(set(settings.strengths) - {0})
        ]
        ablations = [Edit(concept=concept, ablate=True) for concept in ablated]
        return cls(estimates.take(order), ablations, additions, controls)


def tables_of(
    design: Design, pairs: tuple[Pair, ...], scores: Callable[[Edit | None], pa.Table]
) -> dict[str, pa.Table]:
    unedited, numbers = scores(None), np.arange(1, len(pairs) + 1)
    tried = {edit: scores(edit) for edit in design.ablations + design.additions}
    before = unedited["preference"].to_numpy()
    effects = {edit: _effect(own["preference"].to_numpy() - before) for edit, own in tried.items()}
    confirmed = {edit.concept: effects[edit] for edit in design.ablations}
    concepts = [
        row | {"rank": rank} | confirmed.get(row["concept"], {})
        for rank, row in enumerate(design.ranked.to_pylist(), 1)
    ]
    response = [
        {"concept": edit.concept, "strength": edit.strength}
        | {"control": edit.concept in design.controls}
        | {name: tried[edit][name].to_numpy().mean() for name in _SCORES}
        | effects[edit]
        for edit in design.additions
    ]
    trials = [
        pa.table(
            [pa.repeat(edit.concept, len(own)), pa.repeat(edit.strength, len(own)), numbers, *own],
            SCHEMAS["trials"].names,
        ).cast(SCHEMAS["trials"])
        for edit, own in tried.items()
    ]
    return {
        "pairs": pa.table(
            [numbers, *map(list, zip(*pairs, strict=True)), *unedited], schema=SCHEMAS["pairs"]
        ),
        "concepts": pa.Table.from_pylist(concepts, SCHEMAS["concepts"]),
        "response": pa.Table.from_pylist(response, SCHEMAS["response"]),
        "trials": pa.concat_tables([SCHEMAS["trials"].empty_table(), *trials]),
    }


def _effect(changes: NDArray[np.float64]) -> dict[str, Any]:
    """The mean change, and its 95% Student interval over pairs."""
    mean, count = changes.mean(), len(changes)
    if count < 2:
        return {"effect": mean}
    margin = stdtrit(count - 1, 0.975) * changes.std(ddof=1) / np.sqrt(count)
    return {"effect": mean, "effect_low": mean - margin, "effect_high": mean + margin}
