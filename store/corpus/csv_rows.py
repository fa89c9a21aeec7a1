"""The rows of CSV and TSV, as spreadsheets save them."""

import csv
import io
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

from chiscope.configs.errors import UserError, suggestion
from chiscope.store.corpus.inflation import MAX_ROW_BYTES
from chiscope.store.corpus.listing import CorpusFile

_TITLE_LINES = 20


def csv_rows(stream: IO[bytes], file: CorpusFile, text_field: str) -> Iterator[tuple[int, Any]]:
    """Each row that has a filled cell, with the line on which it starts."""
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = io.TextIOWrapper(stream, "utf-8")
    head = list(islice(lines, _TITLE_LINES))
    if not "".join(head).strip():
        return
    skipped, dialect = _find_header(head, file, text_field)
    reader = csv.reader(chain(head[skipped:], lines), strict=True, **dialect)
    line = skipped + 1
    try:
        header = next(reader)
        if [name.strip().lower() for name in header].count(text_field.lower()) > 1:
            raise UserError(f"{file.url} has two columns named {text_field!r}. Rename one.")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(map(str.strip, cells[len(header) :])):
                raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
            if any(map(str.strip, cells)):
                yield line, {name: cell or None for name, cell in zip(header, cells, strict=False)}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file.url}, line {line:,}: {error}. Check the row's quotes.") from None


def _find_header(head: list[str], file: CorpusFile, text_field: str) -> tuple[int, dict[str, Any]]:
    """The first line, and its dialect, that has the text column. Titles may stand above it."""
    seen: list[str] = []
    for number, line in enumerate(head):
        for delimiter in "\t,;|" if ".tsv" in file.name.lower() else ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip() for cell in cells]
            if text_field.lower() in map(str.lower, names):
                is_padded = line.count(f"{delimiter} ") == line.count(delimiter) > 0
                return number, {"delimiter": delimiter, "skipinitialspace": is_padded}
            seen = max(seen, names, key=len) if number == 0 else seen
    hint = suggestion(text_field, (name[:60] for name in seen))
    raise UserError(f"{file.url} has no column {text_field!r}. {hint}")
