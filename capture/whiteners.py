"""Whiteners: the mean and covariance of one layer's residuals, and the basis that they define."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from chiscope.store.pairs import PairShard
from chiscope.store.tensors import TensorFile, tensor_bytes

Floats = NDArray[np.float64]


@dataclass(frozen=True)
class Whitener:
    """All in float64. Vectors are the last axis of an array."""

    count: int
    mean: Floats
    covariance: Floats
    """Divided by count − 1."""

    @classmethod
    def fit(cls, vectors: ArrayLike) -> Self:
        rows = np.asarray(vectors, np.float64)
        mean = rows.sum(0) / max(len(rows), 1)
        centred = rows - mean
        return cls(len(rows), mean, centred.T @ centred / max(len(rows) - 1, 1))

    def __add__(self, other: "Whitener") -> "Whitener":
        """The fit of both samples. It merges centred sums, so a large mean costs no digits."""
        if not (self.count and other.count):
            return self if self.count else other
        count, shift = self.count + other.count, other.mean - self.mean
        scatter = np.outer(shift, shift) * (self.count * other.count / count)
        scatter += (self.count - 1) * self.covariance + (other.count - 1) * other.covariance
        return Whitener(count, self.mean + shift * (other.count / count), scatter / (count - 1))

    @classmethod
    def read(cls, url: str) -> Self:
        file = TensorFile(url)
        return cls(file.meta()["count"], file.read("mean"), file.read("covariance"))

    def to_bytes(self, layer: int) -> bytes:
        tensors = {"mean": self.mean, "covariance": self.covariance}
        return tensor_bytes(tensors, {"count": self.count, "layer": layer})

    def whiten(self, vectors: ArrayLike) -> Floats:
        """Σ^(−1/2) (x − μ). A direction in which the sample did not vary is mapped to zero."""
        return (np.asarray(vectors, np.float64) - self.mean) @ self._roots[0]

    def unwhiten(self, vectors: ArrayLike) -> Floats:
        return np.asarray(vectors, np.float64) @ self._roots[1] + self.mean

    def fve(self, predictions: ArrayLike, targets: ArrayLike, *, rescale: bool = True) -> float:
        """The fraction of variance explained, 1 − Σ‖t − p‖² / Σ‖t‖², of whitened vectors.

        With `rescale`, each prediction first gets the factor that suits its target best. Then only
        its direction counts, and chance is 1 / width.
        """
        guess, truth = np.broadcast_arrays(self.whiten(predictions), self.whiten(targets))
        if rescale:
            squares = np.maximum((guess**2).sum(-1, keepdims=True), np.finfo(np.float64).tiny)
            guess = guess * (guess * truth).sum(-1, keepdims=True) / squares
        return float(1 - ((truth - guess) ** 2).sum() / (truth**2).sum())

    @cached_property
    def _roots(self) -> tuple[Floats, Floats]:
        """Σ^(−1/2) and Σ^(1/2)."""
        variances, axes = np.linalg.eigh(self.covariance)
        varies = variances > variances[-1] * len(variances) * np.finfo(np.float64).eps
        axes, scales = axes[:, varies], np.sqrt(variances[varies])
        return (axes / scales) @ axes.T, (axes * scales) @ axes.T


def fit_shards(urls: Sequence[str], layers: slice) -> list[Whitener]:
    """One for each of some stored layers, over the pairs of at least one shard."""
    fits: list[Whitener] = []
    for url in urls:
        own = map(Whitener.fit, PairShard(url).activations(layers).transpose(1, 0, 2))
        fits = [a + b for a, b in zip(fits, own, strict=True)] if fits else list(own)
    return fits
