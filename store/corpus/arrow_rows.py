"""The rows of Parquet and Arrow files."""

from collections.abc import Collection, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from chiscope.store.corpus.chunks import CHUNK_BYTES, Chunk
from chiscope.store.corpus.inflation import check_ratio, check_row
from chiscope.store.corpus.listing import CorpusFile

_BATCH_ROWS = 256
"""Parquet states only the size of a column's distinct values, so a batch's size is a guess."""


def parquet_chunks(
    stored: IO[bytes], file: CorpusFile, fields: Collection[str], scatter: int | None
) -> Iterator[Chunk]:
    parquet = pq.ParquetFile(stored, buffer_size=CHUNK_BYTES, pre_buffer=False)
    columns = _columns(parquet.schema_arrow, fields)
    groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    check_ratio(file, sum(group.total_byte_size for group in groups), file.size)
    starts = np.cumsum([0, *(group.num_rows for group in groups)]).tolist()
    order = np.arange(len(groups))
    scattered = scatter is not None and len(groups) > 1
    done = inflated = 0
    for index in np.random.default_rng(scatter).permutation(order) if scattered else order:
        first, group = starts[index], groups[index]
        row_bytes = group.total_byte_size / max(group.num_rows, 1)
        check_row(file, row_bytes)
        batches = parquet.iter_batches(_rows(row_bytes), [index], columns, use_threads=False)
        for batch in map(_decoded, batches):
            done, inflated = done + len(batch), inflated + batch.nbytes
            check_ratio(file, inflated, file.size)
            yield _chunk(batch, first, file.size * done / starts[-1])._replace(scattered=scattered)
            first += len(batch)


def ipc_chunks(stored: IO[bytes], file: CorpusFile, fields: Collection[str]) -> Iterator[Chunk]:
    if stored.read(6) == b"ARROW1":  # the file format; Hugging Face saves the stream format
        reader = pa.ipc.open_file(stored)
        batches = map(reader.get_batch, range(reader.num_record_batches))
    else:
        stored.seek(0)
        batches = reader = pa.ipc.open_stream(stored)
    first = inflated = start = 0
    for whole in batches:
        whole.validate(full=True)  # Arrow trusts a file's offsets, and would crash on bad ones
        batch, stop = whole.select(_columns(reader.schema, fields)), stored.tell()
        row_bytes = batch.nbytes / max(len(batch), 1)
        check_row(file, row_bytes)
        for offset in range(0, len(batch), rows := _rows(row_bytes)):
            part = _decoded(batch.slice(offset, rows))
            check_ratio(file, inflated := inflated + part.nbytes, file.size)
            done = (offset + len(part)) / len(batch)
            yield _chunk(part, first + offset, start + (stop - start) * done)
        first, start = first + len(batch), stop


def _rows(row_bytes: float) -> int:
    return int(np.clip(CHUNK_BYTES / max(row_bytes, 1), 1, _BATCH_ROWS))


def _decoded(batch: pa.RecordBatch) -> pa.RecordBatch:
    """With categories written out, as they will be in the rows."""
    columns = [
        c.dictionary_decode() if pa.types.is_dictionary(c.type) else c for c in batch.columns
    ]
    return pa.record_batch(columns, names=batch.schema.names)


def _chunk(batch: pa.RecordBatch, first: int, consumed: float) -> Chunk:
    places = range(first + 1, first + 1 + len(batch))
    return Chunk(batch.to_pylist(), places, "row", batch.nbytes, consumed)


def _columns(schema: pa.Schema, fields: Collection[str]) -> list[str]:
    """The wanted columns. If one is not there, all are read, so that the error can list them."""
    tops = {name: name.strip().lower().partition(".")[0] for name in schema.names}
    wanted = {field.lower().partition(".")[0] for field in fields}
    if wanted - set(tops.values()):
        return list(tops)
    return [name for name, top in tops.items() if top in wanted | {"id"}]
