"""Decides which documents of a corpus a set gets. A larger sample always contains a smaller one.

Nothing here reads a corpus. Where a decision needs a stream's survey and there is none yet,
`NotSurveyed` names the streams to read, and the caller asks again afterwards.
"""

import math
import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from chiscope.configs.sets import Corpus
from chiscope.store.corpus.listing import CorpusFile
from chiscope.store.corpus.streams import InOrder, Shuffled, Stream, Survey, Visits
from chiscope.store.hashing import digest, uniform

WHOLE_BYTES = 1 << 30
WHOLE_FILES = 1024
"""Up to these limits a corpus is read whole, and its sample is exactly uniform."""

FEW_FILES = 256
STRETCH_BYTES = 64 << 20
"""Of a larger corpus in few files, a stretch of every file is read; more if the sample needs it."""

VISIT_DOCUMENTS = 8
VISIT_BYTES = 4 << 20
"""Of a corpus in many files, a few documents are taken from a stretch of each of some files."""

_TEXT_FILES_PER_STREAM = 512
_VISITS_PER_STREAM = 32
_PILOT_FILES, _PILOT_STREAMS = 8, 16

Answer = TypeVar("Answer")
Surveys = Callable[[Sequence[Stream]], list[Survey]]


class NotSurveyed(Exception):
    def __init__(self, streams: Sequence[Stream]) -> None:
        self.streams = list(streams)


class Piece(NamedTuple):
    """The first documents of a stream."""

    stream: Stream
    documents: int
    survey: Survey


class Sampler:
    def __init__(
        self,
        corpus: Corpus,
        files: list[CorpusFile],
        source: str | None,
        characters: int,
        seed: int,
    ) -> None:
        self.files, self.seed = files, seed
        self._settings: dict[str, Any] = {
            "reading": corpus,
            "source": source,
            "characters": characters,
        }
        self.groups = _groups(files)
        few = len(files) <= (4 if files[0].format == "text" else 1) * WHOLE_FILES
        self.whole = corpus.read_whole or (few and sum(f.size for f in files) <= WHOLE_BYTES)
        self.visits_files = not self.whole and len(files) > FEW_FILES

    def draw(self, documents: int | None, surveys: Surveys) -> list[Piece]:
        """That many documents, or all that there are. None, if the pilot finds none."""
        if documents is None:
            surveyed = zip(self._in_order, surveys(self._in_order), strict=True)
            return [Piece(stream, survey.documents, survey) for stream, survey in surveyed]
        if self.visits_files:
            return self._from_visits(documents, surveys)
        return self._from_every_file(documents, surveys)

    def pilot(self, surveys: Surveys) -> list[Survey]:
        """Surveys that stand for the whole corpus, whatever the size of the sample."""
        if self.visits_files:
            return surveys(list(islice(self._visits(surveys), _PILOT_STREAMS)))
        return surveys([self._shuffled(group, 0) for group in self.groups])

    def peek(self) -> Survey:
        """The first rows, which are quick to read."""
        return InOrder((self.files[0],), **self._settings).peek()

    @cached_property
    def _in_order(self) -> list[InOrder]:
        return [InOrder(group, **self._settings) for group in self.groups]

    def _shuffled(self, group: tuple[CorpusFile, ...], level: int) -> Shuffled:
        """Each further stretch of a file is twice as long, so rereading its start stays cheap."""
        stretch = None
        if not self.whole and group[0].format != "text":
            stretch = (STRETCH_BYTES * (2**level - 1), STRETCH_BYTES * (2 ** (level + 1) - 1))
        return Shuffled(group, **self._settings, seed=self.seed, stretch=stretch)

    def _from_every_file(self, documents: int, surveys: Surveys) -> list[Piece]:
        """Each file gives in proportion to its documents, counted or else estimated."""
        pilot = self.pilot(surveys)
        if not any(survey.documents for survey in pilot):
            return [
                Piece(self._shuffled(g, 0), 0, s) for g, s in zip(self.groups, pilot, strict=True)
            ]
        # Where no row of a stretch passed the filter, one may follow. It is a last resort.
        sizes = np.array([(s.documents or 1e-9 * (s.share < 1)) / s.share for s in pilot])
        offsets = _offsets([group[0].name for group in self.groups], self.seed)
        caps = np.where(sizes > 0, np.inf, 0)
        while True:
            quotas = allocate(documents, sizes, offsets, caps)
            shares = zip(self.groups, quotas.tolist(), strict=True)
            pieces = gather([partial(self._take, *share, surveys) for share in shares])
            taken = np.array([sum(piece.documents for piece in own) for own in pieces])
            if (taken == quotas).all():
                return [piece for own in pieces for piece in own]
            caps = np.where(taken < quotas, taken, caps)

    def _take(self, group: tuple[CorpusFile, ...], left: int, surveys: Surveys) -> list[Piece]:
        pieces: list[Piece] = []
        while not pieces or (left and pieces[-1].survey.share < 1):
            stream = self._shuffled(group, len(pieces))
            (survey,) = surveys([stream])
            pieces.append(Piece(stream, min(left, survey.documents), survey))
            left -= pieces[-1].documents
        return pieces

    def _from_visits(self, documents: int, surveys: Surveys) -> list[Piece]:
        streams = self._visits(surveys)
        pieces: list[Piece] = []
        left = documents
        while left and (left < documents or len(pieces) < _PILOT_STREAMS):
            typical = VISIT_DOCUMENTS * _VISITS_PER_STREAM
            per_stream = (documents - left + typical) / (len(pieces) + 1)
            # Three quarters of the estimate at a time, so that little is read in vain.
            count = math.ceil(0.75 * left / per_stream)
            ahead = list(islice(streams, count if left < documents else min(count, _PILOT_STREAMS)))
            if not ahead:
                break
            for stream, survey in zip(ahead, surveys(ahead), strict=True):
                pieces.append(Piece(stream, min(left, survey.documents), survey))
                left -= pieces[-1].documents
        return pieces

    def _visits(self, surveys: Surveys) -> Iterator[Visits]:
        """All visits to all files, in an order in which every row is equally likely to be early.

        A visit takes the rows in a range of a file's stored bytes. On average a file has given
        the share t of its bytes, and so of its rows, by time t, however long its documents are.
        """
        step = self._bytes_per_visit(surveys)
        sizes = np.array([file.size for file in self.files])
        edges = np.append(0, step * 2 ** np.arange(int(sizes.max() // step).bit_length() + 1))
        edges = np.minimum(edges, sizes[:, None])
        file, level = np.nonzero(np.diff(edges))
        start, stop = edges[file, level], edges[file, level + 1]
        times = (start + (stop - start) * self._turns[file]) / sizes[file]
        keys = self._keys[file] + level.astype(np.uint64)
        ends, ranks = uniform(keys, self.seed, "end of stream"), uniform(keys, self.seed, "rank")
        run: list[int] = []
        order = np.argsort(times, kind="stable")
        for visit in order:
            run.append(visit)
            # A new file shifts the times a little. That changes few streams, because where one
            # ends depends on its last visit alone, and the order within it not on times.
            share = (stop[visit] - start[visit]) / step / _VISITS_PER_STREAM
            if ends[visit] < share or visit == order[-1]:
                run.sort(key=ranks.__getitem__)
                yield Visits(
                    tuple(self.files[i] for i in file[run]),
                    **self._settings,
                    seed=self.seed,
                    visits=tuple(zip(start[run].tolist(), stop[run].tolist(), strict=True)),
                    stretch=VISIT_BYTES,
                )
                run = []

    def _bytes_per_visit(self, surveys: Surveys) -> int:
        """It sets how many files a sample opens. It cannot bias the sample, so a guess will do."""
        files = [self.files[i] for i in np.argsort(self._keys)[:_PILOT_FILES]]
        pilot = [Shuffled((f,), **self._settings, seed=0, stretch=(0, VISIT_BYTES)) for f in files]
        found = surveys(pilot)
        read = sum(file.size * survey.share for file, survey in zip(files, found, strict=True))
        per_document = max(read, 1) / max(sum(survey.documents for survey in found), 1)
        return int(2 ** round(math.log2(np.clip(VISIT_DOCUMENTS * per_document, 1, VISIT_BYTES))))

    @cached_property
    def _keys(self) -> NDArray[np.uint64]:
        return np.array([digest(file.name) for file in self.files], np.uint64)

    @cached_property
    def _turns(self) -> NDArray[np.float64]:
        """A uniform number per file, evenly spaced within each folder, which stratifies by it."""
        folders = defaultdict(list)
        for index in np.argsort(uniform(self._keys, self.seed, "turn")):
            folders[posixpath.dirname(self.files[index].name)].append(index)
        turns = np.empty(len(self.files))
        for members, offset in zip(
            folders.values(), _offsets(list(folders), self.seed), strict=True
        ):
            turns[members] = (np.arange(len(members)) + offset) / len(members)
        return turns


def allocate(
    total: int,
    weights: NDArray[np.float64],
    offsets: NDArray[np.float64] | float = 0.5,
    caps: NDArray[np.float64] | float = np.inf,
) -> NDArray[np.int64]:
    """Whole numbers in proportion to the weights, none of which falls as the total grows."""

    def quotas(rate: float) -> NDArray[np.int64]:
        return np.floor(rate * weights + offsets).clip(max=np.minimum(caps, total)).astype(np.int64)

    low, high = 0.0, (total + 1) / weights[weights > 0].min(initial=np.inf)
    for _ in range(128):
        middle = (low + high) / 2
        low, high = (middle, high) if quotas(middle).sum() < total else (low, middle)
    below, above = quotas(low), quotas(high)
    return np.where(np.cumsum(above - below) <= total - below.sum(), above, below)  # ties, in order


def gather(questions: Sequence[Callable[[], Answer]]) -> list[Answer]:
    """Every answer, or one `NotSurveyed` for all that are open, so that they are read together."""
    answers, unread = [], []
    for question in questions:
        try:
            answers.append(question())
        except NotSurveyed as missing:
            unread += missing.streams
    if unread:
        raise NotSurveyed(unread)
    return answers


def _offsets(names: list[str], seed: int) -> NDArray[np.float64]:
    return uniform(np.array([digest(name) for name in names], np.uint64), seed, "offset")


def _groups(files: list[CorpusFile]) -> list[tuple[CorpusFile, ...]]:
    """A file of rows is alone. Text files go together, in groups that a new file rarely shifts."""
    groups: list[list[CorpusFile]] = []
    for previous, file in zip([None, *files], files, strict=False):
        joins = previous and previous.format == file.format == "text"
        if not joins or digest(file.name) % _TEXT_FILES_PER_STREAM == 0:
            groups.append([])
        groups[-1].append(file)
    return [tuple(group) for group in groups]
