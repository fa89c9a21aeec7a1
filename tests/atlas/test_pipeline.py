"""All three stages on planted topics, with a scripted language model."""

import shutil
from collections import Counter

import numpy as np
import pyarrow.parquet as pq
import pytest

from chiscope.concepts.atlas import training
from chiscope.concepts.atlas.annotator import Annotator
from chiscope.concepts.atlas.stored import find_annotator, judged
from chiscope.concepts.atlas.work import Work
from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder
from tests.atlas import planted
from tests.atlas.planted import Killed, Scripted


class Counting(Work):
    """Notes its stages, and dies in each of `dies_in` once, after the first result."""

    def __init__(self, output, dies_in=()):
        super().__init__(Folder(output))
        self.stages, self.notes, self.dies_in = [], [], set(dies_in)

    def stage(self, title, total, unit):
        self.stages.append(title)
        return super().stage(title, total, unit)

    def note(self, message):
        self.notes.append(message)

    def on_cpus(self, function, pieces):
        return self._dying(super().on_cpus(function, pieces))

    def on_devices(self, load, pieces):
        return self._dying(super().on_devices(load, pieces))

    def _dying(self, results):
        for result in results:
            if self.stages[-1] in self.dies_in:
                self.dies_in.remove(self.stages[-1])
                raise Killed
            yield result


def test_the_library_is_the_planted_topics_in_their_classes(atlas):
    library = pq.read_table(atlas.folder.url("library.parquet")).to_pylist()
    assert [row["concept"] for row in library] == list(range(len(planted.TOPICS)))
    assert {row["name"].lower(): row["taxonomy"][0][0] for row in library} == planted.CLASSES
    assert {row["uses"] for row in library} == {40}


def test_planted_duplicates_are_merged(atlas, rebuild):
    def stems(built):
        rows = [row for row in built.table("library").to_pylist() if row["name"] == "Cars"]
        return [{tag.split()[0] for tag in row["top_tags"]} for row in rows]

    assert stems(atlas) == [{"cars", planted.SYNONYM}]
    apart = stems(rebuild(merging={"rounds": 0}, annotator=None))
    assert set(map(frozenset, apart)) == {frozenset({"cars"}), frozenset({planted.SYNONYM})}


def test_planted_junk_is_dropped_and_nothing_else(atlas):
    clusters = atlas.table("clusters").to_pylist()
    assert {tag for c in clusters if not c["kept"] for tag in c["top_tags"]} == set(planted.JUNK)


def test_the_sweep_chooses_the_coherent_k(atlas):
    few, enough = atlas.table("sweep").to_pylist()
    assert (few["chosen"], enough["chosen"]) == (False, True)
    assert few["coherence"] < 5 < enough["coherence"]


def test_failures_are_counted(atlas):
    (row,) = atlas.table("tagging").to_pylist()
    assert (row["chunks"], row["tags"], row["refused"], row["malformed"]) == (142, 420, 2, 0)


def test_the_annotator_learns_what_nearest_neighbours_cannot_see(atlas):
    rows = [row for row in atlas.table("metrics").to_pylist() if row["domain"] is None]
    areas = {(row["head"], row["method"]): row["pr_auc"] for row in rows}
    assert areas["content", "annotator"] > 0.95
    assert areas["tone", "annotator"] > 0.95
    assert max(areas["content", "nearest_neighbour"], areas["content", "frequency"]) < 0.5
    assert {head for head, _ in areas} == {"content", "tone"}  # the others had one label only


def test_the_stored_annotator_reads_new_text(atlas):
    ref = find_annotator(atlas.folder.url())
    names, texts = ref.outputs()["name"].to_pylist(), list(planted.documents(28, seed=1))
    right = [
        {names[i] for i in found.probabilities.indices}
        == {
            planted.topic_of(text).title(),
            f"tone: {'enthusiastic' if 'wow' in text else 'neutral'}",
        }
        for text, found in zip(texts, Annotator(ref).annotate(texts), strict=True)
    ]
    assert np.mean(right) > 0.8


def test_every_stage_is_judged_beside_controls(atlas):
    tags, concepts, annotator = judged(atlas.table("validation"))
    assert (tags["pairs"], tags["success"]) == (36, pytest.approx(2 / 3))  # a third is junk
    assert (concepts["mean"], concepts["control_mean"]) == (5, 1)
    assert annotator["success"] > 0.9
    assert set(atlas.table("validation")["labelled_by"].to_pylist()) == {"scripted"}


def test_a_rerun_does_nothing_and_a_change_redoes_only_what_follows(atlas, rebuild):
    work, scripted = Counting(rebuild.output), Scripted(rebuild.output)
    assert rebuild(scripted, work).manifest["tables"] == atlas.manifest["tables"]
    assert (work.stages, scripted.paid) == ([], Counter())
    changed = rebuild(scripted, work, annotator={"rarity": 1})
    assert work.stages == ["Training"]
    assert changed.manifest["annotator"] != atlas.manifest["annotator"]


def test_without_an_annotator_nothing_of_the_old_one_stays_published(rebuild):
    built = rebuild(annotator=None)
    assert not built.folder.exists("atlas-tables/metrics.parquet")
    assert [row["stage"] for row in judged(built.table("validation"))] == ["tags", "concepts"]
    with pytest.raises(UserError, match="has no annotator"):
        find_annotator(built.folder.url())


def test_each_step_resumes_after_a_kill_and_no_answer_is_paid_twice(
    atlas, encoder, tmp_path, monkeypatch
):
    monkeypatch.setattr(training, "LEG_STEPS", 25)
    shutil.copytree(atlas.folder.url("steps/map"), tmp_path / "steps/map")  # UMAP takes seconds
    steps = ["Chunking", "Counting tags", "Embedding tags", "k-means", "Assigning tags"]
    work = Counting(tmp_path, [*steps, "Finding duplicates", "Labelling chunks", "Training"])
    scripted = Scripted(tmp_path, ["keywords", "related", "description", "class", "relevance"])
    given = planted.settings_of(tmp_path, encoder)
    texts = [*planted.documents(), "998 nothing", "999 nothing"]
    for _ in range(len(work.dies_in) + len(scripted.dies_at)):
        with pytest.raises(Killed):
            planted.build(given, scripted, texts, work)
        assert not (tmp_path / "atlas.json").exists()
    resumed = planted.build(given, scripted, texts, work)
    assert set(scripted.paid.values()) == {1}
    for table in ("library", "metrics", "validation"):
        assert resumed.table(table).to_pylist() == atlas.table(table).to_pylist()


def test_a_tuned_encoder_is_trained_and_resumes_to_the_same_weights(atlas, rebuild, monkeypatch):
    changes = {"annotator": {"encoder_learning_rate": 1e-3, "min_steps": 6}}
    ref = find_annotator(rebuild(**changes).folder.url())
    weights = rebuild.output / ref.file("encoder/model.safetensors")
    whole = weights.read_bytes()
    frozen = find_annotator(atlas.folder.url())
    assert whole != atlas.folder.read(frozen.file("encoder/model.safetensors"))
    shutil.rmtree(rebuild.output / ref.file(""))
    monkeypatch.setattr(training, "LEG_STEPS", 4)
    rebuild(**changes)
    assert weights.read_bytes() == whole
    assert not list((rebuild.output / "steps/checkpoints").iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"clustering": {"k": 500, "sweep": []}}, "54 distinct tags are too few .* at most 27"),
        ({"clustering": {"k": 2}}, "no cluster is rated highly enough.* core"),
        ({"annotator": {"held_out": 1e-9}}, "no held-out chunk has a concept"),
    ],
)
def test_settings_that_leave_nothing_are_explained(rebuild, changes, message):
    with pytest.raises(UserError, match=message):
        rebuild(**changes)


def test_a_k_that_is_too_large_gives_way_to_the_sweep(atlas, rebuild):
    work = Counting(rebuild.output)
    assert rebuild(work=work, clustering={"k": 80_000}).table("library") == atlas.table("library")
    assert "k is chosen from the sweep" in work.notes[0]


def test_a_tagger_that_mostly_fails_stops_the_run(encoder, tmp_path):
    with pytest.raises(UserError, match="30 of 30 chunks got no tags, most often as refused"):
        planted.build(planted.settings_of(tmp_path, encoder), texts=map(str, range(30)))
