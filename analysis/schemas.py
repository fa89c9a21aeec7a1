"""The columns of every table that the statistics fill. docs/tables.md describes each."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from chiscope.analysis.curves import Histogram, RankCurve, RatioCurve
from chiscope.analysis.resampling import DeltaSlope, Excess
from chiscope.analysis.shape import Shape
from chiscope.analysis.two_corpus import STATUSES, NoiseFloor, TypeShares

_SHIFT = ("chi", "chi_reference", "r", "r_low", "r_high", "p", "q")
_FIRING = ("firing_documents", "firing_documents_reference")
_MISSING = ("missing_from_set", "missing_from_reference", "silent")
_MATCHED = ("documents", "slope_concepts", *Shape._fields, "delta_slope")
_CURVE = ("set", "window", "series")

_COLUMNS = {
    "sets": (
        *("set", "kind", "role", "drawn", "empty", "too_short", "documents", "units", "tokens"),
        *("sinks", "median_tokens", "concepts_per_document", "cut_off_share", "loop_share"),
        *("median_nll", "garbled_nll", "garbled_share"),
    ),
    "omissions": ("set", "statistic", "reason"),
    "chi": ("set", "window", "concept", "chi", "firing_documents"),
    "sources": ("set", "source", "documents", "tokens", "activation_share"),
    "source_chi": ("set", "source", "concept", "chi"),
    "performance": ("set", "concept", "performance", "firing_documents"),
    "peak_tokens": ("set", "concept", "rank", "token_id", "token", "share"),
    "concepts": (
        *("set", "view", "concept", *_SHIFT, "class", *_FIRING),
        *("rerun_sd", "stays", "garbled_share"),
    ),
    "families": ("set", "family", "concepts", *_SHIFT, "moved"),
    "family_members": ("concept", "family", "cosine"),
    "summary": (
        *("set", "view", *_MATCHED, *DeltaSlope._fields[1:], *Excess._fields),
        *(*_MISSING, *(f"{name}_held_out" for name in _MISSING)),
        *("median_r", "ranked", "moved_over", "moved_under"),
    ),
    "windows": ("set", "window", *_MATCHED),
    "lists": (
        *("set", "list", "rank", "concept", *_SHIFT, "class", *_FIRING, "rerun_sd", "stays"),
        *("garbled_share", "fires_outside", "moved_most_in", "control_of"),
    ),
    "list_summary": (
        *("set", "list", "candidates", "entries", "median_firing_documents"),
        *("median_garbled_share", "mean_stays"),
    ),
    "rank_curves": (*_CURVE, *RankCurve._fields),
    "ratio_curves": (*_CURVE, *RatioCurve._fields),
    "histograms": (*_CURVE, "quantity", *Histogram._fields),
    "two_corpus": (
        *("set", "concept", "chi", "chi_reference", "r", "status", "class", *_FIRING),
        *("r_half_1", "r_half_2", "peak_type"),
    ),
    "two_corpus_summary": (
        *("set", "documents", "documents_reference", *STATUSES, "under", "middle", "over"),
        *("r_p10", "r_p90", *NoiseFloor._fields),
    ),
    "peak_types": ("set", "class", "peak_type", *TypeShares._fields),
}

_TEXTS = {
    *("set", "kind", "role", "statistic", "reason", "window", "source", "token", "view", "class"),
    *("moved", "list", "moved_most_in", "series", "quantity", "status", "peak_type"),
}
_INTEGERS = {
    *("drawn", "empty", "too_short", "documents", "documents_reference", "units", "tokens"),
    *("sinks", "concept", "concepts", "family", "rank", "token_id", "slope_concepts", "ranked"),
    *("moved_over", "moved_under", "control_of", "candidates", "entries", "first_rank"),
    *("last_rank", "under", "middle", "over", "halves_compared", *STATUSES, *_FIRING, *_MISSING),
    *(f"{name}_held_out" for name in _MISSING),
}
_TYPES = (
    dict.fromkeys(_TEXTS, pa.string())
    | dict.fromkeys(_INTEGERS, pa.int64())
    | {"fires_outside": pa.bool_()}
)
SCHEMAS = {
    table: pa.schema({name: _TYPES.get(name, pa.float64()) for name in names})
    for table, names in _COLUMNS.items()
}


class Tables:
    """Collects rows. A single value is repeated, and NaN or an absent column becomes null."""

    def __init__(self) -> None:
        self._parts = {name: [schema.empty_table()] for name, schema in SCHEMAS.items()}

    def add(self, table: str, given: Mapping[str, Any] = {}, **more: Any) -> None:
        schema, columns = SCHEMAS[table], {**given, **more}
        assert columns.keys() <= set(schema.names), columns.keys() - set(schema.names)
        many = {n: v for n, v in columns.items() if isinstance(v, pa.Array) or np.ndim(v)}
        rows = max(map(len, many.values()), default=1)
        arrays = []
        for column in schema:
            if column.name in many:
                arrays.append(pa.array(many[column.name], from_pandas=True).cast(column.type))
            else:
                value = pa.scalar(np.asarray(columns.get(column.name)).item(), from_pandas=True)
                arrays.append(pa.repeat(value.cast(column.type), rows))
        self._parts[table].append(pa.table(arrays, schema))

    def omit(self, name: str, statistic: str, reason: str) -> None:
        self.add("omissions", set=name, statistic=statistic, reason=reason)

    def finish(self) -> dict[str, pa.Table]:
        return {name: pa.concat_tables(parts) for name, parts in self._parts.items()}


def named(indices: Any, names: tuple[str, ...] | list[str]) -> pa.Array:
    """Each index's name, or null for a negative one."""
    return pa.array(names, pa.string()).take(pa.array(indices, mask=np.asarray(indices) < 0))
