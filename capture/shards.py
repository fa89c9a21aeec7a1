"""Captures one shard: from its stored texts to its stored records."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from chiscope.capture.batches import Batch, group
from chiscope.capture.replica import Captured, Replica
from chiscope.capture.settings import CaptureJob, Pass
from chiscope.capture.tokens import DocumentTokenizer, Tokens
from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder
from chiscope.store.folds import write_kept
from chiscope.store.records import Firings, records_table, text_hashes, write_records
from chiscope.store.sets import HeldOutShare


class Tables(NamedTuple):
    records: list[pa.Table]
    """One for each dictionary of the pass."""
    nll: pa.Table


class ShardCapture:
    """Safe to call from several threads, which overlaps one shard's host work with another's."""

    def __init__(self, plan: Pass, replica: Replica) -> None:
        self.plan, self.replica = plan, replica
        self.tokenizer = DocumentTokenizer(plan.model, plan.mode.max_tokens, plan.mode.prepend_bos)
        self._device = threading.Lock()

    def store(self, folder: Folder, job: CaptureJob) -> None:
        columns = ["index", "id", "text", "source", "cluster", "score", "cut_off"]
        texts = folder.read_parquet(job.texts, columns)[: job.documents]
        wanted = (job.nll_share or True) if job.nll else False
        records, nll = self.capture(texts, wanted, only_nll=not any(job.records))
        for name, table, dictionary in zip(
            job.records, records, self.plan.dictionaries, strict=True
        ):
            if name and job.keep:
                write_kept(folder, name, table, job.keep, dictionary.calibration.width)
            elif name:
                write_records(folder, name, table)
        if job.nll:
            folder.write_parquet(job.nll, nll, once=True)

    def capture(
        self, texts: pa.Table, nll: bool | HeldOutShare = False, *, only_nll: bool = False
    ) -> Tables:
        """Records of a table of texts, and the mean NLL of all, none or the held-out ones."""
        tokens, cut = self.tokenizer(texts["text"].to_pylist())
        cut_off = pa.array(texts["cut_off"].to_numpy() | cut, pa.bool_())
        texts = texts.drop_columns(["text", "cut_off"]).append_column("cut_off", cut_off)
        lengths = np.array([len(ids) for ids in tokens])
        if isinstance(nll, HeldOutShare):
            scored = nll.holds(text_hashes(tokens), texts["cluster"]) & (lengths > 1)
        else:
            scored = nll & (lengths > 1)
        rest = ~scored & (lengths > 0) & (not only_nll)
        done = self.run(tokens, {True: np.flatnonzero(scored), False: np.flatnonzero(rest)})
        empty = np.flatnonzero(lengths == 0)
        done.append((empty, Captured([_nothing(len(empty))] * len(self.plan.dictionaries), None)))

        records: list[list[pa.Table]] = [[] for _ in self.plan.dictionaries]
        means = np.zeros(len(texts), np.float32)
        for rows, (firings, per_token) in done:
            documents, own = texts.take(rows), [tokens[row] for row in rows]
            for tables, fired in zip(records, firings, strict=True):
                tables.append(records_table(documents, own, fired))
            if per_token is not None:
                pieces = np.split(per_token, np.cumsum(lengths[rows])[:-1])
                means[rows] = [piece[:-1].mean() for piece in pieces]
        measured = pa.table({"index": texts["index"], "nll": means}).filter(scored)
        return Tables([pa.concat_tables(tables) for tables in records], measured)

    def run(
        self, tokens: Sequence[Tokens], rows_by_nll: dict[bool, np.ndarray]
    ) -> list[tuple[np.ndarray, Captured]]:
        """Each batch's rows and result. Running out of memory halves the batches, for good."""
        while True:
            try:
                with self._device:
                    return list(self._pipeline(tokens, rows_by_nll))
            except torch.OutOfMemoryError:
                if self.replica.batch_tokens <= 1:
                    raise UserError(
                        "One document does not fit the GPU beside the weights. Lower max_tokens, "
                        "or spread the weights with cluster.model_shards and cluster.sae_shards."
                    ) from None
                half = self.replica.batch_tokens // 2
                self.replica.batch_tokens = half if 4 * half >= max(map(len, tokens)) else 1

    def _pipeline(
        self, tokens: Sequence[Tokens], rows_by_nll: dict[bool, np.ndarray]
    ) -> Iterator[tuple[np.ndarray, Captured]]:
        pending: deque[tuple[np.ndarray, Callable[[], Captured]]] = deque()
        budget, layout = self.replica.batch_tokens, self.plan.mode.layout
        for nll, rows in rows_by_nll.items():
            lengths = [len(tokens[row]) for row in rows]
            for members in group(lengths, budget, layout, self.plan.window):
                documents = [tokens[row] for row in rows[members]]
                batch = Batch.of(documents, len(self.tokenizer.prefix), nll)
                pending.append((rows[members], self.replica.start(batch)))
                if len(pending) >= self.replica.in_flight:
                    yield pending[0][0], pending.popleft()[1]()
        yield from ((rows, finish()) for rows, finish in pending)


def _nothing(documents: int) -> Firings:
    """The firings of documents without tokens, which are stored so that they are counted."""
    zeros, counts, values = np.zeros(documents, np.int32), np.empty(0, np.int32), np.empty(0, "f4")
    return Firings(zeros, zeros, counts, counts, counts, values, values, np.empty(0, np.int16))
