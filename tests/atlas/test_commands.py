"""`chiscope atlas` and `chiscope annotate` through Ray, with the scripted model at an endpoint."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from chiscope.cli.commands import app
from chiscope.cluster.atlas import run_annotation, run_atlas
from chiscope.concepts.atlas.annotations import read_annotations
from chiscope.concepts.atlas.annotator import Annotator
from chiscope.concepts.atlas.stored import StoredAtlas, find_annotator
from chiscope.concepts.language.answers import spent
from chiscope.configs.atlas import Annotation, Atlas
from chiscope.configs.errors import UserError
from chiscope.configs.loading import load
from chiscope.store.folder import Folder
from tests import studies, tiny
from tests.atlas import planted
from tests.endpoints import Server


def scripted(text, schema):
    fields = {name: each.get("enum", ()) for name, each in schema["properties"].items()}
    return planted.reply(text, fields)


def config_of(folder, encoder, server):
    files = tiny.write_jsonl(folder / "corpus.jsonl", planted.documents())
    model = {"model": "scripted", "endpoint": server.url, "concurrency": 2}
    given = planted.settings_of(folder / "atlas", encoder, language_model=model)
    return given | {"domains": {"web": {"files": files}}}


def test_the_command_builds_an_atlas_and_mends_a_damaged_step(warm_actors, encoder, tmp_path):
    with Server(scripted) as server:
        given = config_of(tmp_path, encoder, server)
        config = studies.write_study(tmp_path / "atlas.yaml", given)
        result = CliRunner().invoke(app, ["atlas", config], catch_exceptions=False)
        assert "140 chunks (0 failed) gave 54 distinct tags" in result.output
        assert "merged into 7 concepts" in result.output
        assert (tmp_path / "atlas/atlas.html").exists()
        built, asked = StoredAtlas(given["output"]), len(server.requests)
        clusters = built.table("clusters")
        (tmp_path / "atlas" / built.manifest["tables"]["clusters"]).write_bytes(b"damaged")
        work = studies.Work()
        assert run_atlas(Atlas.model_validate(given), work).table("clusters") == clusters
    assert "It is being made again" in work.notes[-1]
    assert (len(server.requests), dict(work.done)) == (asked, {})


def test_batch_annotation_equals_the_annotator_and_follows_its_settings(
    warm_actors, atlas, tmp_path
):
    texts = [". ".join(map(str.capitalize, planted.TOPICS.values())), *planted.documents(9, 2)]
    rows = [{"id": f"d{i}", "text": text} for i, text in enumerate([*texts, " "])]
    sets = {"new": {"files": tiny.write_jsonl(tmp_path / "new.jsonl", rows)}}
    given = {"output": str(tmp_path / "out"), "atlas": atlas.folder.url(), "sets": sets}
    given["cluster"] = {"shard_documents": 5}
    assert run_annotation(Annotation(**given)) == {"new": 10}
    assert run_annotation(Annotation(**given, chunk_tokens=10)) == {"new": 13}
    expected = Annotator(find_annotator(given["atlas"])).annotate(texts, 10)
    stored = iter(read_annotations(given["output"], "new").to_pylist())
    for index, (spans, fired) in enumerate(expected):
        for (start, stop), chances, row in zip(spans, fired.toarray(), stored, strict=False):
            assert (row["id"], row["text"]) == (f"d{index}", texts[index][start:stop])
            assert row["concepts"] == np.flatnonzero(chances).tolist()
            np.testing.assert_allclose(row["probabilities"], chances[chances > 0], atol=1e-4)
    work = studies.Work()
    run_annotation(Annotation(**given), work)
    assert not work.done


@pytest.mark.slow
def test_a_killed_command_resumes_and_pays_only_for_requests_under_way(encoder, tmp_path):
    with Server(scripted, latency=0.03) as server:
        given = config_of(tmp_path, encoder, server) | {"annotator": None}
        given["clustering"] |= {"k": 2}  # which ends the run at the filter
        config = studies.write_study(tmp_path / "atlas.yaml", given)
        command = studies.command("atlas", config)
        with subprocess.Popen(command, cwd=studies.ROOT, start_new_session=True) as run:
            while len(server.requests) < 70 and run.poll() is None:
                time.sleep(0.01)
            os.killpg(run.pid, signal.SIGKILL)
        stored, before = spent(Folder(given["output"])).requests, len(server.requests)
        assert 70 - 2 <= stored < 140
        assert "no cluster is rated" in studies.chiscope("atlas", config).stderr
    tagged = [body for *_, body in server.requests[before:] if "keywords" in str(body)]
    assert len(tagged) == 140 - stored


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("domains.blogs.files=x", "domains.blogs.kind: there is no tag schema 'blogs'"),
        ("clustering={k: auto, sweep: []}", "needs values to choose from"),
        ("coherence.core=11", "coherence.core: should be less than or equal to 10"),
        ("schemas.law={about: a law, fields: {tone: x}}", "tone is a head"),
        ("merging.similarty=1", "Did you mean 'similarity'"),
    ],
)
def test_mistakes_in_a_config_are_explained(override, message):
    with pytest.raises(UserError, match=message):
        load(Atlas, "atlas", "demo-atlas", [override])


def test_the_bundled_configs_name_files_that_exist():
    demo = load(Atlas, "atlas", "demo-atlas")
    assert os.path.exists(demo.domains["web"].corpus().files[0])
    assert load(Annotation, "annotate", "demo-annotate").atlas == demo.output


def test_the_main_job_imports_none_of_the_extra():
    extra = {"blingfire", "faiss", "sentence_transformers", "umap"}
    script = "import sys, chiscope.cli.commands, chiscope.cluster.study, chiscope.cluster.atlas\n"
    script += f"assert not {extra} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
