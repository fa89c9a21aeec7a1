"""What `plan` and `status` print: a row per set."""

from __future__ import annotations

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TYPE_CHECKING

from rich.console import Console
from rich.filesize import decimal

from chiscope.cli.console import console, plain_table

if TYPE_CHECKING:  # `status` answers without importing what plans a study
    from chiscope.cluster.outlook import Outlook
    from chiscope.concepts.language.answers import Cost
    from chiscope.configs.naming import Naming
    from chiscope.store.status import Activity, SetStatus


def print_outlook(sets: Mapping[str, Outlook], to: Console = console) -> None:
    table = plain_table("set", "documents", "texts stored", "captured", "tokens left", "to store")
    for name, each in sets.items():
        documents = f"{'~' * each.is_estimate}{each.documents:,}"
        left = (
            (f"~{each.tokens_left:,}", f"~{decimal(each.bytes_left)}") if each.tokens_left else "00"
        )
        table.add_row(name, documents, f"{each.texts:,}", f"{each.captured:,}", *left)
    to.print(table, soft_wrap=False)


def print_estimate(naming: Naming, cost: Cost, is_bound: bool, spent: Cost) -> None:
    def words(cost: Cost) -> str:
        return f"{cost.requests:,} requests and {cost.tokens:,} tokens"

    hosts = sorted({model.host for model in (naming.namer, naming.second) if model.endpoint})
    where = f"Text goes to {' and '.join(hosts)}." if hosts else "No text leaves the cluster."
    size = "up to about" if is_bound else "about"
    console.print(f"\nNaming takes {size} {words(cost)} in all. {where}")
    if spent.requests:
        console.print(f"{words(spent)} are spent, and their answers are not asked for again.")
    limits = naming.budget.requests, naming.budget.tokens
    if any(limit and limit < wanted for limit, wanted in zip(limits, cost, strict=True)):
        console.print("That is over the budget, at which the stage will stop.")


def print_status(activity: Activity, sets: Mapping[str, SetStatus]) -> None:
    ago = timedelta(seconds=round(max(time.time() - activity.updated, 0)))
    console.print(f"{activity.state.capitalize()}, as of {ago} ago.")
    if activity.state != "finished":
        console.print(_stage(activity))
    table = plain_table("set", "documents", "texts stored", "captured", "skipped", "errors")
    for name, each in sets.items():
        documents = "?" if each.documents is None else f"{each.documents:,}"
        skipped = f"{each.skipped:,}" + f" of {each.checked:,}" * (each.checked < each.captured)
        errors = sum(owner == name for owner, _ in activity.errors)
        table.add_row(
            name, documents, f"{each.texts:,}", f"{each.captured:,}", skipped, str(errors)
        )
    if sets:
        console.print(table, soft_wrap=False)
    for _, message in activity.errors:
        console.print(f"Error: {message}")


def _stage(activity: Activity) -> str:
    text = f"{activity.stage}: {activity.done:,.0f}/{activity.total:,.0f} {activity.unit}"
    if not activity.done:
        return text
    rate = activity.done / max(activity.updated - activity.began, 1e-3)
    left = timedelta(seconds=round((activity.total - activity.done) / rate))
    return f"{text}, {rate:,.1f}/s, {left} left"
