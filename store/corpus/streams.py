"""The streams of a corpus: fixed sequences of its documents, which one task each can read."""

import posixpath
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from itertools import islice
from typing import ClassVar

import numpy as np

from chiscope.configs.sets import Conversations, Reading
from chiscope.store.corpus.chunks import Chunk
from chiscope.store.corpus.fields import RowReader
from chiscope.store.corpus.formats import read_chunks
from chiscope.store.corpus.listing import CorpusFile
from chiscope.store.folder import Folder
from chiscope.store.hashing import digest, fingerprint, uniform
from chiscope.store.shards import Shard, StoredShards
from chiscope.store.texts import TEXTS, Document, write_texts

SURVEYS = "surveys"
_EXCERPTS, _EXCERPT_CHARACTERS = 64, 1000
_PEEK_CHUNKS = 4


@dataclass
class Survey:
    """What one pass over a stream found. It is stored last, so it also marks the pass as done."""

    documents: int = 0
    filtered: int = 0
    """Rows that `where` or `where_not` dropped."""
    characters: int = 0
    share: float = 1.0
    """How much of the file was read, by the end of this stream."""
    top_only: bool = False
    """Whether a file was left unfinished that can only be read from its top."""
    excerpts: list[str] = field(default_factory=list)
    """A little of the text, to estimate tokens per character."""
    refused: dict[str, int] = field(default_factory=dict)
    """The commonest reasons for which rows were dropped."""
    seen: list[str] = field(default_factory=list)
    missing: dict[str, str] = field(default_factory=dict)
    """Which of the study's fields some file had, and which some file lacked, in a sentence."""

    def add(self, document: Document, characters: int) -> None:
        self.documents += 1
        self.characters += characters
        slot = hash((self.documents,)) % self.documents  # a reservoir, seeded by the count
        if len(self.excerpts) < _EXCERPTS:
            self.excerpts.append(document.text[:_EXCERPT_CHARACTERS])
        elif slot < _EXCERPTS:
            self.excerpts[slot] = document.text[:_EXCERPT_CHARACTERS]


@dataclass(frozen=True)
class Stream(ABC):
    files: tuple[CorpusFile, ...]
    reading: Reading
    source: str | None
    """The name of the mix's source. Otherwise a document's source is its first folder."""
    characters: int
    """Where texts are cut: far past the last token that capture reads."""

    writes_when_surveyed: ClassVar[bool] = True

    @cached_property
    def name(self) -> str:
        settings = {key: getattr(self, key) for key in self.__dataclass_fields__}
        reading = self.reading.model_dump(mode="json", include=set(Reading.model_fields))
        reading |= {"turns": True} if isinstance(self.reading, Conversations) else {}
        return fingerprint(type(self).__name__, settings | {"reading": reading})

    @property
    def survey_file(self) -> str:
        return f"{SURVEYS}/{self.name}.json"

    @abstractmethod
    def scan(self, survey: Survey) -> Iterator[tuple[Document, int]]:
        """Each document with its whole length. Notes what else it meets in the survey."""

    def survey(self, folder: Folder, shard_size: int) -> Survey:
        """Reads the stream through, and stores its shards if their content is known by then."""
        survey, waiting = Survey(), []
        stored = StoredShards(folder.names(f"{TEXTS}/{self.name}"))
        stop = stored.next(self.name, 0, shard_size).stop
        for document, characters in self.scan(survey):
            survey.add(document, characters)
            if self.writes_when_surveyed:
                waiting.append(document)
                if survey.documents == stop:
                    write_texts(folder, Shard(self.name, stop - len(waiting), stop), waiting)
                    waiting, stop = [], stored.next(self.name, stop, shard_size).stop
        if waiting:
            stop = survey.documents
            write_texts(folder, Shard(self.name, stop - len(waiting), stop), waiting)
        if isinstance(self, InOrder):  # never part of a mix
            survey.excerpts = []
        folder.write_json(self.survey_file, asdict(survey))
        return survey

    def _reader(self, file: CorpusFile) -> RowReader:
        top, slash, _ = file.name.partition("::")[0].partition("/")
        return RowReader(
            file, self.reading, self.source or (top if slash else None), self.characters
        )

    def _chunks(self, reader: RowReader, scatter: int | None = None) -> Iterator[Chunk]:
        return read_chunks(reader.file, reader.fields, self.characters, scatter)

    def _documents(
        self, reader: RowReader, chunks: Iterable[Chunk], survey: Survey
    ) -> Iterator[tuple[Document, int]]:
        for chunk in chunks:
            for raw, place in zip(chunk.rows, chunk.places, strict=True):
                if not (read := reader.read(raw, chunk.unit, place)):
                    survey.filtered += 1
                elif reader.file.format == "text" and read[0].cut_off:  # only its start was read
                    yield read[0], max(read[1], chunk.size)
                else:
                    yield read
        reader.check()
        survey.missing |= reader.missing()
        survey.seen = sorted(reader.seen().union(survey.seen))
        survey.refused = dict((Counter(survey.refused) + reader.refused).most_common(8))


@dataclass(frozen=True)
class InOrder(Stream):
    """Every document, as the files have them."""

    def scan(self, survey: Survey) -> Iterator[tuple[Document, int]]:
        for reader in map(self._reader, self.files):
            yield from self._documents(reader, self._chunks(reader), survey)

    def peek(self) -> Survey:
        """A survey of the first file's first rows."""
        reader, survey = self._reader(self.files[0]), Survey()
        for document in self._documents(reader, islice(self._chunks(reader), _PEEK_CHUNKS), survey):
            survey.add(*document)
        return survey


@dataclass(frozen=True)
class Shuffled(Stream):
    """The documents of whole files, or of a stretch of one, in a seeded random order."""

    seed: int
    stretch: tuple[int, int] | None = None
    """The chunks that begin in this range of inflated bytes."""

    writes_when_surveyed = False

    def scan(self, survey: Survey) -> Iterator[tuple[Document, int]]:
        for reader in map(self._reader, self.files):
            yield from self._documents(reader, self._stretch(reader, survey), survey)

    def store(self, folder: Folder, shards: Sequence[Shard], documents: int) -> None:
        """Stores some shards of a stream that was found to have this many documents."""
        keys = np.arange(documents, dtype=np.uint64)
        order = np.argsort(uniform(keys, self.seed, self.files[0].name))
        wanted = {int(ordinal) for shard in shards for ordinal in order[shard.start : shard.stop]}
        found = dict(self._pick(wanted))
        for shard in shards:
            write_texts(folder, shard, [found[i] for i in order[shard.start : shard.stop]])

    def _pick(self, wanted: set[int]) -> Iterator[tuple[int, Document]]:
        ordinal, last = 0, max(wanted)
        for reader in map(self._reader, self.files):
            for chunk in self._stretch(reader, Survey()):
                for row, place in enumerate(chunk.places):
                    if reader.filters or ordinal in wanted:  # other rows are only counted
                        if not (read := reader.read(chunk.rows[row], chunk.unit, place)):
                            continue
                        if ordinal in wanted:
                            yield ordinal, read[0]
                    ordinal += 1
                if ordinal > last:
                    return

    def _stretch(self, reader: RowReader, survey: Survey) -> Iterator[Chunk]:
        if not self.stretch:
            yield from self._chunks(reader)
            return
        (start, stop), offset, consumed = self.stretch, 0, 0.0
        for chunk in self._chunks(reader, digest(self.seed, reader.file.name)):
            if offset >= stop:
                survey.share = min(consumed / reader.file.size, 1 - 1e-9)
                survey.top_only = not chunk.scattered
                return
            if offset >= start:
                yield chunk
            offset, consumed = offset + chunk.size, chunk.consumed


@dataclass(frozen=True)
class Visits(Stream):
    """A few documents from each of many files. A file's documents are one cluster."""

    seed: int
    visits: tuple[tuple[int, int], ...]
    """Every row has a random position among its file's stored bytes. A visit takes a range."""
    stretch: int
    """Rows are spread at random within stretches of this many inflated bytes."""

    def scan(self, survey: Survey) -> Iterator[tuple[Document, int]]:
        for reader, visit in zip(map(self._reader, self.files), self.visits, strict=True):
            by_file = not self.reading.cluster_by and reader.file.format != "text"
            cluster = posixpath.join(self.source or "", reader.file.name)
            chunks = self._visited(reader, *visit, survey)
            for document, characters in self._documents(reader, chunks, survey):
                yield document._replace(cluster=cluster) if by_file else document, characters

    def _visited(self, reader: RowReader, low: int, high: int, survey: Survey) -> Iterator[Chunk]:
        seed, size = digest(self.seed, reader.file.name), reader.file.size
        chunks = self._chunks(reader, seed)
        start, following = 0.0, next(chunks, None)
        while following and start < high:
            stretch: list[Chunk] = []
            while following and sum(chunk.size for chunk in stretch) < self.stretch:
                stretch.append(following)
                following = next(chunks, None)
            stop = min(stretch[-1].consumed, size - 1) if following else size
            for chunk in stretch:
                if reader.file.format != "text":
                    reader.look_through(chunk)
                spots = uniform(np.array(chunk.places, np.uint64), seed, "position")
                where = start + (stop - start) * spots
                taken = np.flatnonzero((where >= low) & (where < high)).tolist()
                yield chunk._replace(
                    rows=[chunk.rows[i] for i in taken], places=[chunk.places[i] for i in taken]
                )
            start = stop
        survey.top_only |= following is not None and not following.scattered
