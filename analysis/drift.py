"""How far float8 moves χ and r, on a sample that was captured in 16 bits too."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from chiscope.configs.study import Study
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder
from chiscope.store.records import MEAN_COLUMNS, firings_of
from chiscope.store.sets import StoredSet, read_rows

SCHEMA = pa.schema(
    {
        "set": pa.string(),
        "documents": pa.int64(),
        "concepts": pa.int64(),
        "median_abs_change": pa.float64(),
        "r_change_sd": pa.float64(),
        "r_noise_sd": pa.float64(),
    }
)

_COLUMNS = ["index", *MEAN_COLUMNS]


def drift_table(
    folder: Folder, study: Study, float8: StoredDictionary, sample: StoredDictionary | None
) -> pa.Table:
    """A row per set but the reference, or none if there is no 16-bit `sample`.

    Over the concepts that fire in both halves of both sets' samples: the median |Δ ln χ|, the sd
    of the change in r, and the sd that sampling alone gives r at the sample's size.
    """
    if sample is None:
        return SCHEMA.empty_table()
    halves = {}
    for name, exact in sample.sets.items():
        rounded = replace(exact, parts=float8.sets[name].parts[: len(exact.parts)])
        halves[name] = [_halves(folder, stored, sample.width) for stored in (exact, rounded)]
    (reference, _), (reference8, _) = halves.pop(study.reference)
    rows = []
    for name, ((own, documents), (own8, _)) in halves.items():
        used = np.asarray((np.concatenate([own, own8, reference, reference8]) > 0).all(0))
        row: dict[str, object] = {"set": name, "documents": documents, "concepts": used.sum()}
        if used.any():
            change, reference_change = (
                np.subtract(_ln_shares(rounded.sum(0), used), _ln_shares(exact.sum(0), used))
                for exact, rounded in ((own, own8), (reference, reference8))
            )
            noise = sum(
                np.diff(_ln_shares(each, used), axis=0).var() / 4 for each in (own, reference)
            )
            row["median_abs_change"] = np.median(np.abs(change))
            row["r_change_sd"] = (change - reference_change).std()
            row["r_noise_sd"] = np.sqrt(noise)
        rows.append(row)
    return pa.Table.from_pylist(rows, SCHEMA)


def _halves(folder: Folder, stored: StoredSet, width: int) -> tuple[NDArray[np.float64], int]:
    """Σ s(c, d) over the documents of even and of odd index, and their number."""
    sums, count = np.zeros((2, width)), 0
    for part in stored.parts:
        documents = stored.documents(folder, part)
        rows = documents.filter(pc.invert(documents["skipped"]))["row"].to_numpy()
        for records in read_rows(folder, part.records, rows, _COLUMNS):
            parity = records["index"].to_numpy() % 2 == np.arange(2)[:, None]
            sums += parity.astype(np.float32) @ firings_of(records).by_document(width)
        count += len(rows)
    return sums, count


def _ln_shares(sums: NDArray[np.float64], used: NDArray[np.bool_]) -> NDArray[np.float64]:
    """ln χ of the used concepts, up to a constant."""
    return np.asarray(np.log(sums[..., used] / sums.sum(-1, keepdims=True)))
