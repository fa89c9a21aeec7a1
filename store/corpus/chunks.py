"""A run of a file's rows: what the reader of every format yields."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from chiscope.store.corpus.inflation import Inflated

CHUNK_BYTES = 1 << 18


class Chunk(NamedTuple):
    rows: Sequence[Any]
    """JSON is left unparsed, as bytes, since a row that is not drawn is only counted."""
    places: Sequence[int]
    unit: str
    """What `places` counts: line, row or byte."""
    size: int
    """The rows' bytes, inflated."""
    consumed: float
    """How many of the file's stored bytes all chunks so far stand for."""
    scattered: bool = False
    """Whether the file's chunks come in a random order."""


def gathered(rows: Iterable[tuple[int, Any]], source: Inflated, unit: str) -> Iterator[Chunk]:
    """Chunks of the rows, given with their places, that a parser makes of `source`."""
    kept: dict[int, Any] = {}
    start = end = 0

    def chunk() -> Chunk:
        return Chunk(list(kept.values()), list(kept), unit, end - start, source.stored_bytes(end))

    for place, row in rows:
        source.row_ended()
        if source.size > end and end - start >= CHUNK_BYTES:  # the parser has read on
            yield chunk()
            kept, start = {}, end
        kept[place], end = row, source.size
    yield chunk()
