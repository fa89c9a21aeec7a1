"""The run folder: whole files, format versions, shards, records and publishing."""

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chiscope.capture.batches import Batch, group
from chiscope.configs.errors import UserError
from chiscope.store import Run, results
from chiscope.store.folder import DamagedFile, Folder
from chiscope.store.output import Output
from chiscope.store.records import firings_of
from chiscope.store.results import Manifest, is_published, publish
from chiscope.store.shards import Shard, StoredShards
from chiscope.store.storage import reliably
from tests import synthetic

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)


def test_a_late_writer_changes_nothing(tmp_path):
    folder = Folder(tmp_path)
    for content in (b"first", b"zombie"):
        folder.write("records/a", content, once=True)
    assert (folder.read("records/a"), len(list(tmp_path.glob("records/*")))) == (b"first", 1)


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    folder = Folder(tmp_path)
    folder.write("a", b"old")
    monkeypatch.setattr("os.fsync", lambda _: (_ for _ in ()).throw(OSError("No space left")))
    with pytest.raises(UserError, match="No space left"):
        folder.write("a", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_flipped_bit_and_a_later_format_are_noticed(tmp_path):
    folder = Folder(tmp_path)
    folder.write_parquet("a.parquet", pa.table({"x": np.random.default_rng(0).random(1000)}))
    content = bytearray(folder.read("a.parquet"))
    content[2000] ^= 1
    folder.write("a.parquet", bytes(content))
    with pytest.raises(DamagedFile):
        folder.read_parquet("a.parquet")
    folder.write("b.json", b'{"chiscope_format": 99}')
    with pytest.raises(UserError, match="Upgrade chiscope"):
        folder.read_json("b.json")


def test_someone_elses_files_are_not_overwritten(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with pytest.raises(UserError, match="is not chiscope's"):
        Output.claim(Folder(tmp_path))


def test_passing_faults_are_retried_and_lasting_ones_are_not():
    def failing(*errors):
        left = list(errors)
        return lambda: (_ for _ in ()).throw(left.pop()) if left else "done"

    assert reliably("s3://b", failing(ConnectionError())) == "done"
    with pytest.raises(UserError, match="s3://b: Access Denied"):
        reliably("s3://b", failing(PermissionError("Access Denied")))


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 90), st.integers(1, 40)), min_size=1, max_size=4),
    st.randoms(),
)
def test_shards_of_any_earlier_runs_cover_each_document_once(runs, random):
    names = set()
    for count, size in runs:
        shards = StoredShards(names).cover("s", count, size)
        assert [i for s in shards for i in range(s.start, min(s.stop, count))] == list(range(count))
        stored = names | {shard.file("texts") for shard in shards}
        assert all(
            shard.file("texts") in stored for shard in StoredShards(stored).cover("s", count, 7)
        )
        names |= {shard.file("texts") for shard in shards if random.random() < 0.7}


@seeded
@given(st.integers(1, 40), st.sampled_from([3, 70_000]), st.integers(-20, 20), st.integers(0, 99))
def test_records_survive_the_round_trip(tmp_path_factory, count, width, exponent, seed):
    folder = Folder(tmp_path_factory.mktemp("records"))
    sample = synthetic.Population(width, l0=0.5).draw(min(count, 200_000 // width), seed)
    sample.means *= np.float32(1.37 * 10.0**exponent)
    part = synthetic.store_part(folder, Shard("s", 0, len(sample)), sample)
    records = folder.read_parquet(part.records)
    for name, ours in firings_of(records)._asdict().items():
        tolerance = {"mean": 2.0**-11, "peak": 2.0**-8}.get(name, 0)
        np.testing.assert_allclose(ours, getattr(synthetic.firings_in(sample), name), tolerance)
    assert records["tokens"].to_pylist() == [ids.tolist() for ids in sample.tokens]


@seeded
@given(
    st.lists(st.integers(1, 300), min_size=1),
    st.integers(1, 900),
    st.sampled_from(["packed", "padded"]),
)
def test_packing_keeps_every_document_whole_and_within_the_budget(lengths, budget, layout):
    batches = list(group(lengths, budget, layout, window=64))
    assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
    for members in batches:
        own = [lengths[i] for i in members]
        assert len(own) == 1 or (sum(own) if layout == "packed" else max(own) * len(own)) <= budget
        batch = Batch.of([np.arange(length, dtype=np.int32) for length in own])
        assert batch.positions().tolist() == batch.ids.tolist()
        assert np.diff(batch.segment_bounds(64)).tolist() == [
            min(64, n - i) for n in own for i in range(0, n, 64)
        ]


@pytest.fixture
def publisher(tmp_path):
    population = synthetic.Population(32)
    folder, _, dictionary = synthetic.stored_study(
        tmp_path, population, {"a": population.draw(2, 0)}
    )

    def of(version):
        manifest = Manifest(version, {}, "a", "held_out", {"sae": dictionary}, {})
        publish(folder, manifest, {name: pa.table({"run": [version]}) for name in "xy"})

    return folder, of


def versions(folder):
    return {folder.read_parquet(name)["run"][0].as_py() for name in folder.names("tables")}


@pytest.mark.parametrize("writes", range(7))
def test_a_crash_while_publishing_never_mixes_two_runs(publisher, monkeypatch, writes):
    folder, publish_as = publisher
    publish_as("old")
    left, write = iter(range(writes)), Folder.write
    with monkeypatch.context() as patch, pytest.raises(StopIteration):  # noqa: PT012
        patch.setattr(Folder, "write", lambda *a, **k: (next(left), write(*a, **k)))
        publish_as("new")
    assert {Run(folder.url()).table(name)["run"][0].as_py() for name in "xy"} == {"old"}
    assert len(versions(folder)) <= 1
    assert not is_published(folder, "new")


def test_the_last_of_two_publishers_leaves_its_own_copies(publisher, monkeypatch):
    (folder, publish_as), copy = publisher, results._copy

    def copy_and_be_overtaken(*arguments):
        monkeypatch.undo()
        copy(*arguments)
        publish_as("other")

    monkeypatch.setattr(results, "_copy", copy_and_be_overtaken)
    publish_as("last")
    assert versions(folder) == {Run(folder.url()).manifest.version} == {"last"}
