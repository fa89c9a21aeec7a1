"""Streams the rows of a file, a chunk at a time. No file is ever loaded whole."""

import codecs
import csv
import io
import json
import lzma
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import ijson
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from chiscope.configs.errors import UserError, first_line, suggestion
from chiscope.store.corpus.inflation import MAX_ROW_BYTES, Inflated
from chiscope.store.corpus.listing import CorpusFile
from chiscope.store.storage import open_file, open_url

_CHUNK_BYTES = 1 << 20
_BLOCK_BYTES = 1 << 18
_ARROW_ROWS = 256
_TITLE_LINES = 20


class Chunk(NamedTuple):
    rows: Sequence[Any]
    """Each is to be passed through `parse`, which a row that is not drawn is spared."""
    places: Sequence[int]
    unit: str
    """What `places` counts: line, row or byte."""
    size: int
    """The rows' bytes, inflated."""
    consumed: float
    """How many of the file's stored bytes all chunks so far stand for."""


def read_chunks(
    file: CorpusFile, fields: Collection[str], text_field: str, scatter: int | None = None
) -> Iterator[Chunk]:
    """The file's rows, with at least the top-level `fields`.

    With a seed in `scatter`, a format that can seek is read in blocks of a random order, so that
    any beginning is spread over the whole file.
    """
    with _opened(file) as stored:
        if file.format in ("parquet", "arrow"):
            yield from _arrow_chunks(stored, file, fields, scatter)
            return
        source = Inflated(stored, file)
        stream = io.BufferedReader(source, _CHUNK_BYTES)
        if stream.peek(3).startswith(codecs.BOM_UTF8):
            stream.read(3)
        if file.format == "csv":
            yield from _gathered(_csv_rows(stream, file, text_field), source, "line")
        elif stream.peek(1).lstrip().startswith(b"["):
            items = ijson.items(stream, "item", use_float=True, buf_size=_CHUNK_BYTES)
            yield from _gathered(enumerate(items, 1), source, "row")
        elif scatter is not None and not file.compression:
            yield from _scattered_lines(stored, file, scatter)
        else:
            yield from _lines(stream, source)


def read_text(file: CorpusFile, characters: int) -> str:
    """The beginning of a file that is one document."""
    with _opened(file) as stored:
        text = io.TextIOWrapper(io.BufferedReader(Inflated(stored, file)), "utf-8-sig")
        return text.read(characters)


def parse(row: Any) -> Any:
    if not isinstance(row, bytes):
        return row
    try:
        return orjson.loads(row)
    except orjson.JSONDecodeError:  # Python's own writer emits NaN and lone surrogates
        return json.loads(row.decode("utf-8-sig"))


@contextmanager
def _opened(file: CorpusFile) -> Iterator[IO[bytes]]:
    try:
        with open_file(*open_url(file.url), file.size, _CHUNK_BYTES) as stored:
            yield stored
    except UnicodeDecodeError:
        raise UserError(f"{file.url} is not UTF-8 text. Save it as UTF-8.") from None
    except FileNotFoundError:
        raise UserError(f"{file.url} is missing, at least on the machine that reads it.") from None
    except (OSError, EOFError, lzma.LZMAError, pa.ArrowException, ijson.JSONError) as error:
        raise UserError(f"{file.url} is damaged or cut off: {first_line(error)}.") from error


def _lines(stream: IO[bytes], source: Inflated) -> Iterator[Chunk]:
    first = 1
    while block := stream.read(_CHUNK_BYTES):
        source.row_ended()
        block += stream.readline()
        lines = block.removesuffix(b"\n").split(b"\n") if not block.isspace() else []
        places = [first + i for i, line in enumerate(lines) if line and not line.isspace()]
        rows = [lines[place - first] for place in places]
        yield Chunk(rows, places, "line", len(block), source.consumed())
        first += len(lines) or block.count(b"\n")


def _scattered_lines(stored: IO[bytes], file: CorpusFile, seed: int) -> Iterator[Chunk]:
    """A line belongs to the block in which it starts."""
    consumed = 0
    for start in np.random.default_rng(seed).permutation(range(0, file.size, _BLOCK_BYTES)):
        stop = min(start + _BLOCK_BYTES, file.size)
        stored.seek(max(start - 1, 0))
        source = Inflated(stored, file)
        stream = io.BufferedReader(source, _BLOCK_BYTES)
        place = start - 1 + len(stream.readline(_BLOCK_BYTES + 1)) if start else 0
        rows, places = [], []
        while place < stop and (line := stream.readline()):
            if line.removeprefix(codecs.BOM_UTF8).strip():
                rows.append(line)
                places.append(int(place))
            place += len(line)
        consumed += int(stop - start)
        yield Chunk(rows, places, "byte", int(stop - start), consumed)


def _csv_rows(stream: IO[bytes], file: CorpusFile, text_field: str) -> Iterator[tuple[int, Any]]:
    csv.field_size_limit(MAX_ROW_BYTES)
    lines = io.TextIOWrapper(stream, "utf-8")
    head = list(islice(lines, _TITLE_LINES))
    if not "".join(head).strip():
        return
    skipped, delimiter = _find_header(head, file, text_field)
    reader = csv.reader(chain(head[skipped:], lines), delimiter=delimiter, strict=True)
    line = skipped + 1
    try:
        header = next(reader)
        names = [name.strip().lower() for name in header]
        if names.count(text_field.lower()) > 1:
            raise csv.Error(f"two columns are named {text_field!r}")
        line = skipped + reader.line_num + 1
        for cells in reader:
            if any(cells[len(header) :]):
                raise csv.Error(f"{len(cells)} cells under a header of {len(header)}")
            if any(cells):
                yield line, {name: cell or None for name, cell in zip(header, cells, strict=False)}
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{file.url}, line {line}: {error}. Check the row's quotes.") from None


def _find_header(head: list[str], file: CorpusFile, text_field: str) -> tuple[int, str]:
    """The first line, and its delimiter, that has the text column. Titles may stand above it."""
    seen: list[str] = []
    for number, line in enumerate(head):
        for delimiter in "\t,;|" if ".tsv" in file.name.lower() else ",;\t|":
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter), [])]
            if text_field.lower() in map(str.lower, names):
                return number, delimiter
            seen = max(seen, names, key=len) if number == 0 else seen
    raise UserError(f"{file.url} has no column {text_field!r}. {suggestion(text_field, seen)}")


def _gathered(rows: Iterable[tuple[int, Any]], source: Inflated, unit: str) -> Iterator[Chunk]:
    kept: dict[int, Any] = {}
    start = 0
    for place, row in rows:
        source.row_ended()
        if kept and source.size > start:
            yield Chunk(
                list(kept.values()), list(kept), unit, source.size - start, source.consumed()
            )
            kept, start = {}, source.size
        kept[place] = row
    yield Chunk(list(kept.values()), list(kept), unit, source.size - start, source.consumed())


def _arrow_chunks(
    stored: IO[bytes], file: CorpusFile, fields: Collection[str], scatter: int | None
) -> Iterator[Chunk]:
    batches = _parquet_batches if file.format == "parquet" else _ipc_batches
    for first, batch, consumed in batches(stored, file, fields, scatter):
        places = range(first + 1, first + 1 + len(batch))
        yield Chunk(batch.to_pylist(), places, "row", batch.nbytes, consumed)


def _parquet_batches(
    stored: IO[bytes], file: CorpusFile, fields: Collection[str], scatter: int | None
) -> Iterator[tuple[int, pa.RecordBatch, float]]:
    parquet = pq.ParquetFile(stored, buffer_size=_CHUNK_BYTES, pre_buffer=False)
    columns = _columns(parquet.schema_arrow, fields)
    groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    starts = np.cumsum([0, *(group.num_rows for group in groups)]).tolist()
    order = np.arange(len(groups))
    done = 0
    for index in order if scatter is None else np.random.default_rng(scatter).permutation(order):
        first, group = starts[index], groups[index]
        row_bytes = group.total_byte_size / max(group.num_rows, 1)
        if row_bytes > MAX_ROW_BYTES:
            raise UserError(f"{file.url} has rows of over {MAX_ROW_BYTES >> 20} MiB.")
        rows = int(np.clip(_CHUNK_BYTES / max(row_bytes, 1), 1, _ARROW_ROWS))
        for batch in parquet.iter_batches(rows, [index], columns, use_threads=False):
            done += len(batch)
            yield first, batch, file.size * done / starts[-1]
            first += len(batch)


def _ipc_batches(
    stored: IO[bytes], file: CorpusFile, fields: Collection[str], scatter: int | None
) -> Iterator[tuple[int, pa.RecordBatch, float]]:
    if stored.read(6) == b"ARROW1":  # the file format; Hugging Face saves the stream format
        reader = pa.ipc.open_file(stored)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        stored.seek(0)
        batches = reader = pa.ipc.open_stream(stored)
    first = 0
    for batch in batches:
        yield first, batch.select(_columns(reader.schema, fields)), stored.tell()
        first += len(batch)


def _columns(schema: pa.Schema, fields: Collection[str]) -> list[str]:
    """The wanted columns. If one is not there, all are read, so that the error can list them."""
    tops = {name: name.strip().lower().partition(".")[0] for name in schema.names}
    wanted = {field.lower().partition(".")[0] for field in fields}
    if wanted - set(tops.values()):
        return list(tops)
    return [name for name, top in tops.items() if top in wanted | {"id"}]
