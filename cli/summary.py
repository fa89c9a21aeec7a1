"""What `run` prints last: how far each set moved, what moved most, and where the report is."""

from collections import defaultdict
from statistics import median
from typing import Any

import pyarrow.compute as pc

from chiscope.cli.console import console, plain_table
from chiscope.report.labels import best_names
from chiscope.report.text import visible
from chiscope.store import Run
from chiscope.store.results import REPORT
from chiscope.store.tables import Results

_CONCEPTS, _TOKENS = 5, 4
_COUNTS = ("documents", "empty", "too_short")


def print_summary(run: Run) -> None:
    for dictionary in run.dictionaries:
        if len(run.dictionaries) > 1:
            console.print(f"\n{dictionary}", style="bold underline")
        _print_sets(run, dictionary)
        _print_moved(run, dictionary)
        _print_names(Results(run, dictionary))
        _print_omissions(run, dictionary)
    console.print(f"\nTables: {run.folder.url('tables')}\nReport: {run.folder.url(REPORT)}")


def _rows(run: Run, table: str, **allowed: list[Any]) -> list[dict[str, Any]]:
    rows = run.table(table)
    for column, values in allowed.items():
        rows = rows.filter(pc.field(column).isin(values)) if values else rows.slice(0, 0)
    return list(rows.to_pylist())


def _print_sets(run: Run, dictionary: str) -> None:
    summary = {r["set"]: r for r in _rows(run, "summary", dictionary=[dictionary], view=["all"])}
    table = plain_table("set", "documents", "empty", "short", "moved up", "down", "excess sd")
    for counts in _rows(run, "sets", dictionary=[dictionary]):
        row = counts | {k: v for k, v in summary.get(counts["set"], {}).items() if k not in _COUNTS}
        figures = [row.get(key) for key in (*_COUNTS, "moved_over", "moved_under")]
        table.add_row(
            row["set"] + " (reference)" * (row["role"] == "reference"),
            *("" if figure is None else f"{figure:,}" for figure in figures),
            _interval(*(row.get(f"excess_{key}") for key in ("sd", "low", "high"))),
        )
    console.print()
    console.print(table, soft_wrap=False)


def _print_moved(run: Run, dictionary: str) -> None:
    ranks, reference = list(range(1, _CONCEPTS + 1)), run.manifest.reference
    titles = ["moved_over", "moved_under"]
    moved = _rows(run, "lists", dictionary=[dictionary], list=titles, rank=ranks)
    tokens = defaultdict(list)
    names = best_names(Results(run, dictionary))
    concepts = [row["concept"] for row in moved]
    for row in _rows(run, "peak_tokens", dictionary=[dictionary], concept=concepts):
        tokens[row["set"], row["concept"]].append(repr(row["token"]))  # no control characters
    for name in dict.fromkeys(row["set"] for row in moved):
        table = plain_table("concept", "r (95% interval)")
        table.columns[1].no_wrap = True
        table.add_column("model-labelled name, or peak tokens" if names else "peak tokens")
        for row in (row for row in moved if row["set"] == name):
            label = tokens[name if row["list"] == "moved_over" else reference, row["concept"]]
            r = _interval(row["r"], row["r_low"], row["r_high"])
            table.add_row(
                str(row["concept"]),
                r,
                visible(names.get(row["concept"], "")) or " ".join(label[:_TOKENS]),
            )
        (row,) = _rows(run, "summary", dictionary=[dictionary], set=[name], view=["all"])
        console.print(
            f"\n{name} against {reference}: moved most from the median r of "
            f"{row['median_r']:+.2f}, where r = ln(χ / χ reference)"
        )
        console.print(table, soft_wrap=False)


def _print_names(results: Results) -> None:
    if not (rows := results.rows("names")):
        return
    named = sum(bool(row["name"]) for row in rows)
    text = f"\n{named:,} of {len(rows):,} names were written by {results.study['naming']['model']}."
    if scores := [row["score"] for row in rows if row["score"] is not None]:
        text += (
            f" {len(scores):,} took a quiz: the median score is {median(scores):.2f} (chance 0.5)."
        )
    console.print(text)


def _print_omissions(run: Run, dictionary: str) -> None:
    statistics = defaultdict(list)
    for row in _rows(run, "omissions", dictionary=[dictionary]):
        statistics[row["set"]].append(row)
    if statistics:
        console.print("\nSome statistics are left out (all are in tables/omissions.parquet):")
    for name, (first, *others) in statistics.items():
        more = f" ({len(others)} more)" if others else ""
        console.print(f"  {name}, {first['statistic']}: {first['reason']}{more}")
    if any(row["reason"].startswith("It needs") for own in statistics.values() for row in own):
        console.print("  Raise `documents` or `held_out`, or lower `analysis.min_documents`.")


def _interval(value: float | None, low: float | None, high: float | None) -> str:
    return "" if value is None else f"{value:+.2f} ({low:+.2f}, {high:+.2f})"
