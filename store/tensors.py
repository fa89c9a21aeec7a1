"""Safetensors files on any fsspec URL: read by range, and written byte for byte the same."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
import orjson
from numpy.typing import NDArray

from chiscope.configs.errors import UserError
from chiscope.store.folder import FORMAT, FORMAT_KEY
from chiscope.store.storage import open_file, open_url

SUFFIX = ".safetensors"
_METADATA = "__metadata__"
_MAX_HEADER_BYTES = 1 << 24
_TYPES = {"I8": "i1", "I32": "<i4", "I64": "<i8", "F16": "<f2", "F32": "<f4", "F64": "<f8"}
_TYPES["BF16"] = "<u2"
"""NumPy has no bfloat16, so its bits are held as uint16."""


class BadTensors(UserError):
    """A file that is damaged, or does not hold what it should."""


class TensorFile:
    """The library reads only local files or whole ones, and a shard has hundreds of megabytes."""

    def __init__(self, url: str) -> None:
        self.url = url
        try:
            with open_file(*open_url(url)) as file:
                length = int.from_bytes(file.read(8), "little")
                header = orjson.loads(file.read(min(length, _MAX_HEADER_BYTES)))
                size = file.seek(0, 2)
            self.metadata: dict[str, str] = dict(header.pop(_METADATA, None) or {})
            self._places = {n: (8 + length + t["data_offsets"][0]) for n, t in header.items()}
            self.shapes = {name: tuple(map(int, t["shape"])) for name, t in header.items()}
            self.types = {name: str(t["dtype"]) for name, t in header.items()}
            end = 8 + length + max((t["data_offsets"][1] for t in header.values()), default=0)
            version = int(self.metadata.get(FORMAT_KEY, 0))
        except FileNotFoundError:
            raise UserError(f"{url} is missing.") from None
        except (ValueError, TypeError, LookupError, AttributeError):
            self.refuse("is no safetensors file. If git fetched it, run `git lfs pull`")
        if size != end or any(min(shape, default=0) < 0 for shape in self.shapes.values()):
            self.refuse(f"is damaged or cut off: it has {size:,} bytes, and should have {end:,}")
        if version > FORMAT:
            raise UserError(f"{url} has format {version}, which is too new. Upgrade chiscope.")
        self._size = size

    def read(self, name: str, start: int = 0, stop: int | None = None) -> NDArray[Any]:
        """A range of a tensor's first dimension."""
        dtype, (rows, *row) = np.dtype(_TYPES[self.types[name]]), self.shapes[name]
        row_bytes, stop = math.prod(row) * dtype.itemsize, rows if stop is None else stop
        if self._places[name] + stop * row_bytes > self._size:
            self.refuse(f"is damaged: {name} reaches past its end")
        with open_file(*open_url(self.url), self._size) as file:
            file.seek(self._places[name] + start * row_bytes)
            content = file.read((stop - start) * row_bytes)
        return np.frombuffer(content, dtype).reshape(stop - start, *row)

    def meta(self) -> dict[str, Any]:
        """The JSON under the key `meta`."""
        try:
            return dict(orjson.loads(self.metadata.get("meta", "{}")))
        except (ValueError, TypeError):
            self.refuse("has a `meta` that is no JSON object")

    def refuse(self, problem: str) -> NoReturn:
        raise BadTensors(f"{self.url} {problem}.") from None


def tensor_bytes(tensors: Mapping[str, NDArray[Any]], meta: Mapping[str, Any]) -> bytes:
    """The library orders metadata at random, so that equal files would differ in their bytes."""
    codes = {np.dtype(dtype): code for code, dtype in _TYPES.items()}
    text = orjson.dumps(meta, option=orjson.OPT_SORT_KEYS).decode()
    header: dict[str, Any] = {_METADATA: {FORMAT_KEY: str(FORMAT), "meta": text}}
    names, end = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)), 0
    for name in names:  # the widest types first, so that each is aligned
        array, start, end = tensors[name], end, end + tensors[name].nbytes
        place = [start, end]
        header[name] = {"dtype": codes[array.dtype], "shape": array.shape, "data_offsets": place}
    head = orjson.dumps(header)
    head += b" " * (-len(head) % 8)
    arrays = (np.ascontiguousarray(tensors[name]).data for name in names)
    return b"".join([len(head).to_bytes(8, "little"), head, *arrays])
