"""Families: clusters of concepts whose decoder directions are alike."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from chiscope.analysis.arrays import Floats, Ints, ratio
from chiscope.store.hashing import generator

_DIMENSIONS = 768
"""Wider directions are projected to this many, which moves a cosine by about 0.03."""
_MOST_CENTRES = 1024
_ITERATIONS = 6
_ROWS = 4096


class Families(NamedTuple):
    """Per concept."""

    family: Ints
    cosine: Floats
    """With the family's mean direction."""


def families_of(directions: Floats, size: int, seed: int) -> Families:
    """Spherical k-means with a centre per `size` concepts, repeated in any cluster over twice that.

    Families are numbered in the order of their first concepts.
    """
    random = generator(seed, "families")
    points = _projected(directions, random)
    pending, done = [np.arange(len(points))], []
    while pending:
        members = pending.pop()
        if len(members) <= 2 * size:
            done.append(members)
            continue
        centres = min(round(len(members) / size), _MOST_CENTRES)
        nearest = _k_means(points[members], centres, random)
        if nearest.min() == nearest.max():  # identical directions
            nearest = np.arange(len(members)) % centres
        pending += [members[nearest == centre] for centre in np.unique(nearest)]
    family = np.empty(len(points), np.int32)
    for number, members in enumerate(sorted(done, key=lambda members: members[0])):
        family[members] = number
    return Families(family, np.vecdot(points, _centres(points, family)[family]))


def family_sums(values: Floats, family: Ints) -> Floats:
    """Adds up the columns of each family's members."""
    return np.asarray(values @ _membership(family).T)


def _projected(directions: Floats, random: np.random.Generator) -> Floats:
    width = directions.shape[1]
    if width <= _DIMENSIONS:
        return _unit(directions.astype(np.float32))
    basis = np.linalg.qr(random.standard_normal((width, _DIMENSIONS), np.float32)).Q
    return np.concatenate([_unit(rows.astype(np.float32) @ basis) for rows in _slices(directions)])


def _k_means(points: Floats, count: int, random: np.random.Generator) -> Ints:
    centres = points[random.choice(len(points), count, replace=False)]
    for _ in range(_ITERATIONS):
        nearest = np.concatenate([(rows @ centres.T).argmax(axis=1) for rows in _slices(points)])
        centres = _centres(points, nearest)
    return nearest


def _centres(points: Floats, cluster: Ints) -> Floats:
    return _unit(_membership(cluster) @ points)


def _membership(cluster: Ints) -> sparse.csr_array:
    """[cluster, member]."""
    members = np.arange(len(cluster))
    return sparse.csr_array((np.ones(len(cluster), np.float32), (cluster, members)))


def _unit(rows: Floats) -> Floats:
    return ratio(rows, np.maximum(np.sqrt(np.vecdot(rows, rows)), 1e-12)[:, None])


def _slices(rows: Floats) -> list[Floats]:
    return [rows[start : start + _ROWS] for start in range(0, len(rows), _ROWS)]
