"""What a draw costs and holds, in each of the three regimes: whole, stretches and visits."""

import random
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chiscope.configs.errors import UserError
from chiscope.store.corpus.formats import read_chunks
from chiscope.store.corpus.listing import list_files
from tests.drawing import Drawing, draw, force_regime, write

# Files, rows in each, and words in a row. By files, bytes or rows, the shares all differ.
FOLDERS = {"long": (100, 20, 60), "short": (50, 100, 5), "wide": (150, 20, 15)}
SHARES = {"long": 0.2, "short": 0.5, "wide": 0.3}


def rows(name, count, words):
    generator = random.Random(name)
    return [
        {"id": f"{name}:{i}", "text": generator.randbytes(3 * words).hex(" ", 3), "odd": i % 2}
        for i in range(count)
    ]


def ids(documents):
    return {document.id for document in documents}


def file_of(document):
    return document.id.partition(":")[0]


def row_of(document):
    return int(document.id.partition(":")[2])


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    root = tmp_path_factory.mktemp("corpus")
    for folder, (files, count, words) in FOLDERS.items():
        for name in (f"{folder}/{i:03d}.jsonl.zst" for i in range(files)):
            write(root / name, rows(name, count, words))
    return root


@pytest.fixture(scope="module")
def large_files(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    for name, count in (("a", 9000), ("b", 3000)):
        content = rows(name, count, 60)
        write(root / f"{name}.jsonl", content)
        write(root / f"{name}.jsonl.zst", content)
        pq.write_table(pa.Table.from_pylist(content), root / f"{name}.parquet", row_group_size=100)
    return root


def test_folders_give_in_proportion_to_their_documents(corpus, regime):
    documents = draw(corpus, documents=1000)
    assert len(ids(documents)) == 1000
    shares = {source: n / 1000 for source, n in Counter(d.source for d in documents).items()}
    assert shares == pytest.approx(SHARES, abs=0.05 if regime == "visits" else 0.02)
    assert len(set(map(file_of, documents))) > 100
    heights = [(row_of(d) + 0.5) / FOLDERS[d.source][1] for d in documents]
    assert np.mean(heights) == pytest.approx(0.5, abs=0.03)
    assert all(d.cluster == (file_of(d) if regime == "visits" else None) for d in documents)


def test_a_larger_sample_keeps_the_documents_and_shards_of_a_smaller(corpus, regime):
    drawing = Drawing()
    smaller, stored = ids(drawing(corpus, documents=500)), set(drawing.shards)
    assert smaller < ids(drawing(corpus, documents=800))
    assert stored < set(drawing.shards)
    assert ids(drawing(corpus, documents=500)) == smaller


def test_the_seed_and_the_set_s_name_decide_the_sample_and_the_path_does_not(
    corpus, regime, tmp_path
):
    first = ids(draw(corpus, documents=100))
    assert ids(draw(shutil.copytree(corpus, tmp_path / "moved"), documents=100)) == first
    assert len(first & ids(draw(corpus, documents=100, seed=1))) < 15
    assert len(first & ids(draw(corpus, documents=100, name="other"))) < 15


def test_a_new_file_disturbs_little(corpus, regime, tmp_path, monkeypatch):
    monkeypatch.setattr("chiscope.store.corpus.sampling._VISITS_PER_STREAM", 8)
    root, drawing = shutil.copytree(corpus, tmp_path / "grown"), Drawing()
    before, stored = ids(drawing(root, documents=1000)), set(drawing.shards)
    write(root / "long" / "new.jsonl.zst", rows("new", 20, 60))
    assert len(before & ids(drawing(root, documents=1000))) > 950
    assert sum(len(shard) for shard in set(drawing.shards) - stored) < 400


def test_a_sample_of_more_than_there_is_takes_every_row_once(corpus, regime):
    drawing = Drawing()
    documents = drawing(corpus / "long", documents=5000, where={"odd": 1})
    assert len(documents) == len(ids(documents)) == 1000
    assert drawing.notes == [
        "The filter dropped 1,000 of the rows that were read.",
        "It has only 1,000 documents, and all are taken.",
    ]


def test_many_files_are_opened_in_proportion_to_the_sample(tmp_path, bytes_read):
    """With the real thresholds."""
    for name in (f"topic-{i % 10}/{i}.jsonl" for i in range(3000)):
        write(tmp_path / name, rows(name, 16, 2))
    for documents in (400, 4000):
        bytes_read.clear()
        drawn = draw(tmp_path, documents=documents)
        assert (
            documents / 16 < len(set(map(file_of, drawn))) <= len(bytes_read) < documents / 4 + 50
        )
    topics = Counter(name.partition("/")[0] for name in set(map(file_of, drawn)))
    assert len(topics) == 10
    assert max(topics.values()) - min(topics.values()) < 12  # about 19 if files were drawn freely


def test_of_many_text_files_only_those_drawn_are_read(tmp_path, bytes_read, monkeypatch):
    force_regime(monkeypatch, "visits")
    for i in range(3000):
        write(tmp_path / f"{i % 2}" / f"{i}.txt", "word " * (500 if i % 2 else 1))
    documents = draw(tmp_path, documents=300)
    assert len(bytes_read) < 450
    assert np.mean([document.source == "0" for document in documents]) == pytest.approx(
        0.5, abs=0.1
    )


@pytest.mark.parametrize("regime", ["stretches", "visits"], indirect=True)
@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.zst", "parquet"])
def test_of_large_files_a_part_is_read(large_files, suffix, regime, bytes_read):
    drawing = Drawing()
    documents = drawing(large_files / f"*.{suffix}", documents=100)
    if regime == "stretches":
        assert np.mean([file_of(d) == "a" for d in documents]) == pytest.approx(0.75, abs=0.05)
    assert sum(bytes_read.values()) < (large_files / f"a.{suffix}").stat().st_size
    deepest = max(map(row_of, documents))
    if suffix == "jsonl.zst":
        assert deepest < 300
        assert "read_whole" in drawing.notes[0]
    else:
        assert deepest > 3000
        assert drawing.notes == []


@pytest.mark.parametrize("regime", ["stretches", "visits"], indirect=True)
@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.zst", "parquet"])
def test_a_growing_sample_reads_on_until_it_has_every_row(large_files, suffix, regime):
    drawing, path = Drawing(), large_files / f"b.{suffix}"
    samples = [drawing(path, documents=count) for count in (100, 1000, 3000)]
    assert [len(sample) for sample in samples] == [100, 1000, 3000]
    assert ids(samples[0]) < ids(samples[1]) < ids(samples[2]) == {f"b:{i}" for i in range(3000)}


def test_read_whole_reaches_the_end_of_a_compressed_file(large_files, regime):
    documents = draw(large_files / "b.jsonl.zst", documents=300, read_whole=True)
    assert np.mean(list(map(row_of, documents))) == pytest.approx(1500, abs=150)


def test_one_compressed_file_gives_many_shards(large_files):
    for documents, shards in ((None, 30), (1000, 10)):
        drawing = Drawing(shard_size=100)
        drawing(large_files / "b.jsonl.zst", documents=documents)
        assert [len(shard) for shard in drawing.shards] == [100] * shards


@pytest.mark.parametrize("suffix", ["jsonl.zst", "jsonl.gz", "csv.gz", "json.zst", "jsonl.xz"])
def test_a_file_s_start_tells_how_many_rows_it_has(tmp_path, suffix):
    """Files weigh by this estimate, so an error in it would favour small or plain ones."""
    texts = [row["text"] for row in rows("a", 10_000, 100)]
    content = texts
    if suffix == "csv.gz":
        content = "\n".join(["text", *texts])
    elif suffix == "json.zst":
        content = "[" + ",".join(f'{{"text": "{text}"}}' for text in texts) + "]"
    (file,) = list_files([str(write(tmp_path / f"a.{suffix}", content))]).files
    count = size = 0
    for chunk in read_chunks(file, ["text"], 1000):
        count, size = count + len(chunk.rows), size + chunk.size
        if size >= 4 << 20:
            break
    assert count < 7000
    assert count * file.size / chunk.consumed == pytest.approx(10_000, rel=0.035)


@pytest.mark.parametrize("regime", ["stretches", "visits"], indirect=True)
def test_a_filter_that_nothing_passes_does_not_read_everything(
    large_files, regime, bytes_read, monkeypatch
):
    monkeypatch.setattr("chiscope.store.corpus.sampling._VISITS_PER_STREAM", 1)
    monkeypatch.setattr("chiscope.store.corpus.sampling._PILOT_STREAMS", 4)
    with pytest.raises(UserError, match=r"no row passes the filter.*odd is '[01]'.*read_whole"):
        draw(large_files / "*.jsonl", documents=100_000, where={"odd": 2})
    assert sum(bytes_read.values()) < (large_files / "a.jsonl").stat().st_size / 2


def test_rows_that_pass_only_deep_in_a_file_are_a_last_resort(tmp_path, monkeypatch):
    force_regime(monkeypatch, "stretches")
    write(tmp_path / "a.jsonl.gz", rows("a", 20, 5))
    write(tmp_path / "b.jsonl.gz", rows("b", 2000, 20)[::2] + rows("b", 20, 5)[1::2])
    assert len(draw(tmp_path, documents=30, where={"odd": 1})) == 20


def mix(corpus, weights):
    return {name: {"files": str(corpus / name), "weight": w} for name, w in weights.items()}


@pytest.mark.parametrize("weight_by", ["tokens", "documents"])
def test_a_mix_has_its_weights(corpus, regime, weight_by):
    sources, drawing = mix(corpus, {"long": 6, "short": 1, "wide": 3}), Drawing()
    documents = drawing(sources=sources, weight_by=weight_by, documents=1000)
    amounts = Counter()
    for document in documents:
        amounts[document.source] += len(document.text.split()) if weight_by == "tokens" else 1
    shares = {source: amount / amounts.total() for source, amount in amounts.items()}
    assert shares == pytest.approx({"long": 0.6, "short": 0.1, "wide": 0.3}, abs=0.005)
    assert ids(documents) < ids(drawing(sources=sources, weight_by=weight_by, documents=1100))


def test_a_mix_weighs_by_the_tokens_of_whole_documents_not_by_characters(tmp_path):
    write(tmp_path / "dense" / "a.jsonl", ["a " * 50_000] * 30)  # longer than what is stored
    write(tmp_path / "thin" / "a.jsonl", ["abcdefghi " * 5000] * 150)
    documents = draw(sources=mix(tmp_path, {"dense": 1, "thin": 1}), documents=110)
    assert Counter(document.source for document in documents) == {"dense": 10, "thin": 100}


def test_files_of_one_name_in_two_sources_are_two_clusters(corpus, monkeypatch):
    force_regime(monkeypatch, "visits")
    documents = draw(sources=mix(corpus, {"long": 1, "wide": 1}), documents=1000)
    assert all(document.cluster == file_of(document) for document in documents)


def test_a_source_too_small_for_its_weight_is_named(corpus):
    sources = mix(corpus, {"long": 1, "short": 1})
    with pytest.raises(UserError, match=r"2,500 documents from long, which has 2,000.*about 4,000"):
        draw(sources=sources, weight_by="documents", documents=5000)


def test_a_source_whose_weight_rounds_to_nothing_is_named(corpus):
    drawing = Drawing()
    documents = drawing(sources=mix(corpus, {"long": 1, "short": 1e-6}), documents=50)
    assert Counter(document.source for document in documents) == {"long": 50}
    assert drawing.notes == ["The weight of short is too small for even one document."]
