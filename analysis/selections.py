"""Selections: the documents of a set that enter one sum."""

from dataclasses import dataclass, field
from typing import Self

import numpy as np
import xxhash

from chiscope.analysis.arrays import Floats, Mask


@dataclass(frozen=True)
class Selection:
    """A weight per document. Equal selections hash alike, so that each is summed once."""

    set: str
    window: int | None
    """The position window within which s is taken, or None for whole documents."""
    documents: int
    checksum: int
    weights: Floats | Mask = field(compare=False, repr=False)

    @classmethod
    def of(cls, set_name: str, weights: Floats | Mask, window: int | None = None) -> Self:
        weights = weights.astype(bool if np.all((weights == 0) | (weights == 1)) else np.float32)
        checksum = xxhash.xxh3_128_intdigest(weights.tobytes())
        return cls(set_name, window, int(np.count_nonzero(weights)), checksum, weights)
