"""Stable hashes: names for stored work, and seeded randomness that needs no shared state."""

from typing import Any

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray


def digest(*parts: Any) -> int:
    """A 64-bit hash of JSON values and dataclasses, the same on every machine."""
    return xxhash.xxh3_64_intdigest(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS))


def fingerprint(*parts: Any) -> str:
    """The name of a piece of work, from the inputs that change it."""
    return f"{digest(*parts):016x}"


def generator(*purpose: Any) -> np.random.Generator:
    """Random numbers that no other seed's or purpose's draws disturb."""
    return np.random.default_rng(digest(*purpose))


def uniform(keys: NDArray[np.uint64], seed: int, purpose: str) -> NDArray[np.float64]:
    """One number in [0, 1) per key, independent between seeds and purposes (SplitMix64)."""
    mixed = keys + np.uint64(digest(seed, purpose))
    mixed = (mixed ^ (mixed >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ (mixed >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> np.uint64(31)
    return np.asarray((mixed >> np.uint64(11)) * 2.0**-53, np.float64)
