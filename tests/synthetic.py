"""Synthetic records with a known truth: sparse, bursty and heavy-tailed, as real ones are."""

from dataclasses import dataclass, field, fields, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer, decoders, models

from chiscope.analysis.study import analyse
from chiscope.configs.study import HELD_OUT, Study
from chiscope.store.dictionaries import StoredDictionary, write_directions
from chiscope.store.folder import Folder
from chiscope.store.records import Firings, records_table, write_records
from chiscope.store.sets import HeldOutShare, Part, StoredSet
from chiscope.store.shards import Shard
from chiscope.store.texts import TEXTS, Document, texts_table, write_texts

WORDS = [" the", " Paris", "ing", ",", "7", "\n", "{", "язык", *(f" w{i}" for i in range(992))]


@dataclass
class Sample:
    """Documents. `means` is [document, window, concept]."""

    means: np.ndarray
    window_tokens: np.ndarray
    tokens: list
    nll: np.ndarray
    labels: list = field(default_factory=list)
    """Per document: its `source`, `cluster` and `score`."""

    def __len__(self):
        return len(self.means)

    def __getitem__(self, rows):
        rows = np.arange(len(self))[rows]
        columns = (getattr(self, each.name) for each in fields(self))
        return Sample(*([c[i] for i in rows] if isinstance(c, list) else c[rows] for c in columns))

    @property
    def s(self):
        """s(c, d)."""
        shares = self.window_tokens / np.maximum(self.window_tokens.sum(1, keepdims=True), 1)
        return np.einsum("dw,dwc->dc", shares.astype(np.float32), self.means)


class Population:
    """Each document has a topic, which scales every concept's rate, and bursts of its own."""

    def __init__(self, width, l0=8, window=64, windows=2, seed=0):
        random = np.random.default_rng([seed, 1])
        rates = np.exp(1.5 * random.standard_normal(width))
        self.rates = rates * l0 / rates.sum()
        self.topics = np.exp(0.8 * random.standard_normal((24, width), np.float32) - 0.32)
        self.width, self.window, self.windows = width, window, windows

    def draw(self, count, seed, *, factors=1.0, length=0.6, topics=None):
        """`factors` multiplies the rates. `length` is the median, as a share of the longest."""
        random, longest = np.random.default_rng([seed, 2]), self.window * self.windows
        lengths = np.clip(length * longest * random.lognormal(0, 0.7, count), 16, longest)
        starts = self.window * np.arange(self.windows)
        counted = np.clip(lengths.astype(np.int32)[:, None] - starts, 0, self.window)
        topics = random.integers(len(self.topics), size=count) if topics is None else topics
        bursts = random.standard_gamma(0.4, (count, self.width), np.float32) / 0.4
        rates = bursts * self.topics[topics] * (self.rates * factors).astype(np.float32)
        means = random.poisson(rates[:, None] * counted[:, :, None]).astype(np.float32)
        means /= np.maximum(counted, 1)[:, :, None]
        means[means > 0] *= random.lognormal(0, 0.8, np.count_nonzero(means))
        # Ten bits of mantissa, as records keep, so that a test knows exactly what is stored.
        means = (means.view(np.uint32) >> 13 << 13).view(np.float32)
        tokens = [random.integers(len(WORDS), size=n, dtype=np.int32) for n in counted.sum(1)]
        nll = random.normal(3, 0.4, count).astype(np.float32)
        return Sample(means, counted.astype(np.int32), tokens, nll, [{} for _ in tokens])


def firings_in(sample):
    """A concept's peak is as high as its mean, and at its id modulo the window's tokens."""
    reached = sample.window_tokens > 0
    means, counted = sample.means[reached], sample.window_tokens[reached]
    window, concept = np.nonzero(means)
    values = means[window, concept]
    return Firings(
        windows=reached.sum(1, dtype=np.int32),
        sinks=np.zeros(len(sample), np.int32),
        window_tokens=counted,
        window_entries=np.count_nonzero(means, axis=1).astype(np.int32),
        concept=concept.astype(np.int32),
        mean=values,
        peak=values,
        position=(concept % counted[window]).astype(np.int16),
    )


def store_part(folder, shard, sample, firings=None):
    """Given `firings`, as a benchmark does, it spares itself the texts."""
    words = (
        [""] * len(sample) if firings else ["".join(WORDS[t] for t in ids) for ids in sample.tokens]
    )
    documents = [
        Document(f"{shard.stream}-{shard.start + i}", text, **labels)
        for i, (text, labels) in enumerate(zip(words, sample.labels, strict=True))
    ]
    texts = texts_table(documents, shard.start)
    part = Part(shard.file(TEXTS), shard.file("records"), shard.file("nll"), shard.stop)
    write_texts(folder, shard, documents)
    records = records_table(texts, sample.tokens, firings or firings_in(sample))
    write_records(folder, part.records, records)
    folder.write_parquet(part.nll, pa.table({"index": texts["index"], "nll": sample.nll}))
    return part


def store_set(folder, name, sample, shard_size):
    starts = range(0, len(sample), shard_size)
    shards = [Shard(name, start, min(start + shard_size, len(sample))) for start in starts]
    return tuple(store_part(folder, each, sample[each.start : each.stop]) for each in shards)


def study_of(output, names, rollouts=(), **settings):
    sets = {n: {"model": n, "documents": 1} if n in rollouts else {"files": n} for n in names}
    return Study.model_validate({"output": str(output), "sae": "sae", "sets": sets} | settings)


def dictionary_of(study, parts, population, model_width=16):
    """Decoder directions are alike within each run of 32 concepts."""
    folder, random = Folder(study.output), np.random.default_rng(0)
    centres = random.standard_normal((-(-population.width // 32), model_width), np.float32)
    directions = np.repeat(centres, 32, axis=0)[: population.width]
    directions += 0.05 * random.standard_normal(directions.shape, np.float32)
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    write_directions(folder, "dictionaries/sae.safetensors", directions.astype(np.float16))
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, " the"))
    tokenizer.decoder = decoders.Fuse()
    folder.write("dictionaries/tokenizer.json", tokenizer.to_str().encode())
    sets = {}
    for name, own in parts.items():
        kind = "rollouts" if hasattr(study.sets[name], "model") else "corpus"
        sets[name] = StoredSet(name, kind, own, study.min_tokens)
        if name == study.reference and isinstance(study.held_out, float):
            sets[name] = replace(sets[name], split=HeldOutShare(study.held_out, study.seed))
            sets[HELD_OUT] = replace(sets[name], name=HELD_OUT, is_held_out_share=True)
    files = ("dictionaries/tokenizer.json", "dictionaries/sae.safetensors")
    longest = population.window * population.windows
    return StoredDictionary("sae", population.width, longest, population.window, *files, sets)


def stored_study(output, population, samples, shard_size=200, **settings):
    """The arguments of `analyse`."""
    study, folder = study_of(output, samples, **settings), Folder(output)
    parts = {name: store_set(folder, name, each, shard_size) for name, each in samples.items()}
    return folder, study, dictionary_of(study, parts, population)


class Results:
    """The tables of a synthetic study, by filtered column."""

    def __init__(self, *arguments, **settings):
        self.tables = analyse(*stored_study(*arguments, **settings))

    def __call__(self, table, **equal):
        rows = self.tables[table]
        for name, value in equal.items():
            rows = rows.filter(pc.field(name) == value)
        return {name: rows[name].to_numpy() for name in rows.column_names}

    def row(self, table, **equal):
        return {name: values.item() for name, values in self(table, **equal).items()}
