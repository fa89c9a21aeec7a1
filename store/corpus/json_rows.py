"""The rows of JSON Lines, and of a JSON array."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import orjson

from chiscope.configs.errors import UserError, first_line
from chiscope.store.corpus.chunks import CHUNK_BYTES, Chunk, gathered
from chiscope.store.corpus.inflation import MAX_ROW_BYTES, Inflated, check_row
from chiscope.store.corpus.listing import CorpusFile

_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_LONGEST_TOKEN = 16


def parse(row: bytes) -> Any:
    try:
        return orjson.loads(row)
    except orjson.JSONDecodeError:
        # Python's own writer emits NaN, and halves of surrogate pairs, which are no text.
        value = json.loads(row.decode("utf-8-sig"))
        return json.loads(json.dumps(value, ensure_ascii=False).encode(errors="replace"))


def problem_of(error: ValueError | RecursionError) -> str:
    """What is wrong with a row."""
    if isinstance(error, RecursionError):
        return "nested too deeply"
    if isinstance(error, UnicodeDecodeError):
        return "not UTF-8 text. Save the file as UTF-8"
    if isinstance(error, json.JSONDecodeError):
        return f"not one JSON object, or cut off ({error.msg.removesuffix(' at')})"
    return first_line(error)


def lines(stream: IO[bytes], source: Inflated) -> Iterator[Chunk]:
    first, offset = 1, 0
    while rows := stream.readlines(CHUNK_BYTES):
        source.row_ended()
        size = sum(map(len, rows))
        offset += size
        places = [place for place, row in enumerate(rows, first) if not row.isspace()]
        filled = [rows[place - first] for place in places]
        yield Chunk(filled, places, "line", size, source.stored_bytes(offset))
        first += len(rows)


def scattered_lines(stored: IO[bytes], file: CorpusFile, seed: int) -> Iterator[Chunk]:
    """An uncompressed file, in blocks of a random order. A line is in the block where it starts."""
    consumed = 0
    for start in np.random.default_rng(seed).permutation(range(0, file.size, CHUNK_BYTES)).tolist():
        stop = min(start + CHUNK_BYTES, file.size)
        stored.seek(max(start - 1, 0))
        place = start - 1 + len(stored.readline(CHUNK_BYTES + 1)) if start else 0
        rows, places = [], []
        while place < stop and (line := stored.readline(MAX_ROW_BYTES + 1)):
            check_row(file, len(line))
            if line.removeprefix(codecs.BOM_UTF8).strip():
                rows.append(line)
                places.append(place)
            place += len(line)
        consumed += stop - start
        yield Chunk(rows, places, "byte", stop - start, consumed, scattered=True)


def array(stream: IO[bytes], source: Inflated, file: CorpusFile) -> Iterator[Chunk]:
    return gathered(_items(io.TextIOWrapper(stream, "utf-8"), file), source, "row")


def _items(text: IO[str], file: CorpusFile) -> Iterator[tuple[int, bytes]]:
    """Streaming parsers refuse NaN and set no limit on nesting, so Python's finds each item."""
    decoder, row = json.JSONDecoder(), 1
    held, start = text.read(CHUNK_BYTES).partition("[")[2], 0
    try:
        while True:
            start = _BETWEEN_ITEMS.match(held, start).end()  # type: ignore[union-attr]
            if held.startswith("]", start):
                break
            try:
                end = decoder.raw_decode(held, start)[1]
            except json.JSONDecodeError as error:
                at_end = error.pos > len(held) - _LONGEST_TOKEN or "Unterminated" in error.msg
                wanted = max(CHUNK_BYTES, (len(held) - start) // 2)
                if not at_end or not (more := text.read(wanted)):
                    raise
                held, start = held[start:] + more, 0
                continue
            yield row, held[start:end].encode()
            row, start = row + 1, end
    except UnicodeDecodeError:  # of text that was read ahead, so the row is not known
        raise
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file.url}, row {row:,}: {problem_of(error)}.") from None
    if (held[start + 1 :] + text.read(CHUNK_BYTES)).strip():
        raise UserError(
            f"{file.url} goes on after its JSON array. In JSON Lines, each line is an object, "
            'such as {"text": ...}.'
        )
