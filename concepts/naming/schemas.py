"""The columns of naming's tables. docs/naming.md describes each."""

from collections.abc import Iterable

import pyarrow as pa

from chiscope.store.tables import Row

_LABEL = ("name", "description", "labelled_by", "failure")
_SCORE = ("quiz_set", "firing", "non_firing", "answered", "score", "scored_by", "unscored")
_ENTRY = ("set", "list", "concept")
_COLUMNS = {
    "names": ("concept", "source", "kind", *_LABEL, "windows", "quiz_set", "score", "unscored"),
    "list_names": (*_ENTRY, "source", "name", "labelled_by", "score", "reused"),
    "family_names": ("family", *_LABEL, "concepts"),
    "quizzes": ("concept", "source", "windows", *_SCORE),
    "name_check": (
        *("kind", *_ENTRY, "firing_documents", "chi"),
        *("score_reference", "score_set", "gap", "unscored"),
    ),
    "name_check_summary": (
        *("kind", "cell", "entries", "scored", "gap", "gap_low", "gap_high"),
        *("score_reference", "score_set", "weak_reference", "weak_set"),
    ),
    "name_agreement": (
        *(*_ENTRY, "reference_on_reference", "set_on_reference", "reference_on_set", "set_on_set"),
        *("gap_on_reference", "gap_on_set", "threshold", "agree", "unscored"),
    ),
    "themes": ("scheme", "theme", "description", "labelled_by"),
    "theme_codes": ("scheme", "concept", "source", "theme", "second_theme"),
    "theme_shares": (
        *("scheme", "set", "list", "theme", "concepts", "share", "share_low", "share_high"),
        *("share_agreed", "share_beyond_noise"),
    ),
    "theme_summary": (
        *("scheme", "labelled_by", "second_coder", "concepts", "coded_by_both"),
        *("same_share", "kappa", "omitted"),
    ),
    "naming_costs": (
        *("task", "model", "questions", "answered", "not_asked", "requests"),
        *("refused", "cut_off", "malformed", "rejected", "timed_out", "tokens"),
    ),
}
_TEXTS = {
    *(*_LABEL, "source", "kind", "quiz_set", "scored_by", "unscored", "set", "list", "cell"),
    *("scheme", "theme", "second_theme", "second_coder", "omitted", "task", "model"),
}
_INTEGERS = {
    *("concept", "concepts", "family", "windows", "firing", "non_firing", "firing_documents"),
    *("entries", "scored", "coded_by_both", *_COLUMNS["naming_costs"][2:]),
}
_TYPES = (
    dict.fromkeys(_TEXTS, pa.string())
    | dict.fromkeys(_INTEGERS, pa.int64())
    | dict.fromkeys(("reused", "agree"), pa.bool_())
)
SCHEMAS = {
    table: pa.schema({name: _TYPES.get(name, pa.float64()) for name in names})
    for table, names in _COLUMNS.items()
}


def table_of(title: str, given: Iterable[Row]) -> pa.Table:
    """NaN and an absent column become null. What the table has no column for is left out."""
    schema, rows = SCHEMAS[title], list(given)
    columns = [
        pa.array([row.get(c.name) for row in rows], c.type, from_pandas=True) for c in schema
    ]
    return pa.table(columns, schema=schema)
