"""A folder on any fsspec URL, in which a file appears whole or not at all."""

import os
import posixpath
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import fsspec
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from chiscope.configs.errors import UserError, first_line

FORMAT = 1
"""The version of the run folder's formats. Every JSON, Parquet and safetensors file carries it."""

FORMAT_KEY = "chiscope_format"
_UNFINISHED = ".unfinished"


def open_url(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system of a URL or path, and the absolute path in it. Listings are never cached."""
    try:
        fs, path = fsspec.url_to_fs(url, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise UserError(f"{url}: {first_line(error)}.") from None
    return fs, path


class Folder:
    """Files by their names relative to the folder. It can be sent to another process."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        self.fs, self.root = open_url(os.fspath(url))
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def url(self, name: str = "") -> str:
        """Where a file is, as a user would write it."""
        path = self._path(name)
        return path if self.is_local else str(self.fs.unstrip_protocol(path))

    def exists(self, name: str) -> bool:
        return bool(self.fs.exists(self._path(name)))

    def names(self, folder: str) -> set[str]:
        """Every finished file below a subfolder."""
        paths = self.fs.find(self._path(folder))
        return {posixpath.relpath(p, self.root) for p in paths if not p.endswith(_UNFINISHED)}

    def read(self, name: str) -> bytes:
        return bytes(self.fs.cat_file(self._path(name)))

    def write(self, name: str, content: bytes | memoryview) -> None:
        path = self._path(name)
        try:
            if self.fs.async_impl:  # an object store, whose puts are atomic
                self.fs.pipe_file(path, bytes(content))
            else:
                self.fs.mv(self._write_beside(path, content), path)
        except OSError as error:
            raise UserError(f"{self.url(name)} cannot be written: {first_line(error)}.") from error

    def write_once(self, name: str, content: bytes | memoryview) -> None:
        """Writes a file unless it exists. Of several writers at once, the first wins."""
        path = self._path(name)
        try:
            if self.is_local:
                unfinished = self._write_beside(path, content)
                try:
                    os.link(unfinished, path)
                finally:
                    os.unlink(unfinished)
            else:
                self.fs.pipe_file(path, bytes(content), mode="create")
        except OSError:
            # S3 reports a lost race as a plain OSError, and some mounts have no hard links.
            if not self.exists(name):
                self.write(name, content)

    def remove(self, name: str) -> None:
        self.fs.rm_file(self._path(name))

    def read_json(self, name: str) -> dict[str, Any]:
        with self._reading(name):
            value: dict[str, Any] = orjson.loads(self.read(name))
        self.check_format(name, value.pop(FORMAT_KEY, None))
        return value

    def write_json(self, name: str, value: dict[str, Any], *, once: bool = False) -> None:
        content = orjson.dumps({FORMAT_KEY: FORMAT} | value, option=orjson.OPT_INDENT_2)
        (self.write_once if once else self.write)(name, content)

    @contextmanager
    def open_parquet(self, name: str) -> Iterator[pq.ParquetFile]:
        with self._reading(name), self.fs.open(self._path(name), "rb") as source:
            file = pq.ParquetFile(source, page_checksum_verification=True)
            self.check_format(name, (file.schema_arrow.metadata or {}).get(FORMAT_KEY.encode()))
            yield file

    def read_parquet(self, name: str, columns: list[str] | None = None) -> pa.Table:
        with self.open_parquet(name) as file:
            return file.read(columns)

    def write_parquet(
        self, name: str, table: pa.Table, *, once: bool = False, **options: Any
    ) -> None:
        metadata = (table.schema.metadata or {}) | {FORMAT_KEY: str(FORMAT)}
        sink = pa.BufferOutputStream()
        table = table.replace_schema_metadata(metadata)
        pq.write_table(table, sink, compression="zstd", write_page_checksum=True, **options)
        (self.write_once if once else self.write)(name, memoryview(sink.getvalue()))

    def check_format(self, name: str, version: int | str | bytes | None) -> None:
        if version is None:
            raise UserError(f"{self.url(name)} is not chiscope's. Choose another `output`.")
        if int(version) > FORMAT:
            raise UserError(
                f"{self.url(name)} has format {int(version)}, and this chiscope reads up to "
                f"{FORMAT}. Upgrade chiscope."
            )

    def _path(self, name: str) -> str:
        return posixpath.join(self.root, name) if name else self.root

    def _write_beside(self, path: str, content: bytes | memoryview) -> str:
        unfinished = f"{path}.{uuid.uuid4().hex}{_UNFINISHED}"
        self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        with self.fs.open(unfinished, "wb") as file:
            file.write(content)
            if self.is_local:  # or a power cut could leave an empty file under the final name
                file.flush()
                os.fsync(file.fileno())
        return unfinished

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise UserError(f"{self.url(name)} is missing. Run the study again.") from None
        except (OSError, pa.ArrowInvalid, orjson.JSONDecodeError) as error:
            raise UserError(
                f"{self.url(name)} cannot be read ({first_line(error)}). If it is damaged, "
                "delete it and run the study again."
            ) from error
