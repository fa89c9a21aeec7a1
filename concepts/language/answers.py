"""Stored attempts at questions. A file's name says what it cost, so a listing gives the total."""

import uuid
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import orjson
import pyarrow as pa

from chiscope.concepts.language.questions import Answer, Question
from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder

ANSWERS = "answers"

_LOOSE_FILES, _REPLY_CHARACTERS = 256, 500
_SCHEMA = pa.schema(
    {"id": pa.binary(16), "question": pa.uint64(), "values": pa.string(), "failure": pa.string()}
    | {"tokens": pa.int64(), "reply": pa.string()}
)


class Request(NamedTuple):
    question: Question
    earlier: int
    """The attempts at it that have failed."""


class Attempt(NamedTuple):
    question: int
    """Its key."""
    answer: Answer
    """With neither values nor a failure, the request timed out, and may have been charged."""
    tokens: int = 0
    reply: str = ""
    """The model's own words. Their start is stored if they were of no use."""


class Cost(NamedTuple):
    requests: int = 0
    tokens: int = 0


def spent(folder: Folder) -> Cost:
    costs = [name.removesuffix(".parquet").split("-")[-2:] for name in folder.names(ANSWERS)]
    return Cost(*(sum(map(int, column)) for column in zip(*costs, strict=True)))


class Topic:
    """One model's attempts at the questions of one topic."""

    def __init__(self, folder: Folder, model: str, name: str) -> None:
        self.folder, self.path = folder, f"{ANSWERS}/{model}/{name}"
        self.attempts: dict[int, list[Attempt]] = defaultdict(list)
        self._ids: set[bytes] = set()
        self._loose: dict[str, pa.Table] = {}
        seen: set[str] = set()
        while names := self._listed() - seen:  # another driver may be merging them meanwhile
            seen |= names
            for file in sorted(names):
                try:
                    self._take(file, folder.read_parquet(file))
                except UserError:
                    if folder.exists(file):
                        raise

    def answer(self, question: Question) -> Answer:
        """Its values, or else the last failure, or else neither."""
        answers = [each.answer for each in self.attempts.get(question.key, ())]
        good, bad = [a for a in answers if a.values], [a for a in answers if a.failure]
        return good[0] if good else bad[-1] if bad else Answer(None)

    def failures(self, question: Question) -> int:
        return sum(bool(each.answer.failure) for each in self.attempts.get(question.key, ()))

    def add(self, attempts: Sequence[Attempt]) -> None:
        rows = [
            (
                uuid.uuid4().bytes,
                key,
                values and orjson.dumps(values).decode(),
                failure,
                tokens,
                reply[:_REPLY_CHARACTERS] if failure else "",
            )
            for key, (values, failure), tokens, reply in attempts
        ]
        if rows:
            table = pa.table(list(map(list, zip(*rows, strict=True))), schema=_SCHEMA)
            self._take(self._write(table), table)
        if len(self._loose) >= _LOOSE_FILES:
            self.merge()

    def merge(self) -> None:
        """Joins the small files. A crash midway leaves rows twice, which their ids tell."""
        loose, self._loose = self._loose, {}
        if len(loose) > 1:
            self._write(pa.concat_tables(loose.values()))
            for file in loose:
                self.folder.remove(file)

    def _listed(self) -> set[str]:
        return {
            name for name in self.folder.names(self.path) if name.rpartition("/")[0] == self.path
        }

    def _take(self, file: str, table: pa.Table) -> None:
        table = table.filter(pa.array([i not in self._ids for i in table["id"].to_pylist()]))
        for row in table.to_pylist():
            self._ids.add(row["id"])
            answer = Answer(row["values"] and orjson.loads(row["values"]), row["failure"])
            self.attempts[row["question"]].append(
                Attempt(row["question"], answer, row["tokens"], row["reply"])
            )
        if len(table) < _LOOSE_FILES:
            self._loose[file] = table.replace_schema_metadata()

    def _write(self, table: pa.Table) -> str:
        cost = f"{len(table)}-{sum(table['tokens'].to_pylist())}"
        file = f"{self.path}/{uuid.uuid4().hex}-{cost}.parquet"
        self.folder.write_parquet(file, table)
        return file
