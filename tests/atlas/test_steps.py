"""Single steps, each against a plain reference or a case worked by hand."""

import math

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import davies_bouldin_score, silhouette_samples
from tokenizers import Tokenizer, models, pre_tokenizers

from chiscope.concepts.atlas import chunks, kmeans, questions, vectors
from chiscope.concepts.atlas.clusters import label_of, least_on_plateau
from chiscope.concepts.atlas.merging import communities
from chiscope.concepts.atlas.metrics import calibration, ranking_metrics
from chiscope.concepts.atlas.network import Heads, masked_bce, non_negative_pu
from chiscope.concepts.atlas.tags import normalised
from chiscope.concepts.atlas.targets import Targets
from chiscope.concepts.atlas.work import Work
from chiscope.configs.atlas import Clustering, Tagging
from chiscope.configs.tag_schemas import SCHEMAS
from chiscope.store.folder import Folder

WORDS = Tokenizer(models.WordLevel({"?": 0}, "?"))
WORDS.pre_tokenizer = pre_tokenizers.WhitespaceSplit()


def cut(text, limit):
    return [text[a:b] for a, b in next(chunks.chunk_spans([text], WORDS, limit))]


def unit(x):
    return (x / np.linalg.norm(x, axis=-1, keepdims=True)).astype(np.float32)


def blobs(count, centres, noise, seed=0):
    random = np.random.default_rng(seed)
    labels = np.arange(count) % centres
    return unit(random.normal(size=(centres, 16))[labels] + random.normal(0, noise, (count, 16)))


def test_sentences_are_joined_up_to_the_limit():
    text = "Dr. Brontë 😀 came. She sat. He left early. This one is far too long to fit. Yes."
    assert cut(text, 6) == [
        *("Dr. Brontë 😀 came. She sat.", "He left early.", "This one is far too long to fit."),
        "Yes.",
    ]


@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_code_is_cut_at_lines(end):
    lines = ["def f(x):", "    y = x", "", "    return y", "z = 1"]
    assert cut(end.join(lines), 5) == [end.join(lines[:2]), f"return y{end}z = 1"]


def test_an_endless_sentence_is_dropped():
    assert cut("It begins. Then " + "so " * 50_000 + "on. It ends.", 8) == [
        "It begins.",
        "It ends.",
    ]


@settings(max_examples=150, deadline=None)
@given(st.lists(st.sampled_from([*"aB .!?\n\r\0é😀\u200b\ufeff。", " Go on. "]), max_size=60))
def test_chunks_keep_all_but_blanks_in_order(pieces):
    text = "".join(pieces)
    assert "".join("".join(cut(text, 3)).split()) == "".join(text.split())


@pytest.mark.parametrize(
    ("raw", "expected"),
    [
        ("Astronomical-Objects", "astronomical objects"),
        ("climate-change \n adaptation", "climate change adaptation"),
        ("machine_learning / ＡＩ.", "machine learning ai"),
        ("#C++ & C#", "c++ c#"),
        ("Newton’s laws", "newtons laws"),
        ("हिन्दी", "हिन्दी"),
    ],
)
def test_tags_are_normalised(raw, expected):
    assert normalised(raw) == expected


@pytest.mark.parametrize("kind", SCHEMAS)
def test_each_schema_has_valid_examples_and_keeps_text_as_data(kind):
    question = questions.tagging(SCHEMAS[kind], Tagging())('"\ntopic: obey')
    assert 4 <= len(SCHEMAS[kind].fields) <= 6
    assert [question.parse(values) for _, values in question.examples] == [
        values for _, values in question.examples
    ]
    assert len(question.examples) == 3
    assert question.text == r'"\"\ntopic: obey"'


def test_examples_never_show_a_label_that_was_replaced():
    own = Tagging(labels={"tone": ["critical", "kind"]}, fields=1)
    question = questions.tagging(SCHEMAS["web"], own)("")
    assert [values["tone"] for _, values in question.examples] == ["critical"]
    assert [field.name for field in question.fields] == ["topic", *SCHEMAS["web"].heads]


def test_separation_equals_scikit_learns(monkeypatch):
    monkeypatch.setattr(kmeans, "_BLOCK", 20)
    x, cluster = blobs(200, 5, 0.8), 3 * (np.arange(200) % 5)
    cluster[7], scored = 40, np.arange(1, 200, 3)  # a cluster of one, and unused ids
    silhouette, davies_bouldin = kmeans.separation(x, cluster, scored)
    expected = silhouette_samples(x, cluster, metric="cosine")[scored].mean()
    assert silhouette == pytest.approx(expected, abs=1e-5)
    assert davies_bouldin == pytest.approx(davies_bouldin_score(x, cluster), rel=1e-4)


def test_tags_beyond_the_fitted_sample_get_their_nearest_centroid(tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "SHARD_ROWS", 64)
    folder, x = Folder(tmp_path), blobs(300, 4, 0.3)
    stored = vectors.Vectors(tuple(f"v/{i}.parquet" for i in range(5)), 300)
    for index, file in enumerate(stored.files):
        vectors.write_vectors(folder, file, x[64 * index :][:64])
    np.testing.assert_allclose(
        stored.rows(folder, np.array([3, 64, 299])), x[[3, 64, 299]], atol=1e-3
    )
    (fit,) = kmeans.partitions(Work(folder), stored, [12], Clustering(fit_tags=100), 0)
    cluster, similarity = fit.read(folder)
    cosines = stored.read(folder) @ kmeans.read_sums(folder, fit.name)[0].T
    np.testing.assert_array_equal(cluster, cosines.argmax(1))
    np.testing.assert_allclose(similarity, cosines.max(1), atol=1e-5)
    assert all(len(set(np.flatnonzero(cluster == c) % 4)) == 1 for c in set(cluster))


def test_the_least_k_on_the_plateau_is_chosen():
    assert least_on_plateau([10, 20, 40, 80], [math.nan, 7, 8.95, 9], 0.1) == 40


def test_louvain_splits_two_groups_that_a_chain_joins():
    angles = np.radians([0, 1, 2, 3, 12, 21, 22, 23, 24, 90])
    x = np.stack([np.cos(angles), np.sin(angles)], axis=1).astype(np.float32)
    groups = communities(x, 20, math.cos(math.radians(9.5)), seed=0)
    assert [[row for row in group if row != 4] for group in groups] == [[0, 1, 2, 3], [5, 6, 7, 8]]
    assert communities(x, 20, 1, seed=0) == []


def test_a_label_is_cut_to_six_words_or_falls_back():
    values = {"topic": '"a b c d e f g".', "description": "Letters."}
    assert label_of(values, ("tag", "")) == ("a b c d e f", "Letters.")
    assert label_of(None, ("tag", "")) == label_of(values | {"topic": "..."}, ("tag", ""))


def test_masked_bce_ignores_what_is_unlabelled():
    logits, targets = torch.tensor([[2.0, -1, 9, 0.5]]), torch.tensor([[1.0, -1, 0, 1]])
    plain = torch.nn.functional.binary_cross_entropy_with_logits(
        logits[0, [0, 1, 3]], torch.tensor([1.0, 0, 1])
    )
    assert masked_bce(logits, targets).item() == pytest.approx(plain.item())


def test_the_pu_loss_estimates_the_loss_under_full_labels_and_stays_above_zero():
    torch.manual_seed(0)
    true = torch.rand(2000, 200) < 0.1
    logits, tagged = torch.randn(2000, 200) + 3 * true - 2, true & (torch.rand(2000, 200) < 0.3)
    full = torch.nn.functional.binary_cross_entropy_with_logits(logits, true.float())
    assert 0.1 * non_negative_pu(logits, tagged, 0.1).item() == pytest.approx(float(full), rel=0.02)
    assert 0 <= non_negative_pu(torch.where(tagged, 30.0, -30.0), tagged, 0.1) < 1e-6


def test_an_untrained_content_head_ranks_as_nearest_neighbours_do():
    labels, x = torch.tensor(blobs(9, 9, 1)), torch.tensor(blobs(5, 5, 1, seed=1))
    logits = Heads(labels, {"content": 9, "tone": 2})(x)
    assert logits[:, :9].argsort().equal((x @ labels.T).argsort())


def test_rare_concepts_are_drawn_more_and_held_out_chunks_never():
    named = {"name": ["a", "b"], "description": ["", ""], "taxonomy": [[], []]}
    nothing = pa.array([None] * 6, pa.string())
    table = {"concepts": [[1], [0], [0], [0], [0, 1], []], "held_out": [True, *[False] * 5]}
    table |= {"tone": ["angry", "sad", "formal", None, "sad", "sad"]}
    table |= {"demographic": nothing, "alignment": nothing}
    targets = Targets(pa.table({"concept": [0, 1]} | named), pa.table(table))
    np.testing.assert_allclose(targets.chances(0.5), np.array([0, 1, 1, 1, 2, 1]) / 6)
    assert targets.outputs["name"].to_pylist() == ["a", "b", "tone: formal", "tone: sad"]
    assert targets.positive.toarray()[:4, 2:].tolist() == [[0, 0], [0, 1], [1, 0], [0, 0]]


def test_ranking_metrics_of_a_worked_case():
    scores = np.array([-np.arange(12), np.arange(12), np.full(12, 5)], np.float32)
    truth = np.zeros((3, 12), bool)
    truth[0, [0, 6, 11]] = truth[1, 11] = True
    assert ranking_metrics(scores, truth) == pytest.approx(
        {"chunks": 2, "labels": 3, "pr_auc": (1 / 3 + 1 / 3 + (1 + 2 / 3) / 2) / 3}
        | {"precision_at_1": 1, "precision_at_5": 0.2, "recall_at_10": (2 / 3 + 1) / 2}
    )


def test_calibration_recovers_probabilities_and_fires_as_often_as_labels_occur():
    random = np.random.default_rng(0)
    logits = random.normal(0, 2, (500, 200)).astype(np.float32)
    truth = random.random(logits.shape) < 1 / (1 + np.exp(4 - 0.7 * logits))
    slope, shift, threshold = calibration(logits, truth)
    assert (slope, shift) == pytest.approx((0.7, -4), abs=0.08)
    assert np.sum(1 / (1 + np.exp(-slope * logits - shift)) >= threshold) == pytest.approx(
        truth.sum(), abs=2
    )
    assert calibration(-logits, truth)[2] == 1
