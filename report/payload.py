"""The data inside the page: compressed pieces, which templates/payload.js inflates on demand."""

import base64
import zlib
from typing import Any

import numpy as np
import orjson
from numpy.typing import ArrayLike

Reference = dict[str, int]
_DROPPED_BITS = 11
"""Of a float32's mantissa. The 12 that remain hold more digits than the page shows."""


def packed(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content, 3)).decode()


class Payload:
    """Equal content is stored once, so figures and tables share their columns."""

    def __init__(self) -> None:
        self.pieces: list[tuple[str, str]] = []
        self._places: dict[tuple[str, bytes], int] = {}

    def array(self, values: ArrayLike) -> Reference:
        """Numbers, as float32 or int32. Bytes of equal weight lie together, and so compress."""
        array = np.asarray(values)
        if array.dtype.kind == "f":
            kind, bits = "float32", array.astype("<f4").view("<u4")
            bits = (bits + (1 << _DROPPED_BITS - 1)) >> _DROPPED_BITS << _DROPPED_BITS
        else:
            kind, bits = "int32", array.astype("<i4").view("<u4")
        return self._add(kind, bits.reshape(-1, 1).view(np.uint8).T.tobytes())

    def json(self, value: Any) -> Reference:
        """Anything else. It may hold references."""
        return self._add("json", orjson.dumps(value, option=orjson.OPT_SERIALIZE_NUMPY))

    def _add(self, kind: str, content: bytes) -> Reference:
        if (kind, content) not in self._places:
            self._places[kind, content] = len(self.pieces)
            self.pieces.append((kind, packed(content)))
        return {"$piece": self._places[kind, content]}
