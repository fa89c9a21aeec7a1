"""How far a run is, from storage alone: what its driver last noted, and which shards exist."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from typing import Literal, NamedTuple

import pyarrow.compute as pc
from pydantic import TypeAdapter

from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder
from chiscope.store.run import Run
from chiscope.store.sets import Part, StoredSet
from chiscope.store.shards import Shard
from chiscope.store.texts import TEXTS

ACTIVITY, LAYOUT = "status.json", "plan.json"
_CHECKED_SHARDS = 32


@dataclass
class Activity:
    """What the driver is doing. Nothing but `chiscope status` rests on it."""

    state: Literal["running", "finished", "stopped", "failed"] = "running"
    updated: float = 0
    stage: str = "Planning"
    began: float = 0
    done: float = 0
    total: float = 0
    unit: str = ""
    errors: list[tuple[str | None, str]] = field(default_factory=list)
    """Each with its set, if it has one."""


@dataclass(frozen=True)
class SetLayout:
    """Where a set's shards will be."""

    streams: dict[str, int] | None
    """The documents taken from each stream, or None until the corpus has been read."""
    records: list[str]
    """A folder per dictionary."""
    min_tokens: int


class SetStatus(NamedTuple):
    documents: int | None
    texts: int
    captured: int
    skipped: int
    checked: int
    """The documents among which the skipped ones were counted."""


def write_layout(folder: Folder, sets: dict[str, SetLayout]) -> None:
    folder.write_json(LAYOUT, {"sets": {name: asdict(layout) for name, layout in sets.items()}})


def read_status(folder: Folder) -> tuple[Activity, dict[str, SetStatus]]:
    if not folder.exists(ACTIVITY):
        raise UserError(f"{folder.url()} holds no run.")
    activity = TypeAdapter(Activity).validate_python(folder.read_json(ACTIVITY))
    sets = folder.read_json(LAYOUT)["sets"] if folder.exists(LAYOUT) else {}
    stored = [name for each in (TEXTS, "records") for name in folder.names(each)]
    is_finished = activity.state == "finished"
    status = {n: _status(folder, SetLayout(**own), stored, is_finished) for n, own in sets.items()}
    if is_finished and sets:
        run = Run(folder.url())
        skipped = Counter[str]()
        for row in run.table("sets").to_pylist()[: len(run.sets)]:
            name = row["set"] if row["set"] in sets else run.manifest.reference
            skipped[name] += row["empty"] + row["too_short"]
        status = {n: s._replace(skipped=skipped[n], checked=s.captured) for n, s in status.items()}
    return activity, status


def _status(folder: Folder, layout: SetLayout, stored: list[str], is_finished: bool) -> SetStatus:
    streams = layout.streams or {}
    texts, *records = (_chained(each, streams, stored) for each in (TEXTS, *layout.records))
    fewest = min(records, key=len, default={})
    skipped = checked = 0
    for name in [] if is_finished else list(fewest)[:: len(fewest) // _CHECKED_SHARDS + 1]:
        part = Part("", name, None, streams[Shard.of_file(name).stream])
        documents = StoredSet("", "corpus", (), layout.min_tokens).documents(folder, part)
        skipped += pc.sum(documents["skipped"], min_count=0).as_py()
        checked += len(documents)
    total = None if layout.streams is None else sum(streams.values())
    return SetStatus(total, sum(texts.values()), sum(fewest.values()), skipped, checked)


def _chained(below: str, streams: dict[str, int], stored: list[str]) -> dict[str, int]:
    """The set's documents in each of its files. Of files that overlap, the longest counts."""
    shards = [Shard.of_file(name) for name in stored if name.startswith(f"{below}/")]
    documents, reached = {}, Counter[str]()
    for shard in sorted(shards, key=lambda shard: (shard.start, -shard.stop)):
        if reached[shard.stream] <= shard.start < streams.get(shard.stream, 0):
            reached[shard.stream] = min(shard.stop, streams[shard.stream])
            documents[shard.file(below)] = reached[shard.stream] - shard.start
    return documents
