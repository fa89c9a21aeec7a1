"""Reads what `chiscope pairs` stored."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder
from chiscope.store.tensors import TensorFile

MANIFEST = "pairs.json"


class PairShard(TensorFile):
    def activations(self, layers: slice = slice(None)) -> NDArray[np.float32]:
        """[pair, layer, width], widened from bfloat16. `layers` counts stored ones, not blocks."""
        return (self.read("activations")[:, layers].astype(np.uint32) << 16).view(np.float32)

    def spans(self) -> list[NDArray[np.int32]]:
        return np.split(self.read("span_ids"), self.read("span_offsets")[1:])[:-1]


class Pairs:
    """The last finished run in an `output`."""

    def __init__(self, output: str) -> None:
        self.folder = Folder(output)
        if not self.folder.exists(MANIFEST):
            raise UserError(f"{output} holds no finished run of `chiscope pairs`.")
        self.manifest: dict[str, Any] = self.folder.read_json(MANIFEST)
        self.layers: list[int] = self.manifest["layers"]

    def shards(self) -> Iterator[PairShard]:
        return (PairShard(self.folder.url(each["file"])) for each in self.manifest["shards"])

    def whitener_url(self, layer: int) -> str:
        """For `capture.whiteners.Whitener.read`."""
        if str(layer) not in (files := self.manifest["whiteners"]):
            known = ", ".join(files) or "none"
            raise UserError(
                f"{self.folder.url()} has no whitener of layer {layer}. It has {known}."
            )
        return self.folder.url(files[str(layer)])

    def crops(self) -> pa.Table:
        if not self.manifest["crops"]:
            raise UserError(f"{self.folder.url()} has no crop pool.")
        return self.folder.read_parquet(self.manifest["crops"]["file"])
