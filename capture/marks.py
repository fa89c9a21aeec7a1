"""Single tokens' activations: the usual capture, with position windows one token wide."""

import numpy as np
import pyarrow as pa

from chiscope.capture.shards import ShardCapture
from chiscope.store.folder import Folder
from chiscope.store.marks import MarkJob, write_marks
from chiscope.store.sets import read_rows

_DOCUMENTS_AT_ONCE = 64


def store_marks(capture: ShardCapture, folder: Folder, job: MarkJob) -> None:
    """A document is encoded only as far as its last window."""
    (dictionary,) = capture.plan.dictionaries
    assert capture.plan.window == 1
    rows, document = np.unique(job.rows, return_inverse=True)
    concept, start = np.array([(concept, start) for concept, _, start in job.windows]).T
    ends = np.zeros(len(rows), int)
    np.maximum.at(ends, document, start + job.width)
    stored = pa.concat_tables(read_rows(folder, job.records, rows, ["tokens"]))["tokens"]
    tokens = [ids.values.to_numpy()[:end] for ids, end in zip(stored, ends, strict=True)]
    activations = np.zeros((len(start), job.width), np.float32)
    for some in np.array_split(np.arange(len(rows)), -(-len(rows) // _DOCUMENTS_AT_ONCE)):
        for members, ((firings,), _) in capture.run(tokens, {False: some}):
            by_token, first = firings.by_window(dictionary.calibration.width), 0
            for member in members:
                own = np.flatnonzero(document == member)
                places = start[own, None] + np.arange(job.width)
                window, offset = np.nonzero(places < len(tokens[member]))
                values = by_token[first + places[window, offset], concept[own[window]]]
                activations[own[window], offset] = values
                first += len(tokens[member])
    write_marks(folder, job, activations)
