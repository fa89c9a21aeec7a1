"""Sums over records, kept so that a rerun does not read unchanged records again."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from chiscope.configs.version import VERSION
from chiscope.store.folder import Folder

SUMS = "sums"


def sums_file(*recipe: object) -> str:
    """A name that changes with anything in the recipe. Its pickle is hashed, and never loaded."""
    content = io.BytesIO()
    pickler = pickle.Pickler(content, protocol=5)
    pickler.fast = True  # or equal recipes would differ by which of their parts are one object
    pickler.dump((VERSION, recipe))
    return f"{SUMS}/{xxhash.xxh3_128_hexdigest(content.getbuffer())}.parquet"


def write_sums(folder: Folder, name: str, arrays: Sequence[NDArray[Any]]) -> None:
    """One row, with each array's values and shape."""
    columns = {}
    for index, array in enumerate(arrays):
        columns[f"values_{index}"] = pa.ListArray.from_arrays([0, array.size], array.reshape(-1))
        columns[f"shape_{index}"] = pa.array([array.shape], pa.list_(pa.int64()))
    options = {"use_dictionary": False, "write_statistics": False, "compression_level": 1}
    folder.write_parquet(name, pa.table(columns), once=False, **options)


def read_sums(folder: Folder, name: str) -> list[NDArray[Any]]:
    cells = [column[0] for column in folder.read_parquet(name).columns]
    return [
        values.values.to_numpy(zero_copy_only=False).reshape(shape.as_py())
        for values, shape in zip(cells[::2], cells[1::2], strict=True)
    ]
