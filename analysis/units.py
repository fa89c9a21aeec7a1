"""Resampling units: documents that are not independent of each other, and so go together."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from chiscope.analysis.arrays import Hashes, Ints, Mask
from chiscope.store.hashing import uniform

NO_CLUSTER = 0


class Units:
    """The units of a set: documents linked by an identical text or an equal cluster value.

    Every order here follows from the documents' hashes and the seed, not from their storage.
    """

    def __init__(self, text: Hashes, cluster: Hashes, identity: Hashes, seed: int) -> None:
        self._seed = seed
        texts, text_index = np.unique(text, return_inverse=True)
        unit_of_text = _linked(len(texts), text_index, cluster)
        _, first_text, unit_of_text = np.unique(
            unit_of_text, return_index=True, return_inverse=True
        )
        self._keys = texts[first_text]
        self._by_text = np.lexsort((identity, cluster, text))
        self.of_document: Ints = unit_of_text[text_index]
        self.count = len(self._keys)
        self.hold_different_texts = self.count < len(texts)

    def groups(self, among: Mask, count: int) -> Ints:
        """Each document's group, when the units of some documents are shuffled and dealt out."""
        units = np.unique(self.of_document[among])
        place = np.zeros(self.count, np.int32)
        order = np.argsort(uniform(self._keys[units], self._seed, "groups"))
        place[units[order]] = np.arange(len(units))
        return place[self.of_document] % count

    def shuffled(self, purpose: str) -> Ints:
        """The documents in a random order that keeps each unit together."""
        draw = uniform(self._keys, self._seed, purpose)[self.of_document[self._by_text]]
        return self._by_text[np.argsort(draw, kind="stable")]

    def subsample(self, among: Mask, count: int, purpose: str) -> Mask:
        """`count` documents, drawn without replacement a unit at a time, as held-out was drawn."""
        if count >= among.sum():
            return among
        order = self.shuffled(purpose)
        chosen = np.zeros_like(among)
        chosen[order[among[order]][:count]] = True
        return chosen


def _linked(texts: int, text_index: Ints, cluster: Hashes) -> Ints:
    """Each text's connected component in the graph of texts and the clusters that hold them."""
    clustered = cluster != NO_CLUSTER
    clusters, cluster_index = np.unique(cluster[clustered], return_inverse=True)
    nodes = texts + len(clusters)
    edges = (text_index[clustered], texts + cluster_index)
    graph = sparse.coo_array((np.ones(len(cluster_index), bool), edges), shape=(nodes, nodes))
    components: Ints = connected_components(graph, directed=False)[1]
    return components[:texts]
