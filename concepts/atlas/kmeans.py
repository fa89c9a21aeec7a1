"""k-means by cosine, and how well its clusters stand apart. All vectors have unit length."""

import os
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import faiss
import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from chiscope.concepts.atlas.vectors import Vectors, read_vectors
from chiscope.concepts.atlas.work import Work, step_file
from chiscope.configs.atlas import Clustering
from chiscope.store.folder import Folder
from chiscope.store.hashing import generator
from chiscope.store.sums import read_sums, write_sums

Floats = NDArray[np.float32]
Ids = NDArray[np.int64]

_SILHOUETTE_TAGS = 10_000
_BLOCK = 1 << 24
"""Entries of a temporary matrix."""


class Partition(NamedTuple):
    """The stored result at one k."""

    name: str
    k: int
    shards: list[str]

    def read(self, folder: Folder) -> tuple[Ids, Floats]:
        """Every tag's cluster, and its cosine with the centroid."""
        parts = (read_sums(folder, name) for name in self.shards)
        cluster, similarity = map(np.concatenate, zip(*parts, strict=True))
        return cluster, similarity

    def separation(self, folder: Folder) -> list[float]:
        """The silhouette and the Davies-Bouldin index."""
        return list(read_sums(folder, self.name)[1].tolist())


def partitions(
    work: Work, vectors: Vectors, values: list[int], settings: Clustering, seed: int
) -> list[Partition]:
    """Each k is fitted on one machine. Tags are then assigned shard by shard."""
    count = min(vectors.count, settings.fit_tags)
    recipe = (vectors, count, settings.iterations, seed)
    fits = {step_file("centroids", *recipe, k): k for k in values}
    work.fill("k-means", "fits", fits, partial(work.on_devices, partial(_load_fit, *recipe)))
    pairs = {step_file("assigned", f, s): (f, s) for f in fits for s in vectors.files}
    work.fill("Assigning tags", "shards", pairs, partial(work.on_devices, _load_assign))
    return [
        Partition(fit, k, [name for name, pair in pairs.items() if pair[0] == fit])
        for fit, k in fits.items()
    ]


def centroids_of(x: Floats, k: int, iterations: int, seed: int) -> Floats:
    kmeans = faiss.Kmeans(
        x.shape[1],
        k,
        niter=iterations,
        seed=seed,
        spherical=True,
        min_points_per_centroid=1,
        max_points_per_centroid=len(x) // k + 1,  # or FAISS would copy a sample of the sample
        gpu=faiss.get_num_gpus() > 0,
    )
    kmeans.train(x)
    return np.asarray(kmeans.centroids)


def nearest(x: Floats, among: Floats, count: int) -> tuple[Floats, Ids]:
    """The cosines and row numbers of each vector's nearest, by exact search."""
    index: faiss.Index = faiss.IndexFlatIP(x.shape[1])
    if faiss.get_num_gpus():
        index = faiss.index_cpu_to_all_gpus(index)
    index.add(among)
    similarity, ids = index.search(x, count)
    return similarity, ids


def separation(x: Floats, cluster: Ids, scored: Ids) -> tuple[float, float]:
    """The mean silhouette by cosine of the `scored` rows, and the Davies-Bouldin index.

    scikit-learn's silhouette compares all pairs, so it needs a sample, in which most of 80,000
    clusters would have one member or none. But the mean cosine between a vector and a cluster's
    members is its product with their mean, so each scored row meets every cluster in full.
    """
    _, cluster, sizes = np.unique(cluster, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return np.nan, np.nan
    shares = (1 / sizes).astype(np.float32)[cluster]
    means = sparse.csr_array((shares, (cluster, np.arange(len(x))))) @ x
    silhouettes = [
        _silhouettes(x[rows], cluster[rows], means, sizes) for rows in _blocks(scored, len(means))
    ]
    distances = [
        np.linalg.norm(x[rows] - means[cluster[rows]], axis=1)
        for rows in _blocks(np.arange(len(x)), x.shape[1])
    ]
    spread = np.bincount(cluster, np.concatenate(distances)) / sizes
    squares, worst = np.square(means).sum(1), []
    for rows in _blocks(np.arange(len(means)), len(means)):
        apart = np.sqrt((squares[rows, None] + squares - 2 * means[rows] @ means.T).clip(1e-12))
        apart[np.arange(len(rows)), rows] = np.inf
        worst.append(((spread[rows, None] + spread) / apart).max(1))
    return float(np.concatenate(silhouettes).mean()), float(np.concatenate(worst).mean())


def _silhouettes(x: Floats, cluster: Ids, means: Floats, sizes: Ids) -> Floats:
    distance, own, size = 1 - x @ means.T, (np.arange(len(x)), cluster), sizes[cluster]
    within = distance[own] * size / np.maximum(size - 1, 1)
    distance[own] = np.inf
    beyond = distance.min(1)
    return np.where(size > 1, (beyond - within) / np.maximum(within, beyond).clip(1e-12), 0)


def _blocks(rows: Ids, width: int) -> list[Ids]:
    return np.array_split(rows, min(len(rows), len(rows) * width // _BLOCK + 1))


def _use_cores(device: str) -> None:
    """Ray gives a GPU's actor one thread, and the usual build of FAISS cannot use the GPU."""
    if device != "cpu" and not faiss.get_num_gpus():
        faiss.omp_set_num_threads(os.cpu_count() or 1)


def _load_fit(
    vectors: Vectors, count: int, iterations: int, seed: int, folder: Folder, device: str
) -> Callable[[tuple[str, int]], None]:
    random = generator(seed, "fit")
    x = vectors.rows(folder, np.sort(random.choice(vectors.count, count, replace=False)))
    scored = random.permutation(count)[:_SILHOUETTE_TAGS]

    def store(piece: tuple[str, int]) -> None:
        _use_cores(device)
        centroids = centroids_of(x, piece[1], iterations, seed)
        scores = separation(x, nearest(x, centroids, 1)[1][:, 0], scored)
        write_sums(folder, piece[0], [centroids, np.array(scores)])

    return store


def _load_assign(folder: Folder, device: str) -> Callable[[tuple[str, tuple[str, str]]], None]:
    held: dict[str, Floats] = {}

    def store(piece: tuple[str, tuple[str, str]]) -> None:
        name, (fit, shard) = piece
        _use_cores(device)
        if fit not in held:
            held.clear()
            held[fit] = read_sums(folder, fit)[0].copy()
        similarity, cluster = nearest(read_vectors(folder, shard), held[fit], 1)
        write_sums(folder, name, [cluster[:, 0].astype(np.int32), similarity[:, 0]])

    return store
