"""What the annotator is taught: its outputs, each chunk's labels, and how often each is drawn."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from scipy import sparse

from chiscope.concepts.atlas.labelled import pairs_of
from chiscope.concepts.atlas.stored import CONTENT, OUTPUTS
from chiscope.configs.tag_schemas import HEADS

_DESCRIPTIONS = {
    "tone": "The text sounds {}.",
    "demographic": "The text is written for {}.",
    "alignment": "The conduct in the text is {}.",
}


class Targets:
    """A head has the labels that it can learn: those of its training chunks, if these differ."""

    def __init__(self, library: pa.Table, chunks: pa.Table) -> None:
        self.held_out = np.asarray(chunks["held_out"])
        self.sizes = {CONTENT: len(library)}
        rows = [row | {"head": CONTENT} for row in library.select(OUTPUTS.names[:-1]).to_pylist()]
        where, concepts = pairs_of(chunks["concepts"])
        pairs = [np.stack([where, np.asarray(concepts)])]
        for head in HEADS:
            labels = pc.unique(chunks[head].filter(~self.held_out)).drop_null().sort()
            if len(labels) < 2:
                continue
            places = np.asarray(pc.index_in(chunks[head], labels).fill_null(-1))
            pairs.append(np.stack([np.arange(len(chunks)), len(rows) + places])[:, places >= 0])
            self.sizes[head] = len(labels)
            for label in labels.to_pylist():
                named = {
                    "name": f"{head}: {label}",
                    "description": _DESCRIPTIONS[head].format(label),
                }
                rows.append(
                    named | {"concept": len(rows), "taxonomy": [head.title()], "head": head}
                )
        self.outputs = pa.Table.from_pylist(rows, OUTPUTS)
        entries = np.concatenate(pairs, axis=1)
        self.positive = sparse.csr_array(
            (np.ones(entries.shape[1], bool), tuple(entries)), shape=(len(chunks), len(rows))
        )
        self.counts = self.positive[~self.held_out].sum(0)

    def chances(self, rarity: float) -> NDArray[np.float64]:
        """Each chunk's chance at a draw, by the count of its rarest concept. Held out, it is 0."""
        width = self.sizes[CONTENT]
        weights = self.counts[:width].clip(1).astype(float) ** -rarity
        rarest = (self.positive[:, :width] * weights).max(axis=1).toarray().ravel()
        chances = np.where(self.held_out, 0, rarest.clip(weights.min()))
        return np.asarray(chances / chances.sum())
