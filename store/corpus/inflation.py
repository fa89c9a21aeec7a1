"""Decompresses a file as it is read, within limits."""

import io
import lzma
from contextlib import suppress
from typing import IO, Any

import pyarrow as pa

from chiscope.configs.errors import UserError
from chiscope.store.corpus.listing import CorpusFile

MAX_ROW_BYTES = 128 << 20
MAX_RATIO = 500
"""Text compresses about 3 to 20 times. The ratio is checked once a file passes MAX_ROW_BYTES."""
DAMAGE = (OSError, EOFError, lzma.LZMAError, pa.ArrowException)
_SIP_BYTES = 1 << 14


def check_row(file: CorpusFile, size: float) -> None:
    if size > MAX_ROW_BYTES:
        raise UserError(f"{file.url} has a row of over {MAX_ROW_BYTES >> 20} MiB, the limit.")


def check_ratio(file: CorpusFile, inflated: int, stored: int) -> None:
    if inflated > max(MAX_ROW_BYTES, MAX_RATIO * stored):
        raise UserError(
            f"{file.url} inflates to over {MAX_RATIO} times its size, the limit. If it really is "
            "a corpus, store it as uncompressed JSON Lines."
        )


def check_start(stored: IO[bytes], file: CorpusFile) -> None:
    """Refuses at once a file whose first bytes break the ratio, which may take millions of rows."""
    start = Inflated(io.BytesIO(stored.read(MAX_ROW_BYTES // MAX_RATIO)), file)
    buffer = bytearray(1 << 20)
    with suppress(*DAMAGE):  # these bytes are cut off by design
        while start.readinto(buffer):
            start.row_ended()
    stored.seek(0)


class Inflated(io.RawIOBase):
    """A file's content. Arrow's codecs, unlike some, raise an error at a stream that is cut off."""

    def __init__(self, stored: IO[bytes], file: CorpusFile) -> None:
        self._stored, self._file = stored, file
        self._content: Any = stored
        if file.compression == "xz":
            self._content = lzma.LZMAFile(stored)  # noqa: SIM115 (`stored` is the caller's to close)
        elif file.compression:
            self._content = pa.CompressedInputStream(_Sips(stored), file.compression)
        self.size = 0
        self._row_start = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._content.readinto(buffer)
        self.size += count
        check_row(self._file, self.size - self._row_start)
        check_ratio(self._file, self.size, self._stored.tell())
        return count

    def row_ended(self) -> None:
        self._row_start = self.size

    def stored_bytes(self, inflated: int) -> float:
        """About how many stored bytes hold the content up to `inflated`, which has been read."""
        return self._stored.tell() * inflated / max(self.size, 1)


class _Sips(io.RawIOBase):
    """Keeps a codec from reading far ahead, which would hide how well a file's start compresses."""

    def __init__(self, stored: IO[bytes]) -> None:
        self._stored = stored

    def readable(self) -> bool:
        return True

    def read(self, size: int = _SIP_BYTES) -> bytes:
        return self._stored.read(min(size, _SIP_BYTES))
