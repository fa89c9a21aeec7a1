"""What a concept is called: the label that a user gives it, or else its commonest peak tokens."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from chiscope.report.results import Array, Results
from chiscope.report.text import token_label

TOKENS = 5


@dataclass(frozen=True)
class Labels:
    vocabulary: list[str]
    tokens: Array
    """[concept, rank]: places in `vocabulary`, and −1 where a concept has no more."""
    shares: Array
    family_tokens: Array
    given: dict[int, str]

    def of_concept(self, concept: int) -> list[str]:
        return [self.vocabulary[token] for token in self.tokens[concept] if token >= 0]

    def of_family(self, family: int) -> list[str]:
        return [self.vocabulary[token] for token in self.family_tokens[family] if token >= 0]


def labels_of(results: Results, given: dict[int, str]) -> Labels:
    """Sets weigh by how often the concept fires in them, and a family's members by their χ."""
    encoded = pc.dictionary_encode(results.columns("peak_tokens").table["token"].combine_chunks())
    texts = [token_label(token) for token in encoded.dictionary.to_pylist()]
    vocabulary = sorted(set(texts))
    places = pc.index_in(pa.array(texts, pa.string()), pa.array(vocabulary, pa.string()))
    token = np.asarray(places.take(encoded.indices))

    peaks, sets = results.columns("peak_tokens"), results.sets
    rates = np.array([_firing_rate(results, name) for name in sets])
    weights = rates / np.maximum(rates.sum(axis=0), 1e-12)
    owner = np.asarray(pc.index_in(peaks.table["set"], pa.array(sets)))
    concept = peaks["concept"]
    entries = (peaks["share"] * weights[owner, concept], (concept, token))
    shares = sparse.csr_array(entries, shape=(results.width, len(vocabulary) or 1))

    family = results.columns("family_members")["family"]
    chi = np.mean([results.chi(name) for name in sets], axis=0)
    # The root keeps one dense concept from naming its whole family, and tokens on which every
    # family peaks, such as commas, count for less.
    members = sparse.csr_array((np.sqrt(chi), (family, np.arange(results.width))))
    by_family = members @ shares
    distinctive = by_family @ sparse.diags_array(1 / np.sqrt(by_family.sum(axis=0) + 1e-12))
    return Labels(vocabulary, *_largest(shares), _largest(distinctive)[0], given)


def _firing_rate(results: Results, name: str) -> Array:
    firing = results.columns("chi", set=name, window="all")["firing_documents"]
    return np.asarray(firing / results.row("sets", set=name)["documents"])


def _largest(matrix: sparse.csr_array) -> tuple[Array, Array]:
    """The columns and values of each row's largest entries."""
    entries = matrix.tocsr().tocoo()
    order = np.lexsort((entries.col, -entries.data, entries.row))
    row = entries.row[order]
    rank = np.arange(len(row)) - np.searchsorted(row, row)
    kept = rank < TOKENS
    columns, values = np.full((matrix.shape[0], TOKENS), -1), np.zeros((matrix.shape[0], TOKENS))
    columns[row[kept], rank[kept]] = entries.col[order][kept]
    values[row[kept], rank[kept]] = entries.data[order][kept]
    return columns, values
