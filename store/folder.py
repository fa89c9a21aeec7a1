"""A folder on any fsspec URL, in which a file appears whole or not at all."""

import os
import posixpath
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from chiscope.configs.errors import UserError, first_line
from chiscope.store.storage import PATIENCE_SECONDS, open_file, open_url, reliably

Result = TypeVar("Result")

FORMAT = 1
"""The version of the run folder's formats. Every JSON, Parquet and safetensors file carries it."""

FORMAT_KEY = "chiscope_format"
_UNFINISHED = ".unfinished"


class DamagedFile(UserError):
    """A stored file whose content is bad. A run deletes it and makes it again."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message, name)
        self.message, self.name = message, name

    def __str__(self) -> str:
        return self.message


class Folder:
    """Files by their names relative to the folder. It can be sent to another process."""

    def __init__(self, url: str | os.PathLike[str], patience: float = PATIENCE_SECONDS) -> None:
        """A fault of remote storage is tried again for `patience` seconds."""
        self.patience = patience
        self.fs, root = open_url(os.fspath(url))
        self.root = root.rstrip("/")
        self.is_local = isinstance(self.fs, LocalFileSystem)

    def url(self, name: str = "") -> str:
        """Where a file is, as a user would write it."""
        path = self._path(name)
        return path if self.is_local else str(self.fs.unstrip_protocol(path))

    def exists(self, name: str) -> bool:
        try:  # fsspec's own `exists` takes any fault for an absent file
            self._access(name, self.fs.info)
        except FileNotFoundError:
            return False
        return True

    def sizes(self, folder: str) -> dict[str, int]:
        """The bytes of every finished file below a subfolder."""
        found = self._access(folder, lambda path: self.fs.find(path, detail=True))
        below = len(self.root) + 1
        return {p[below:]: i["size"] for p, i in found.items() if not p.endswith(_UNFINISHED)}

    def names(self, folder: str) -> set[str]:
        return set(self.sizes(folder))

    def read(self, name: str) -> bytes:
        with self._reading(name):
            return bytes(self._access(name, self.fs.cat_file))

    def write(self, name: str, content: bytes | memoryview, *, once: bool = False) -> None:
        """With `once`, a file that exists stays as it is: of several writers, the first wins."""
        try:
            self._access(name, lambda path: self._put(path, content, once))
        except (FileNotFoundError, FileExistsError) as error:  # no such bucket; a file in the way
            raise UserError(f"{self.url(name)} cannot be written: {first_line(error)}.") from None

    def copy(self, source: "Folder", name: str) -> None:
        """Takes over another folder's file. Within one object store, the server copies it."""
        if self.fs.async_impl and self.fs.protocol == source.fs.protocol:
            self._access(name, lambda path: self.fs.cp_file(source._path(name), path))
        else:
            self.write(name, source.read(name), once=True)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._access(name, self.fs.rm_file)

    def read_json(self, name: str) -> dict[str, Any]:
        with self._reading(name):
            value: dict[str, Any] = orjson.loads(self.read(name))
        self._check_format(name, value.pop(FORMAT_KEY, None))
        return value

    def write_json(self, name: str, value: dict[str, Any], *, once: bool = False) -> None:
        content = orjson.dumps({FORMAT_KEY: FORMAT} | value, option=orjson.OPT_INDENT_2)
        self.write(name, content, once=once)

    @contextmanager
    def open_parquet(self, name: str) -> Iterator[pq.ParquetFile]:
        with self._reading(name), open_file(self.fs, self._path(name)) as source:
            file = pq.ParquetFile(source, page_checksum_verification=True, pre_buffer=False)
            self._check_format(name, (file.schema_arrow.metadata or {}).get(FORMAT_KEY.encode()))
            yield file

    def read_parquet(self, name: str, columns: list[str] | None = None) -> pa.Table:
        with self.open_parquet(name) as file:
            return file.read(columns, use_threads=False)

    def write_parquet(
        self, name: str, table: pa.Table, *, once: bool = False, **options: Any
    ) -> None:
        metadata = (table.schema.metadata or {}) | {FORMAT_KEY: str(FORMAT)}
        table, sink = table.replace_schema_metadata(metadata), pa.BufferOutputStream()
        pq.write_table(table, sink, compression="zstd", write_page_checksum=True, **options)
        self.write(name, memoryview(sink.getvalue()), once=once)

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}" if name else self.root

    def _access(self, name: str, access: Callable[[str], Result]) -> Result:
        return reliably(self.url(name), lambda: access(self._path(name)), self.patience)

    def _put(self, path: str, content: bytes | memoryview, once: bool) -> None:
        try:
            if self.fs.async_impl:  # an object store, whose puts are atomic
                self.fs.pipe_file(path, bytes(content), mode="create" if once else "overwrite")
            else:
                self._put_by_renaming(path, content, once)
        except OSError:  # S3 reports a lost race as a plain OSError
            if not (once and self.fs.exists(path)):
                raise

    def _put_by_renaming(self, path: str, content: bytes | memoryview, once: bool) -> None:
        unfinished = f"{path}.{uuid.uuid4().hex}{_UNFINISHED}"
        self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        try:
            with self.fs.open(unfinished, "wb") as file:
                file.write(content)
                if self.is_local:  # or a power cut could leave an empty file under the final name
                    file.flush()
                    os.fsync(file.fileno())
            if once and self.is_local:
                with suppress(OSError):  # another writer won, or this mount has no hard links
                    os.link(unfinished, path)
            if not (once and self.fs.exists(path)):
                self.fs.mv(unfinished, path)
        finally:
            with suppress(FileNotFoundError):
                self.fs.rm_file(unfinished)

    def _check_format(self, name: str, version: int | bytes | None) -> None:
        if version is None:
            raise UserError(f"{self.url(name)} is not chiscope's. Choose another `output`.")
        if int(version) > FORMAT:
            raise UserError(
                f"{self.url(name)} has format {int(version)}, and this chiscope reads up to "
                f"{FORMAT}. Upgrade chiscope."
            )

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise UserError(f"{self.url(name)} is missing. Run the study again.") from None
        except (OSError, pa.ArrowInvalid, orjson.JSONDecodeError) as error:
            message = f"{self.url(name)} is damaged: {first_line(error)}"
            raise DamagedFile(message, name) from error
