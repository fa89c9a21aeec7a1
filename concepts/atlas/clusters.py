"""From tag vectors to labelled clusters: the sweep over k, the coherence filter, and labels."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from chiscope.concepts.atlas import questions
from chiscope.concepts.atlas.kmeans import Ids, Partition, partitions
from chiscope.concepts.atlas.vectors import Vectors
from chiscope.concepts.atlas.work import Model, Work, step_file
from chiscope.concepts.language.questions import Values
from chiscope.configs.atlas import Atlas, Clustering
from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder
from chiscope.store.hashing import generator

STRATA = ("core", "random", "edge")
SHOWN_TAGS = 10

_LEAST_TAGS_PER_CLUSTER = 2


class Clusters(NamedTuple):
    """Stored tables."""

    sweep: str
    clusters: str
    """A row for each cluster that has tags, with a label if it is kept."""
    of_tags: str
    """The `cluster` of each row of the vocabulary."""


def label_of(values: Values | None, fallback: tuple[str, str]) -> tuple[str, str]:
    """A name and a description. A concept is not lost because its label failed."""
    words = values["topic"].strip("\"'*. ").split()[: questions.NAME_WORDS] if values else []
    return (" ".join(words), values["description"]) if values and words else fallback


def find_clusters(
    work: Work, vocabulary: str, vectors: Vectors, model: Model, settings: Atlas
) -> Clusters:
    """Only one partition is in memory at a time."""
    own, seed = settings.clustering, settings.seed
    values = _values_of_k(work, own, min(vectors.count, own.fit_tags))
    fits = partitions(work, vectors, values, own, seed)
    judge = _Judge(work.folder, vocabulary, model, settings)
    asked = (model.identity, questions.coherence([]).key, settings.coherence.tags)
    sweep = work.once(
        step_file("sweep", [fit.name for fit in fits], asked, own.sweep_clusters),
        lambda: pa.Table.from_pylist([judge.score(fit) for fit in fits]),
    )
    scores = work.folder.read_parquet(sweep).to_pydict()
    k = own.k if own.k in values else least_on_plateau(values, scores["coherence"], own.plateau)
    fit = fits[values.index(k)]
    labelled = (questions.labelling([]).key, settings.merging.label_tags)
    name = step_file("clusters", fit.name, asked, settings.coherence.model_dump(), labelled)
    clusters = work.once(name, lambda: judge.filter_and_label(fit))
    of_tags = work.once(
        step_file("tag-clusters", fit.name), lambda: pa.table({"cluster": fit.read(work.folder)[0]})
    )
    chosen = work.once(
        step_file("sweep", sweep, k), lambda: pa.table(scores | {"chosen": np.equal(values, k)})
    )
    return Clusters(chosen, clusters, of_tags)


def least_on_plateau(values: Sequence[int], coherence: Sequence[float], margin: float) -> int:
    """Coherence keeps creeping up as clusters shrink, so its highest point would split concepts."""
    scores = np.nan_to_num(np.array(coherence, float))
    return values[int(np.argmax(scores >= scores.max() - margin))]


def _values_of_k(work: Work, settings: Clustering, tags: int) -> list[int]:
    wanted = sorted({*settings.sweep, *([] if settings.k == "auto" else [settings.k])})
    most = tags // _LEAST_TAGS_PER_CLUSTER
    if not (values := [k for k in wanted if k <= most]):
        raise UserError(
            f"clustering: {tags:,} distinct tags are too few for {wanted[0]:,} clusters. Add "
            "documents" + (f", or set `clustering.k` to at most {most:,}." if most > 1 else ".")
        )
    if len(values) < len(wanted):
        chooses = "" if settings.k in (*values, "auto") else ", and k is chosen from the sweep"
        work.note(f"With {tags:,} distinct tags, values of k over {most:,} are left out{chooses}.")
    return values


class _Judge:
    def __init__(self, folder: Folder, vocabulary: str, model: Model, settings: Atlas) -> None:
        self.folder, self.vocabulary = folder, vocabulary
        self.model, self.settings = model, settings

    def score(self, fit: Partition) -> dict[str, float]:
        members = self._members(fit)
        order = generator(self.settings.seed, "sweep").permutation(list(members))
        drawn = {c: members[c] for c in order[: self.settings.clustering.sweep_clusters].tolist()}
        ratings = self._ratings(fit, drawn)
        known = ratings[~np.isnan(ratings)]
        silhouette, davies_bouldin = fit.separation(self.folder)
        scores = {"silhouette": silhouette, "davies_bouldin": davies_bouldin}
        return {"k": fit.k, **scores, "coherence": float(known.mean()) if len(known) else np.nan}

    def filter_and_label(self, fit: Partition) -> pa.Table:
        members = self._members(fit)
        ratings = self._ratings(fit, members)
        least = [getattr(self.settings.coherence, name) for name in STRATA]
        kept = np.asarray((ratings >= least).all(1))
        if not kept.any():
            medians = np.median(np.nan_to_num(ratings), axis=0)
            found = ", ".join(f"{n} {m:.2f}" for n, m in zip(STRATA, medians, strict=True))
            raise UserError(
                f"coherence: no cluster is rated highly enough. This model's medians are: {found}. "
                "Lower the thresholds. The ratings are stored."
            )
        # The vocabulary is sorted by frequency, so a cluster's lowest rows are its commonest tags.
        top = {c: self._tags(np.sort(rows)[:SHOWN_TAGS]) for c, rows in members.items()}
        good = [cluster for cluster, keep in zip(members, kept, strict=True) if keep]
        asked = [questions.labelling(self._by_frequency(c, members[c])) for c in good]
        answers = zip(good, questions.answers(self.model, "labels", asked), strict=True)
        labels = {cluster: label_of(values, (top[cluster][0], "")) for cluster, values in answers}
        columns = {
            "cluster": list(members),
            "tags": [len(rows) for rows in members.values()],
            "uses": [int(self._counts[rows].sum()) for rows in members.values()],
            "top_tags": list(top.values()),
            **{name: pa.array(ratings[:, i], from_pandas=True) for i, name in enumerate(STRATA)},
            "kept": kept,
        }
        names, descriptions = zip(*(labels.get(c, (None, None)) for c in members), strict=True)
        return pa.table(columns | {"name": names, "description": descriptions})

    @cached_property
    def _table(self) -> pa.Table:
        return self.folder.read_parquet(self.vocabulary).combine_chunks()

    @cached_property
    def _counts(self) -> Ids:
        return np.asarray(self._table["chunks"])

    def _tags(self, rows: Ids) -> list[str]:
        return list(self._table["tag"].take(rows).to_pylist())

    def _members(self, fit: Partition) -> dict[int, Ids]:
        """Each cluster's rows, from its centroid outwards."""
        cluster, similarity = fit.read(self.folder)
        order = np.lexsort((-similarity, cluster))
        present, starts = np.unique(cluster[order], return_index=True)
        return dict(zip(present.tolist(), np.split(order, starts[1:]), strict=True))

    def _ratings(self, fit: Partition, members: dict[int, Ids]) -> NDArray[np.float64]:
        """[clusters, strata], with NaN where no answer came."""
        size, asked = self.settings.coherence.tags, []
        for cluster, rows in members.items():
            drawn = generator(self.settings.seed, "random", cluster).permutation(rows)
            asked += [questions.coherence(self._tags(r)) for r in (rows[:size], drawn[:size])]
            asked.append(questions.coherence(self._tags(rows[-size:])))
        # A cluster has one topic, whether the sweep asks about it or the filter.
        topics = np.repeat(list(members), len(STRATA)) // (questions.WAVE // len(STRATA))
        ratings = np.full(len(asked), np.nan)
        for topic in np.unique(topics):
            (own,) = np.nonzero(topics == topic)
            answers = self.model.ask(f"coherence/{fit.k}/{topic:05d}", [asked[i] for i in own])
            ratings[own] = [(a.values or {}).get(questions.COHERENCE.name, np.nan) for a in answers]
        return ratings.reshape(-1, len(STRATA))

    def _by_frequency(self, cluster: int, rows: Ids) -> list[str]:
        size, counts = min(len(rows), self.settings.merging.label_tags), self._counts[rows]
        random = generator(self.settings.seed, "label", cluster)
        return self._tags(np.sort(random.choice(rows, size, False, counts / counts.sum())))
