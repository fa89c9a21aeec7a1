"""χ of samples from a corpus that punishes a careless draw. Words stand for concepts."""

import numpy as np
import pytest

from chiscope.analysis.shifts import moments_of, shifts_of
from chiscope.analysis.units import NO_CLUSTER, Units
from chiscope.store.hashing import digest
from tests.drawing import draw, write

WORDS, TOPICS, FILES = 300, 6, 420


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each file has one topic, and a slant of its own. Topics differ in length and in repeats."""
    root, generator = tmp_path_factory.mktemp("topics"), np.random.default_rng(0)
    topics = generator.dirichlet(np.full(WORDS, 0.3), TOPICS)
    for number in range(FILES):
        topic = number % TOPICS
        slant = generator.dirichlet(100 * topics[topic] + 0.01)
        lengths = (
            generator.lognormal(2 + topic / 2, 0.7, generator.integers(10, 60)).astype(int) + 1
        )
        words = np.split(generator.choice(WORDS, lengths.sum(), p=slant), lengths.cumsum()[:-1])
        texts = [" ".join(map(str, own)) for own in words]
        write(root / f"topic-{topic}" / f"{number}.jsonl.zst", texts + texts[:4] * 3 * (topic % 3))
    return root


@pytest.fixture(scope="module")
def everything(corpus):
    return moments(draw(corpus))


def moments(documents):
    counts = [np.bincount(np.array(d.text.split(), int), minlength=WORDS) for d in documents]
    s = np.array(counts) / np.sum(counts, axis=1, keepdims=True)
    keys = [
        (digest(d.text), digest(d.cluster) if d.cluster else NO_CLUSTER, digest(d.id))
        for d in documents
    ]
    units = Units(*np.array(keys, np.uint64).T, seed=0)
    sums = np.zeros((units.count, WORDS))
    np.add.at(sums, units.of_document, s)
    return moments_of(sums, np.count_nonzero(s, axis=0).astype(float))


def covered(shifts):
    return np.mean((shifts.low <= 0) & (shifts.high >= 0))


def test_samples_match_the_corpus_and_each_other(corpus, everything, regime):
    samples = [moments(draw(corpus, documents=1500, seed=seed)) for seed in range(3)]
    for sample, other in zip(samples, [*samples[1:], samples[0]], strict=True):
        assert covered(shifts_of(sample, everything)) >= 0.93
        q = shifts_of(sample, other).q
        assert np.isfinite(q).sum() > 250
        assert not (q < 0.05).any()


def test_a_careless_sample_would_be_caught(corpus, everything):
    tops = [d for d in draw(corpus) if int(d.id.rpartition("-")[2]) <= 30 and d.source < "topic-3"]
    shifts = shifts_of(moments(tops[::4]), everything)
    assert covered(shifts) < 0.7
    assert (shifts.q < 0.05).sum() > 50
