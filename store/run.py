"""A finished run, for notebooks and for the report."""

from __future__ import annotations

import os
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import scipy

from chiscope.configs.errors import UserError, suggestion
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder
from chiscope.store.folds import peaks_file
from chiscope.store.output import STUDY, command_of
from chiscope.store.records import MEAN_COLUMNS, firings_of
from chiscope.store.results import POINTER, read_manifest
from chiscope.store.sets import Part


class Run:
    """The results under an `output` folder, as they were when it was opened.

    A study with several SAEs needs `dictionary` wherever a method takes it.
    """

    def __init__(self, output: str | os.PathLike[str]) -> None:
        self.folder = Folder(output)
        if not self.folder.exists(POINTER):
            other = command_of(self.folder) or STUDY
            what = "no finished run" if other == STUDY else f"no study: `chiscope {other}` made it"
            raise UserError(f"{self.folder.url()} holds {what}.")
        pointer = self.folder.read_json(POINTER)
        self.manifest = read_manifest(self.folder, pointer["version"])
        results = f"results/{pointer['version']}"
        self._places = dict.fromkeys(pointer["tables"], results)
        if names := pointer.get("names"):
            self._places |= dict.fromkeys(pointer["name_tables"], f"{results}/{names}")
        self.tables: list[str] = list(self._places)
        self.dictionaries = list(self.manifest.dictionaries)
        self.sets = list(self.manifest.dictionaries[self.dictionaries[0]].sets)

    def __repr__(self) -> str:
        return f"Run({self.folder.url()!r}, sets={self.sets})"

    def table(self, name: str) -> pa.Table:
        """One of `tables`."""
        if name not in self.tables:
            raise UserError(f"The run has no table {name!r}. {suggestion(name, self.tables)}")
        return self.folder.read_parquet(f"{self._places[name]}/{name}.parquet")

    def documents(self, name: str, dictionary: str | None = None) -> pa.Table:
        """The documents that a set's χ is computed from, with their text and token ids."""
        tables = []
        for part, documents in self._parts(name, dictionary):
            texts = self.folder.read_parquet(part.texts, ["index", "text"])
            tokens = self.folder.read_parquet(part.records, ["tokens"])["tokens"]
            text = texts["text"].take(pc.index_in(documents["index"], texts["index"]))
            tables.append(
                documents.drop_columns(["index", "row", "skipped"])
                .add_column(1, "text", text)
                .append_column("tokens", tokens.take(documents["row"]))
            )
        return pa.concat_tables(tables)

    def firings(self, name: str, dictionary: str | None = None) -> scipy.sparse.csr_array:
        """s(c, d), with a row per document as in `documents`, and a column per concept."""
        width = self._dictionary(dictionary).width
        matrices = []
        for part, documents in self._parts(name, dictionary):
            firings = firings_of(self.folder.read_parquet(part.records, MEAN_COLUMNS))
            matrices.append(firings.by_document(width)[np.asarray(documents["row"])])
        matrix = scipy.sparse.vstack(matrices, format="csr")
        matrix.sort_indices()
        return matrix

    def top_peaks(self, dictionary: str | None = None) -> pa.Table:
        """Of a reference with `keep`: each concept's highest activation among all its documents."""
        parts = self._dictionary(dictionary).sets[self.manifest.reference].parts
        if not parts[0].is_folded:
            raise UserError("Only a reference with `keep` has top peaks. The records have all.")
        best: list[pa.Table] = []
        for part in parts:
            both = pa.concat_tables([*best, self.folder.read_parquet(peaks_file(part.records))])
            both = both.sort_by([("concept", "ascending"), ("peak", "descending")])
            best = [both.take(np.unique(both["concept"], return_index=True)[1])]
        return best[0]

    def _dictionary(self, name: str | None) -> StoredDictionary:
        if name is None and len(self.dictionaries) == 1:
            name = self.dictionaries[0]
        if name is None or name not in self.dictionaries:
            raise UserError(f"Pass one of these as `dictionary`: {', '.join(self.dictionaries)}.")
        return self.manifest.dictionaries[name]

    def _parts(self, name: str, dictionary: str | None) -> Iterator[tuple[Part, pa.Table]]:
        if name not in self.sets:
            raise UserError(f"The run has no set {name!r}. {suggestion(name, self.sets)}")
        stored = self._dictionary(dictionary).sets[name]
        for part in stored.parts:
            documents = stored.documents(self.folder, part)
            yield part, documents.filter(pc.invert(documents["skipped"])).sort_by("index")
