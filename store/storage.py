"""Access to any fsspec URL that rides out passing faults."""

import io
import re
import time
from collections.abc import Callable
from typing import IO, Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from chiscope.configs.errors import UserError, first_line, require

Result = TypeVar("Result")

PATIENCE_SECONDS = 120.0
_LASTING = (PermissionError, NotADirectoryError, IsADirectoryError, ValueError, ImportError)
_EXTRAS = {"s3": ("s3", "s3fs"), "gs": ("gcs", "gcsfs"), "gcs": ("gcs", "gcsfs")}
_CREDENTIALS = re.compile(r"://[^/@]*:[^/]*@|://[^?]*\?.*(sig|signature|token|key)=", re.IGNORECASE)


def open_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a URL or path, and the absolute path in it. Listings are never cached."""
    if _CREDENTIALS.search(url):
        raise UserError(
            f"A {url.partition(':')[0]}:// URL holds a password or a signature, which would be "
            "stored with the run. Put credentials in each machine's environment."
        )
    if extra := _EXTRAS.get(url.partition("://")[0] if "://" in url else ""):
        require(*extra)
    try:
        fs, path = fsspec.url_to_fs(url, **({"use_listings_cache": False} if "://" in url else {}))
    except (ImportError, ValueError) as error:
        raise UserError(f"{url}: {first_line(error)}.") from None
    return fs, path


def version_of(info: dict[str, Any]) -> str:
    """What changes with a file's content, in the listing of whichever storage it is on."""
    keys = ("ETag", "etag", "blob_id", "CRC", "mtime", "last_modified", "created")
    return next((str(info[key]) for key in keys if key in info), "")


def reliably(url: str, access: Callable[[], Result], patience: float = PATIENCE_SECONDS) -> Result:
    """Tries remote storage again for a while. A file that is absent, or present, is no fault."""
    deadline, pause = time.monotonic() + patience, 0.5
    while True:
        try:
            return access()
        except (UserError, FileNotFoundError, FileExistsError):
            raise
        except Exception as error:  # each storage client has errors of its own
            lasting = isinstance(error, _LASTING) or "Credential" in type(error).__name__
            if lasting or "://" not in url or time.monotonic() + pause > deadline:
                raise UserError(f"{url}: {first_line(error)}.") from error
        time.sleep(pause)
        pause = min(2 * pause, 10)


def open_file(fs: Any, path: str, size: int | None = None, buffer: int = 1 << 16) -> IO[bytes]:
    """A file to read. Storage faults come as `UserError`, so any other error means bad content."""
    if isinstance(fs, LocalFileSystem):
        return reliably(path, lambda: open(path, "rb"))
    return io.BufferedReader(_RemoteFile(fs, path, size), buffer)


class _RemoteFile(io.RawIOBase):
    """Each read is a request of its own, so a fault deep in a large file costs only that read."""

    def __init__(self, fs: Any, path: str, size: int | None) -> None:
        self._fs, self._path, self._url = fs, path, fs.unstrip_protocol(path)
        self._size: int = reliably(self._url, lambda: fs.size(path)) if size is None else size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = int(offset) + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        if start >= stop:
            return 0
        content = reliably(self._url, lambda: self._fs.cat_file(self._path, start=start, end=stop))
        memoryview(buffer).cast("B")[: len(content)] = content
        self._position += len(content)
        return len(content)
