"""Which text shards a job's corpora give, and which of them are still to be read."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

from tokenizers import Tokenizer

from chiscope.store.corpus.sampling import NotSurveyed, Piece, gather
from chiscope.store.corpus.sets import CorpusDraw
from chiscope.store.corpus.streams import SURVEYS, Stream, Survey
from chiscope.store.folder import Folder
from chiscope.store.shards import Shard, StoredShards
from chiscope.store.texts import TEXTS


class Slice(NamedTuple):
    """A shard's documents up to `stop`."""

    shard: Shard
    stop: int

    @property
    def documents(self) -> int:
        return min(self.shard.stop, self.stop) - self.shard.start


class Corpora:
    """Answers hold for storage as of the last `refresh`, and raise `NotSurveyed` until read."""

    def __init__(
        self,
        folder: Folder,
        draws: Mapping[str, CorpusDraw],
        shard_size: Callable[[], int],
        tokenizer: Callable[[], Tokenizer],
    ) -> None:
        """The tokenizer weighs a mix's sources. It and the size are asked for only when needed."""
        self.folder, self.draws, self.shard_size = folder, draws, shard_size
        self.pieces = cache(lambda name: draws[name].pieces(self._read_surveys, tokenizer))
        self._surveys: dict[str, Survey] = {}

    def refresh(self) -> dict[str, int]:
        """Lists surveys before texts, since another driver may be adding to both."""
        self.stored = self.folder.sizes(SURVEYS) | self.folder.sizes(TEXTS)
        self.texts = StoredShards(name for name in self.stored if name.startswith(TEXTS))
        return self.stored

    def unsurveyed(self) -> list[Stream]:
        """Streams to read before the draws are known. There may be more afterwards."""
        try:
            gather([partial(self.pieces, name) for name in self.draws])
        except NotSurveyed as missing:
            return list({stream.name: stream for stream in missing.streams}.values())
        return []

    def unread(self) -> list[tuple[Piece, list[Shard]]]:
        """Text shards that are not stored."""
        missing = {}
        for piece in (piece for name in self.draws for piece in self.pieces(name)):
            if shards := [shard for shard in self._cover(piece) if shard not in self.texts]:
                missing[piece.stream.name] = piece, shards
        return list(missing.values())

    def slices(self, name: str) -> list[Slice]:
        return [Slice(s, each.documents) for each in self.pieces(name) for s in self._cover(each)]

    def notes(self) -> list[str]:
        """What a user should know about the draws."""
        draws = self.draws.items()
        return [f"{name}: {note}" for name, draw in draws for note in draw.notes(self.pieces(name))]

    def _cover(self, piece: Piece) -> list[Shard]:
        return self.texts.cover(piece.stream.name, piece.documents, self.shard_size())

    def _read_surveys(self, streams: Sequence[Stream]) -> list[Survey]:
        if missing := [stream for stream in streams if stream.survey_file not in self.stored]:
            raise NotSurveyed(missing)
        if new := list({stream.survey_file for stream in streams} - self._surveys.keys()):
            with ThreadPoolExecutor(1 if self.folder.is_local else 32) as threads:
                found = threads.map(self.folder.read_json, new)
                self._surveys |= {
                    name: Survey(**each) for name, each in zip(new, found, strict=True)
                }
        return [self._surveys[stream.survey_file] for stream in streams]
