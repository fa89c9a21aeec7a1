"""What a concept is called: a user's label, a model's name, or else its commonest peak tokens."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from chiscope.analysis.agreement import WEAK_NAME
from chiscope.analysis.peaks import LABEL_TOKENS
from chiscope.report.text import token_label
from chiscope.store.tables import Array, Results

_FAMILY_NAMES = 3


class Peaks(NamedTuple):
    """One set's peak tokens: [concept, rank]."""

    tokens: Array
    """Places in the vocabulary, and −1 where a concept has no more."""
    shares: Array


@dataclass(frozen=True)
class Labels:
    """Tokens differ by set. Pooled, one set of repetitive text would name every concept."""

    results: Results
    given: dict[int, str]
    by_model: frozenset[int]
    """The concepts whose given label is a model's name."""
    vocabulary: list[str]
    peaks: dict[str, Peaks]

    def of_concept(self, concept: int, name: str, own: bool = False) -> list[str]:
        """From the set or, unless `own`, from the reference if that holds more of the concept."""
        tokens = self.peaks[name if own else self._richer(concept, name)].tokens[concept]
        return [self.vocabulary[token] for token in tokens if token >= 0]

    def of_family(self, family: int, name: str) -> list[str]:
        """Members weigh by their change. Tokens on which many concepts peak count for less."""
        chi, reference = self.results.chi(name), self.results.chi(self.results.reference)
        members = np.flatnonzero(self.results.columns("family_members")["family"] == family)
        change = (chi - reference)[members]
        change = np.maximum(change * np.sign(change.sum()), 0)
        if self.results.dictionary.is_annotator:
            return [self.given[c] for c in members[np.argsort(-change)[:_FAMILY_NAMES]].tolist()]
        weights: dict[str, float] = defaultdict(float)
        for concept, size in zip(members.tolist(), np.sqrt(change), strict=True):
            tokens, shares = (each[concept] for each in self.peaks[self._richer(concept, name)])
            for token, share in zip(tokens[tokens >= 0], shares, strict=False):
                weights[self.vocabulary[token]] += size * share / self._commonness[token]
        return sorted(weights, key=lambda token: -weights[token])[:LABEL_TOKENS]

    @cached_property
    def families(self) -> dict[int, str]:
        """A model's names."""
        return {r["family"]: r["name"] for r in self.results.rows("family_names") if r["name"]}

    @property
    def labeller(self) -> str:
        """The model behind the names."""
        rows = self.results.columns("library") or self.results.columns("names")
        return ", ".join(pc.unique(rows.table["labelled_by"].drop_null()).to_pylist())

    def _richer(self, concept: int, name: str) -> str:
        return max(name, self.results.reference, key=lambda side: self.results.chi(side)[concept])

    @cached_property
    def _commonness(self) -> Array:
        tokens = np.concatenate([each.tokens[each.tokens >= 0] for each in self.peaks.values()])
        return np.asarray(np.bincount(tokens) ** 0.25)


def labels_of(results: Results, given: dict[int, str]) -> Labels:
    """Tokens that differ only by the spaces around them count as one."""
    stored = pc.unique(results.columns("peak_tokens").table["token"])
    texts = pa.array(map(token_label, stored.to_pylist()), pa.string()).dictionary_encode()
    peaks = {}
    for name in results.sets:
        rows = results.columns("peak_tokens", set=name)
        token = np.asarray(texts.indices.take(pc.index_in(rows.table["token"], stored)))
        shape = (results.width, len(texts.dictionary) or 1)
        peaks[name] = _largest(sparse.csr_array((rows["share"], (rows["concept"], token)), shape))
    names = best_names(results)
    by_model = frozenset(names.keys() - given.keys())
    return Labels(results, names | given, by_model, texts.dictionary.to_pylist(), peaks)


def best_names(results: Results) -> dict[int, str]:
    """A library's own, or else each concept's of the highest score, unless even that is weak.

    A name without a score is taken to be as good as the median of those that have one.
    """
    rows = [row for row in results.rows("names") if row["name"]]
    usual = float(np.median([r["score"] for r in rows if r["score"] is not None] or [WEAK_NAME]))
    best: dict[int, tuple[float, int, str]] = {}
    for row in rows:
        rank = usual if row["score"] is None else row["score"], row["windows"], row["name"]
        best[row["concept"]] = max(rank, best.get(row["concept"], rank))
    names = {concept: name for concept, (score, _, name) in best.items() if score >= WEAK_NAME}
    return names | {row["concept"]: row["name"] for row in results.rows("library")}


def _largest(shares: sparse.csr_array) -> Peaks:
    entries = shares.tocoo()
    order = np.lexsort((-entries.data, entries.row))
    rank = np.arange(len(order)) - shares.indptr[entries.row]
    peaks = Peaks(
        np.full((shares.shape[0], LABEL_TOKENS), -1), np.zeros((shares.shape[0], LABEL_TOKENS))
    )
    peaks.tokens[entries.row, rank] = entries.col[order]
    peaks.shares[entries.row, rank] = entries.data[order]
    return peaks
