import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chiscope.store.corpus.sampling import allocate
from tests.drawing import Drawing, force_regime, write

seeded = settings(derandomize=True, deadline=None, database=None)
PARTS = st.lists(
    st.tuples(
        st.just(0) | st.floats(1e-9, 1e12),
        st.floats(0, 1, exclude_max=True),
        st.just(np.inf) | st.integers(0, 1000),
    ),
    min_size=1,
    max_size=8,
)
FILES = st.lists(st.lists(st.sampled_from([1, 300, 9000, 40_000]), max_size=12), max_size=5)


@seeded
@given(PARTS, st.integers(0, 3000), st.integers(1, 50))
def test_quotas_sum_to_the_total_respect_caps_and_never_fall(parts, total, more):
    weights, offsets, caps = np.array(parts, float).T
    quotas = allocate(total, weights, offsets, caps)
    assert quotas.sum() == min(total, caps[weights > 0].sum())
    assert (quotas <= np.where(weights > 0, caps, 0)).all()
    assert (quotas <= allocate(total + more, weights, offsets, caps)).all()


@seeded
@given(st.lists(st.floats(1e-6, 1e6), min_size=1, max_size=8), st.integers(1, 10**9))
def test_quotas_follow_the_weights(weights, total):
    shares = np.array(weights) / sum(weights)
    errors = allocate(total, np.array(weights)) - total * shares
    assert (abs(errors) <= 0.501 + shares * len(weights) / 2).all()


@pytest.mark.parametrize("regime", ["whole", "stretches", "visits"])
@settings(seeded, max_examples=30)
@given(FILES, st.integers(0, 100), st.integers(1, 40), st.integers(1, 40), st.integers(1, 9))
def test_a_sample_is_distinct_rows_of_the_corpus_within_any_larger_one(
    regime, files, seed, count, more, shard_size
):
    texts = {}
    with tempfile.TemporaryDirectory() as root, pytest.MonkeyPatch.context() as monkeypatch:
        for number, lengths in enumerate([[1], *files]):
            own = {f"{number}:{row}": "a" * length for row, length in enumerate(lengths)}
            rows = [{"id": name, "text": text} for name, text in own.items()]
            write(Path(root, str(number % 2), f"{number}.jsonl"), rows)
            texts |= own
        force_regime(monkeypatch, regime)
        smaller = Drawing(shard_size)(root, documents=count, seed=seed)
        larger = Drawing()(root, documents=count + more, seed=seed)
    assert len(smaller) == min(count, len(texts))
    assert len(larger) == len({d.id for d in larger}) == min(count + more, len(texts))
    assert {(d.id, d.text) for d in smaller} <= {(d.id, d.text) for d in larger} <= texts.items()


def test_every_row_is_as_likely_to_be_drawn(tmp_path, regime):
    """Files of many short rows, of a few long ones, and between."""
    for number, (rows, length) in enumerate([(30, 10), (5, 1000), (16, 100), (49, 100)] * 10):
        write(tmp_path / f"{number}.jsonl", ["a" * length] * rows)
    samples = [Drawing()(tmp_path, documents=400, seed=seed) for seed in range(10)]
    lengths = Counter(len(document.text) for sample in samples for document in sample)
    assert lengths[10] / 4000 == pytest.approx(0.3, abs=0.04)
    assert lengths[1000] / 4000 == pytest.approx(0.05, abs=0.01)
