"""Each bundled study, run on a miniature of its corpora's layout with tiny models."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chiscope.cluster.study import run_study
from chiscope.configs.loading import load_study
from chiscope.configs.sets import CorpusSet, MixSet
from tests import tiny
from tests.drawing import draw, write

WEB = ("common_crawl-games-0017", "common_crawl-health-0019")
LARGE = ("olmocr_science_pdfs-health", "stack_edu-Python", "finemath-3plus")
DOLMA = (*WEB, *LARGE, "rpj-proofpile-arxiv", "dolma1_7-wiki-en")


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """Each text starts with a word that says where it lies."""
    root, pool = tmp_path_factory.mktemp("hub"), iter(tiny.texts(3000))

    def texts(mark, count):
        return [f"{mark} {next(pool)}" for _ in range(count)]

    for folder in DOLMA:
        for shard, key in enumerate(("id", "blob_id")):
            own = texts(folder, 60)
            rows = [{key: f"{folder}/{shard}/{i}", "text": text} for i, text in enumerate(own)]
            rows += rows[:10] + [{key: "gone", "text": "[REMOVED]"}] * 20
            name = f"allenai/dolma3_mix-6T-1025-7B/data/{folder}/shard_{shard:08d}.jsonl.zst"
            write(root / name, rows)
    for number in ("00", "01", "02", "29"):
        rows = [
            {"text": text, "meta": {"pile_set_name": part}}
            for part in ("Pile-CC", "Github")
            for text in texts(f"{part}-{number}", 80)
        ]
        write(root / f"monology/pile-uncopyrighted/train/{number}.jsonl.zst", rows)
    for name in ("fineweb", "fineweb-edu"):
        folder = root / "HuggingFaceFW" / name / "sample" / "10BT"
        folder.mkdir(parents=True)
        for shard in range(2):
            rows = [{"text": text, "id": text, "dump": "2024-10"} for text in texts(name, 100)]
            table = pa.Table.from_pylist(rows)
            pq.write_table(table, folder / f"{shard:03d}_00000.parquet", row_group_size=20)
    return root


def miniature(name, hub, **settings):
    """The study with its files under `hub`, and with small samples."""

    def local(corpus):
        return [each.replace("hf://datasets", str(hub)) for each in corpus.files]

    study = load_study(name)
    for key, spec in study.sets.items():
        own = {"documents": 120 if key == study.reference else 40}
        if isinstance(spec, CorpusSet):
            own["files"] = local(spec)
        elif isinstance(spec, MixSet):
            own |= {f"sources.{part}.files": local(each) for part, each in spec.sources.items()}
        elif "model" in settings:
            own |= {"model": settings["model"], "remove_tokens": []}
        settings |= {f"sets.{key}.{setting}": value for setting, value in own.items()}
    return load_study(name, [f"{key}={json.dumps(value)}" for key, value in settings.items()])


@pytest.mark.parametrize(
    ("study", "name", "marks"),
    [
        ("olmo3-dolma", "dolma", {*DOLMA} - {"dolma1_7-wiki-en"}),
        ("dolma-vs-pile", "dolma", {*WEB}),
        ("dolma-vs-pile", "pile", {"Pile-CC-02", "Pile-CC-29"}),
        ("smollm2-fineweb", "fineweb", {"fineweb"}),
        ("smollm2-fineweb", "fineweb-edu", {"fineweb-edu"}),
    ],
)
def test_each_corpus_draws_from_the_right_files_and_rows(hub, study, name, marks):
    spec = miniature(study, hub).sets[name]
    documents = draw(**spec.model_dump(exclude_unset=True))
    assert len(documents) == spec.documents
    assert {document.text.split()[0] for document in documents} == marks
    if isinstance(spec, MixSet):
        sources = Counter(document.source for document in documents)
        assert sources["common_crawl"] / 120 == pytest.approx(0.76, abs=0.05)


@pytest.mark.parametrize(
    "name",
    [
        "olmo3-dolma",
        pytest.param("dolma-vs-pile", marks=pytest.mark.slow),
        pytest.param("smollm2-fineweb", marks=pytest.mark.slow),
    ],
)
def test_a_study_runs_and_compares_every_set(name, hub, llama, sae, tmp_path, warm_actors):
    settings = {"output": str(tmp_path), "model": llama, "sae": sae, "check_fit": False}
    settings |= {"max_tokens": 24, "report.figures": False, "analysis.min_documents": 10}
    study = miniature(name, hub, **settings)
    run = run_study(study)
    compared = {row["set"] for row in run.table("summary").to_pylist() if row["view"] == "all"}
    assert compared == {*study.sets, "held_out"} - {study.reference}
    sides = [run.documents(side)["text"].to_pylist() for side in (study.reference, "held_out")]
    drawn = draw(name=study.reference, **study.sets[study.reference].model_dump(exclude_unset=True))
    assert len(sides[0] + sides[1]) == 120
    # A mix's quotas depend on the tokenizer, so a few of its documents may differ.
    assert len({*sides[0], *sides[1]} - {document.text for document in drawn}) < 10
    assert set(sides[0]).isdisjoint(sides[1])
