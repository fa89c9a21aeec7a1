"""Draws a corpus set as a run does, but in this process, and writes corpus files to draw from."""

import bz2
import gzip
import json
import lzma
import resource
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
from pydantic import TypeAdapter
from tokenizers import Tokenizer, models, pre_tokenizers

from chiscope.configs.sets import AnySet
from chiscope.store.corpus import arrow_rows, chunks, formats, inflation, json_rows, sampling
from chiscope.store.corpus.sampling import NotSurveyed
from chiscope.store.corpus.sets import CorpusDraw
from chiscope.store.corpus.streams import Shuffled
from chiscope.store.shards import StoredShards
from chiscope.store.texts import TEXTS, Document

CHARACTERS = 1 << 16
_COMPRESSORS = {
    ".gz": lambda content: gzip.compress(content, 1),
    ".bz2": bz2.compress,
    ".xz": lambda content: lzma.compress(content, preset=0),
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
    ".zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def word_tokenizer():
    """One token to a word."""
    tokenizer = Tokenizer(models.WordLevel({"?": 0}, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return tokenizer


class _Tables(dict):
    """Stands in for a run folder, whose thousands of tiny files would take most of the time."""

    def names(self, folder):
        return [name for name in self if name.startswith(folder)]

    def write_parquet(self, name, table, once):
        self.setdefault(name, table)

    def write_json(self, name, value):
        pass


class Drawing:
    """A later draw reuses what an earlier one stored."""

    def __init__(self, shard_size=4096):
        self.folder, self.shard_size = _Tables(), shard_size
        self.surveys, self.pieces, self.notes, self.shards = {}, [], [], []

    def __call__(self, files=None, *, name="web", seed=0, **settings):
        if files is not None:
            settings["files"] = files if isinstance(files, list) else str(files)
        corpus = CorpusDraw(name, TypeAdapter(AnySet).validate_python(settings), CHARACTERS, seed)
        corpus.peek()
        self.pieces = self._survey(corpus)
        self.notes, self.shards = list(corpus.notes(self.pieces)), []
        stored = StoredShards(self.folder.names(TEXTS))
        return [document for piece in self.pieces for document in self._documents(piece, stored)]

    def _survey(self, corpus):
        while True:
            try:
                return corpus.pieces(self._surveyed, word_tokenizer)
            except NotSurveyed as missing:
                for stream in missing.streams:
                    self.surveys[stream.name] = stream.survey(self.folder, self.shard_size)

    def _surveyed(self, streams):
        if missing := [stream for stream in streams if stream.name not in self.surveys]:
            raise NotSurveyed(missing)
        return [self.surveys[stream.name] for stream in streams]

    def _documents(self, piece, stored):
        shards = stored.cover(piece.stream.name, piece.documents, self.shard_size)
        self.shards += shards
        if unread := [shard for shard in shards if shard not in stored]:
            assert isinstance(piece.stream, Shuffled)
            piece.stream.store(self.folder, unread, piece.survey.documents)
        tables = [self.folder[shard.file(TEXTS)].select(Document._fields) for shard in shards]
        return [Document(**row) for table in tables for row in table.to_pylist()][: piece.documents]


def draw(files=None, **settings):
    return Drawing()(files, **settings)


def texts_of(files=None, **settings):
    return [document.text for document in draw(files, **settings)]


def json_lines(rows):
    """A row that is a string stands for one with that text."""
    rows = ({"text": row} if isinstance(row, str) else row for row in rows)
    return "".join(json.dumps(row) + "\n" for row in rows)


def write(path, content):
    """Writes bytes, text or rows, compressed as the name says."""
    content = content if isinstance(content, str | bytes) else json_lines(content)
    content = content.encode() if isinstance(content, str) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(_COMPRESSORS.get(path.suffix, bytes)(content))
    return path


def capped(code, *arguments):
    """What Python code prints, when run with at most 2 GiB of data and 20 seconds of CPU time."""

    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        resource.setrlimit(resource.RLIMIT_CPU, (20, 20))

    command = [sys.executable, "-c", code, *map(str, arguments)]
    root = Path(__file__).parents[1]
    done = subprocess.run(command, cwd=root, preexec_fn=cap, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return done.stdout.splitlines()


def force_regime(monkeypatch, regime):
    """Lowers the thresholds, so that a corpus of kilobytes is sampled as one of terabytes is."""
    for module in (chunks, formats, json_rows, arrow_rows):
        monkeypatch.setattr(module, "CHUNK_BYTES", 1 << 13)
    monkeypatch.setattr(inflation, "MAX_ROW_BYTES", 1 << 20)
    if regime != "whole":
        monkeypatch.setattr(sampling, "WHOLE_BYTES", 0)
        monkeypatch.setattr(sampling, "STRETCH_BYTES", 1 << 15)
        monkeypatch.setattr(sampling, "VISIT_BYTES", 1 << 15)
        monkeypatch.setattr(sampling, "FEW_FILES", 0 if regime == "visits" else 10**6)
