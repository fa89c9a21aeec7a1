"""From a row of a file to a document."""

import ast
import math
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from typing import Any

import orjson

from chiscope.configs.errors import UserError, suggestion
from chiscope.configs.sets import Conversations, Reading
from chiscope.store.corpus.chunks import Chunk
from chiscope.store.corpus.json_rows import parse, problem_of
from chiscope.store.corpus.listing import CorpusFile
from chiscope.store.texts import Document

_MISSING: Any = object()
_ROLES = {"gpt": "assistant", "bot": "assistant", "model": "assistant", "chatgpt": "assistant"}
_ROLES |= {"human": "user", "prompter": "user"}
_TRUTHS = {"true": 1.0, "false": 0.0}
_SCORES = _TRUTHS | dict.fromkeys(("", "na", "n/a", "#n/a", "null", "none"), math.nan)
_WHOLE_NUMBER = re.compile(r"(-?\d+)\.0")
_TURNS_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_SHORT = reprlib.Repr()
_SHORT.maxstring, _SHORT.maxlevel = 60, 1
_PATIENCE = 10_000
"""A text field that none of a file's first rows has, of this many, is taken for a mistake."""


class RowReader:
    """Reads one file's rows. A row may lack any field, but some row must have the text's."""

    def __init__(self, file: CorpusFile, reading: Reading, source: str | None, characters: int):
        self.file, self.reading, self.source, self.characters = file, reading, source, characters
        self.filters = [
            (path, {_spelling(value) for value in values}, wanted)
            for conditions, wanted in ((reading.where, True), (reading.where_not, False))
            for path, values in conditions.items()
        ]
        named = (reading.source, reading.cluster_by, reading.score)
        self.fields = [*reading.text, *(path for path, _, _ in self.filters), *filter(None, named)]
        self.refused: Counter[str] = Counter()
        """The commonest reasons for which `where` turned rows down."""
        self._keeps_turns = isinstance(reading, Conversations)
        self._role_names = ["user"] if self._keeps_turns else reading.roles
        self._roles = {_role(role) for role in self._role_names}
        self._unseen = dict.fromkeys(self.fields)
        self._example: dict[str, Any] | None = None
        self._seen_roles: set[str] = set()
        self._rows = 0

    def read(self, raw: Any, unit: str, place: int) -> tuple[Document, int] | None:
        """The document and its length before it was cut, or None if the row is filtered out."""
        try:
            row = parse(raw) if isinstance(raw, bytes) else raw
            if not isinstance(row, dict):
                raise ValueError(f"a row must be an object with fields, not {_short(row)}")
            if self._unseen:
                self._look_for_fields(row)
            return self._document(row, unit, place) if self._passes(row) else None
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.file.url}, {unit} {place:,}: {problem_of(error)}.") from None

    def look_through(self, chunk: Chunk) -> None:
        """Reads rows until all that `check` asks for is seen. A few drawn rows may not show it."""
        for raw, place in zip(chunk.rows, chunk.places, strict=True):
            if not self._unseen and not self._lacks_roles():
                return
            self.read(raw, chunk.unit, place)

    def check(self) -> None:
        """Raises if the rows so far had no text field, or conversations but none of the roles."""
        for path, problem in self.missing().items():
            if path in self.reading.text:
                raise UserError(problem)
        if self._lacks_roles():
            hint = suggestion(self._role_names[0], sorted(self._seen_roles))
            raise UserError(f"{self.file.url} has no turn by {self._role_names[0]!r}. {hint}")

    def missing(self) -> dict[str, str]:
        """The fields that no row has had so far, each with the sentence that says so."""
        known, problems = list(_paths(self._example or {})), {}
        for path in self._unseen if self._rows else ():
            # The nearest name may be no answer, as `test` is none for `text`.
            hints = dict.fromkeys((suggestion(path, known), suggestion("", known)))
            problems[path] = f"{self.file.url} has no field {path!r}. {' '.join(hints)}"
        return problems

    def seen(self) -> set[str]:
        """The fields that some row has had."""
        return {*self.fields} - self._unseen.keys()

    def _lacks_roles(self) -> bool:
        return bool(self._seen_roles) and not self._seen_roles & self._roles

    def _look_for_fields(self, row: dict[str, Any]) -> None:
        self._example = self._example or row
        self._unseen = {path: None for path in self._unseen if _find(row, path) is _MISSING}
        self._rows += 1
        if self._rows == _PATIENCE:
            self.check()

    def _passes(self, row: dict[str, Any]) -> bool:
        for path, values, wanted in self.filters:
            value = _spelling(_get(row, path))
            if (value in values) != wanted:
                reason = f"{path} is {_short(value)}"
                if reason in self.refused or len(self.refused) < 100:
                    self.refused[reason] += 1
                return False
        return True

    def _document(self, row: dict[str, Any], unit: str, place: int) -> tuple[Document, int]:
        reading = self.reading
        text = row.get(reading.text[0])
        room = self.characters
        if self._keeps_turns:
            text = self._conversation(row)
            room = len(text)
        elif not isinstance(text, str) or len(reading.text) > 1:  # or the usual case, quickly
            parts = (part for path in reading.text for part in self._texts(_get(row, path), path))
            text = "\n\n".join(parts)
        own_id = _get(row, "id")
        document = Document(
            id=f"{self.file.name}:{unit}-{place}" if own_id is None else str(own_id),
            text=text[:room],
            source=_label(row, reading.source) if reading.source else self.source,
            cluster=_label(row, reading.cluster_by) if reading.cluster_by else None,
            score=_score(_get(row, reading.score), reading.score) if reading.score else None,
            cut_off=len(text) > room,
        )
        return document, len(text)

    def _conversation(self, row: dict[str, Any]) -> str:
        """The turns that fit, as JSON. Fields of plain text together make one turn of a user."""
        turns: list[tuple[str, str]] = []
        plain: list[str] = []
        for path in self.reading.text:
            value = _get(row, path)
            if isinstance(value, str) and _TURNS_AS_TEXT.match(value):
                value = _turns_in(value, path, is_cell=self.file.format == "csv")
            for item in value if isinstance(value, list) else [value]:
                if isinstance(item, dict) and (role := item.get("role") or item.get("from")):
                    self._seen_roles.add(_role(role))
                    parts = self._texts(item.get("content") or item.get("value"), path)
                    turns.append((_role(role), "\n\n".join(parts)))
                else:
                    plain += self._texts(item, path)
        turns += [("user", "\n\n".join(plain))] if plain else []
        ends = accumulate(len(content) for _, content in turns)
        return orjson.dumps(turns[: sum(end <= self.characters for end in ends)]).decode()

    def _texts(self, value: Any, path: str) -> Iterator[str]:
        """The pieces of a string, a list of strings, or a conversation."""
        if isinstance(value, str):
            yield from [value] if value else []
        elif isinstance(value, list):
            for item in value:
                yield from self._texts(item, path)
        elif isinstance(value, dict) and (role := value.get("role") or value.get("from")):
            self._seen_roles.add(_role(role))
            if _role(role) in self._roles:
                yield from self._texts(value.get("content") or value.get("value"), path)
        elif isinstance(value, dict) and "type" in value:  # a part of a turn: text, or an image
            yield from self._texts(value.get("text"), path)
        elif isinstance(value, int | float):  # a spreadsheet's cell, or pandas's NaN for a gap
            yield from [str(value)] if value == value else []
        elif value is not None:
            raise ValueError(f"{path} is neither text nor a conversation, but {_short(value)}")


def _turns_in(text: str, path: str, is_cell: bool) -> Any:
    """A conversation that was saved as JSON, or by pandas into a table's cell."""
    with suppress(ValueError):
        return parse(text.encode())
    if not is_cell:
        return text
    with suppress(ValueError, TypeError, SyntaxError):
        return ast.literal_eval(text.strip())
    raise ValueError(f"{path} begins as a conversation, but is not one. Save it as JSON")


def _find(row: Any, path: str) -> Any:
    """Follows a dotted path. Keys may hold dots, and match whatever their case and padding."""
    if not isinstance(row, dict):
        return _MISSING
    if path in row:
        return row[path]
    wanted = path.lower()
    for key, value in row.items():
        name = key.strip().lower()
        if name == wanted:
            return value
        if wanted.startswith(f"{name}."):
            found = _find(value, path[len(name) + 1 :])
            if found is not _MISSING:
                return found
    return _MISSING


def _get(row: dict[str, Any], path: str) -> Any:
    value = _find(row, path)
    return None if value is _MISSING else value


def _paths(row: dict[str, Any], depth: int = 3) -> Iterator[str]:
    for key, value in row.items():
        if isinstance(value, dict) and depth:
            yield from (f"{key}.{path}" for path in _paths(value, depth - 1))
        else:
            yield key


def _spelling(value: Any) -> str:
    """One spelling for a value in JSON, YAML and CSV, where 1, 1.0 and "1" are the same."""
    text = "" if value is None or value != value else str(value).strip()  # NaN is a gap
    if whole := _WHOLE_NUMBER.fullmatch(text):
        return whole[1]
    return text.lower() if len(text) <= 5 and text.lower() in _TRUTHS else text


def _label(row: dict[str, Any], path: str) -> str | None:
    return _spelling(_get(row, path)) or None


def _role(name: Any) -> str:
    role = str(name).strip().lower()
    return _ROLES.get(role, role)


def _score(value: Any, path: str) -> float | None:
    text = _spelling(value).lower()
    try:
        score = _SCORES[text] if text in _SCORES else float(text)
    except ValueError:
        raise ValueError(f"{path} is {_short(value)}, not a number such as 0.5, or true") from None
    return score if math.isfinite(score) else None


def _short(value: Any) -> str:
    return _SHORT.repr(value)
