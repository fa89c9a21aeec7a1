"""Decompresses a file as it is read, within limits."""

import io
import lzma
from typing import IO, Any

import pyarrow as pa

from chiscope.configs.errors import UserError
from chiscope.store.corpus.listing import CorpusFile

MAX_ROW_BYTES = 128 << 20
MAX_RATIO = 500
"""Text compresses about 3 to 20 times. The ratio is checked once a file passes MAX_ROW_BYTES."""


class Inflated(io.RawIOBase):
    """A file's content. Arrow's codecs, unlike some, raise an error at a stream that is cut off."""

    def __init__(self, stored: IO[bytes], file: CorpusFile) -> None:
        self._stored, self._file = stored, file
        self._content: Any = stored
        if file.compression == "xz":
            self._content = lzma.LZMAFile(stored)
        elif file.compression:
            self._content = pa.CompressedInputStream(stored, file.compression)
        self.size = 0
        self._row_start = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._content.readinto(buffer)
        self.size += count
        if self.size - self._row_start > MAX_ROW_BYTES:
            raise UserError(
                f"{self._file.url} has a row of over {MAX_ROW_BYTES >> 20} MiB, which is the limit."
            )
        if self.size > MAX_ROW_BYTES and self.size > MAX_RATIO * self.consumed():
            raise UserError(
                f"{self._file.url} inflates to over {MAX_RATIO} times its size, which is the "
                "limit. If it really is a corpus, decompress it first."
            )
        return count

    def row_ended(self) -> None:
        self._row_start = self.size

    def consumed(self) -> int:
        """The stored bytes read so far."""
        return self._stored.tell()
