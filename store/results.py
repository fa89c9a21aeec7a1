"""Publishing tables, so that a reader never sees those of two different runs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from pydantic import TypeAdapter

from chiscope.configs.errors import UserError
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder

POINTER = "run.json"
REPORT = "report.html"
VERSION_KEY = b"chiscope_results"


@dataclass(frozen=True)
class Manifest:
    """What a run's tables were computed from."""

    version: str
    """The fingerprint of the records and the analysis settings."""
    study: dict[str, Any]
    reference: str
    held_out: str
    dictionaries: dict[str, StoredDictionary]
    provenance: dict[str, Any]
    """Resolved models, calibrations, rollout settings and library versions."""


_MANIFEST = TypeAdapter(Manifest)


def joined(by_dictionary: Mapping[str, Mapping[str, pa.Table]]) -> dict[str, pa.Table]:
    """Each table with the rows of all dictionaries, and a first column that says whose they are."""
    parts = defaultdict(list)
    for name, tables in by_dictionary.items():
        for title, table in tables.items():
            names = pa.repeat(pa.scalar(name), len(table))
            parts[title].append(table.add_column(0, "dictionary", names))
    return {title: pa.concat_tables(own) for title, own in parts.items()}


def publish(folder: Folder, manifest: Manifest, tables: Mapping[str, pa.Table]) -> None:
    """Writes a versioned folder and the copies in `tables/`, and only then points to it."""
    results = f"results/{manifest.version}"
    _write_manifest(folder, manifest)
    for name, table in tables.items():
        marked = table.replace_schema_metadata({VERSION_KEY: manifest.version})
        folder.write_parquet(f"{results}/{name}.parquet", marked)
    if folder.exists(POINTER):
        withdraw_names(folder)
        # A crash from here on must not leave new copies beside a pointer that calls them done.
        folder.write_json(POINTER, folder.read_json(POINTER) | {"copied": False})
    for stale in (REPORT, *(f"tables/{name}.parquet" for name in tables)):
        folder.remove(stale)
    pointer = {"version": manifest.version, "tables": sorted(tables), "copied": True}
    _copy(folder, results, tables)
    folder.write_json(POINTER, pointer)
    # Another driver may have copied its tables meanwhile. Whoever points last puts that right.
    mixed = [name for name in tables if _version_of_copy(folder, name) != manifest.version]
    if mixed and folder.read_json(POINTER) == pointer:
        _copy(folder, results, mixed)


def publish_names(folder: Folder, version: str, names: str, tables: Mapping[str, pa.Table]) -> None:
    """Adds the tables of one naming to published results, in place of any other's."""
    results = f"results/{version}/{names}"
    for name, table in tables.items():
        folder.write_parquet(f"{results}/{name}.parquet", table)
    if (pointer := folder.read_json(POINTER))["version"] == version:  # or another driver won
        folder.remove(REPORT)
        folder.write_json(POINTER, pointer | {"names": "", "name_tables": sorted(tables)})
        _copy(folder, results, tables)
        folder.write_json(POINTER, pointer | {"names": names, "name_tables": sorted(tables)})


def published_names(folder: Folder) -> str | None:
    """Which naming is the current one, if all of its tables are in place."""
    pointer = folder.read_json(POINTER)
    places = ("tables", f"results/{pointer['version']}/{pointer.get('names')}")
    files = [f"{at}/{name}.parquet" for at in places for name in pointer.get("name_tables", ())]
    return pointer.get("names") if all(map(folder.exists, files)) else None


def withdraw_names(folder: Folder) -> None:
    """Takes them out of the report and of `tables/`. The answers behind them stay."""
    if tables := (pointer := folder.read_json(POINTER)).pop("name_tables", ()):
        for stale in (REPORT, *(f"tables/{name}.parquet" for name in tables)):
            folder.remove(stale)
        del pointer["names"]
        folder.write_json(POINTER, pointer)


def _copy(folder: Folder, results: str, tables: Iterable[str]) -> None:
    for name in tables:
        folder.write(f"tables/{name}.parquet", folder.read(f"{results}/{name}.parquet"))


def _version_of_copy(folder: Folder, name: str) -> str | None:
    with suppress(UserError), folder.open_parquet(f"tables/{name}.parquet") as file:
        return str(file.schema_arrow.metadata[VERSION_KEY].decode())
    return None


def is_published(folder: Folder, version: str) -> bool:
    """Whether these results are the current ones, with every table and its copy in place."""
    if not folder.exists(POINTER):
        return False
    pointer = folder.read_json(POINTER)
    places = ("tables", f"results/{version}")
    wanted = {f"{place}/{name}.parquet" for place in places for name in pointer["tables"]}
    stored = {name for place in places for name in folder.names(place)}
    return bool(pointer["version"] == version and pointer["copied"] and wanted <= stored)


def describe_anew(folder: Folder, manifest: Manifest) -> None:
    """Stores settings that change no table, such as the report's, and removes the old report."""
    stored = read_manifest(folder, manifest.version)
    if stored.study != manifest.study:
        folder.remove(REPORT)
        _write_manifest(folder, replace(stored, study=manifest.study))


def _write_manifest(folder: Folder, manifest: Manifest) -> None:
    content = _MANIFEST.dump_python(manifest, mode="json")
    folder.write_json(f"results/{manifest.version}/manifest.json", content)


def read_manifest(folder: Folder, version: str) -> Manifest:
    return _MANIFEST.validate_python(folder.read_json(f"results/{version}/manifest.json"))
