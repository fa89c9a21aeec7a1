"""Opens a corpus file, and hands it to the reader of its format. No file is loaded whole."""

import codecs
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any

from chiscope.configs.errors import UserError, first_line
from chiscope.store.corpus import json_rows
from chiscope.store.corpus.arrow_rows import ipc_chunks, parquet_chunks
from chiscope.store.corpus.chunks import CHUNK_BYTES, Chunk, gathered
from chiscope.store.corpus.csv_rows import csv_rows
from chiscope.store.corpus.inflation import DAMAGE, Inflated, check_start
from chiscope.store.corpus.listing import CorpusFile
from chiscope.store.storage import open_file, open_url

_REQUEST_BYTES = 1 << 20


def read_chunks(
    file: CorpusFile, fields: Sequence[str], characters: int, scatter: int | None = None
) -> Iterator[Chunk]:
    """The file's rows, with at least the `fields`, the first of which holds text.

    With a seed in `scatter`, a format that can seek is read in blocks of a random order, so that
    any beginning is spread over the whole file.
    """
    if file.format == "text":
        yield Chunk(_TextRow(file, characters), [1], "row", file.size, file.size)
        return
    with _opened(file) as stored:
        if file.format == "parquet":
            yield from parquet_chunks(stored, file, fields, scatter)
            return
        if file.format == "arrow":
            yield from ipc_chunks(stored, file, fields)
            return
        if file.compression:
            check_start(stored, file)
        source = Inflated(stored, file)
        stream = io.BufferedReader(source, CHUNK_BYTES)
        if stream.peek(3).startswith(codecs.BOM_UTF8):
            stream.read(3)
        if file.format == "csv":
            yield from gathered(csv_rows(stream, file, fields[0]), source, "line")
        elif stream.peek(1).lstrip().startswith(b"["):
            yield from json_rows.array(stream, source, file)
        elif scatter is not None and not file.compression:
            yield from json_rows.scattered_lines(stored, file, scatter)
        else:
            yield from json_rows.lines(stream, source)


class _TextRow(Sequence[Any]):
    """A file that is one document. Only its start is read, and only if it is asked for."""

    def __init__(self, file: CorpusFile, characters: int) -> None:
        self.file, self.characters = file, characters

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: Any) -> Any:
        if index != 0:
            raise IndexError(index)
        with _opened(self.file) as stored:
            text = io.TextIOWrapper(io.BufferedReader(Inflated(stored, self.file)), "utf-8-sig")
            return {"id": self.file.name, "text": text.read(self.characters + 1)}


@contextmanager
def _opened(file: CorpusFile) -> Iterator[IO[bytes]]:
    try:
        with open_file(*open_url(file.url), file.size, _REQUEST_BYTES) as stored:
            yield stored
    except UnicodeDecodeError:
        raise UserError(f"{file.url} is not UTF-8 text. Save it as UTF-8.") from None
    except FileNotFoundError:
        raise UserError(f"{file.url} is missing, at least on the machine that reads it.") from None
    except DAMAGE as error:
        problem = first_line(error).rstrip(".")
        raise UserError(f"{file.url} is damaged or cut off: {problem}.") from error
