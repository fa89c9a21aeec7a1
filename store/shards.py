"""The unit of work: a range of a stream of documents.

A stream is a fixed sequence: a set's rollouts by index, or the documents of a few corpus files in
the order in which they are drawn. Its name is the fingerprint of what decides that sequence. So a
shard's name says what it holds, and a retry, a resume and a rerun are the same thing.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True, order=True)
class Shard:
    """The documents of a stream whose index is in [start, stop)."""

    stream: str
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start

    def file(self, folder: str) -> str:
        return f"{folder}/{self.stream}/{self.start:09d}-{self.stop:09d}.parquet"

    @classmethod
    def of_file(cls, name: str) -> Self:
        *_, stream, span = name.removesuffix(".parquet").split("/")
        start, stop = span.split("-")
        return cls(stream, int(start), int(stop))


class StoredShards:
    """The shards among some file names."""

    def __init__(self, names: Iterable[str]) -> None:
        self._shards = {Shard.of_file(name) for name in names if name.endswith(".parquet")}
        self._stops = {(shard.stream, shard.start): shard.stop for shard in sorted(self._shards)}

    def __contains__(self, shard: Shard) -> bool:
        return shard in self._shards

    def next(self, stream: str, start: int, size: int) -> Shard:
        """The stored shard that begins at `start`, or else one up to a multiple of `size`."""
        return Shard(stream, start, self._stops.get((stream, start), start - start % size + size))

    def cover(self, stream: str, count: int, size: int) -> list[Shard]:
        """Disjoint shards that hold a stream's first `count` documents: stored ones if possible.

        The last may hold more, if it was stored for a larger count.
        """
        shards, start = [], 0
        while start < count:
            shard = self.next(stream, start, size)
            shards.append(shard if shard in self else Shard(stream, start, min(shard.stop, count)))
            start = shard.stop
        return shards
