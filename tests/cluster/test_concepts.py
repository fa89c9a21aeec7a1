"""Whole studies that name concepts, steer with one, or read their sets through an annotator."""

import json
import re
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch
from typer.testing import CliRunner

from chiscope.cli.commands import app
from chiscope.cluster.naming import estimate
from chiscope.cluster.plan import Plan
from chiscope.concepts.atlas.annotator import Annotator
from chiscope.concepts.atlas.stored import find_annotator
from chiscope.configs.errors import UserError
from chiscope.configs.study import Study
from chiscope.store import Run
from chiscope.store.folder import Folder
from chiscope.store.tables import Results
from tests import plain, tiny
from tests.atlas.annotators import save_tiny_annotator
from tests.endpoints import Server
from tests.studies import chi_of, corpus, run, settings_of

pytestmark = pytest.mark.usefixtures("warm_actors")

FEW = {"lists": [], "check_entries": 0, "agreement": False, "themes": False}
FEW |= {"concepts": [3, 7], "windows": 6, "window_tokens": 16}


def first_option(text, schema):
    return {key: each.get("enum", ["a name"])[0] for key, each in schema["properties"].items()}


@pytest.fixture(scope="module")
def first(tmp_path_factory, llama, sae, warm_actors):
    folder = tmp_path_factory.mktemp("first")
    steer = {"concept": 3, "strength": 2}
    sets = {"web": corpus(folder / "web.jsonl", 150)}
    sets |= {"steered": {"model": llama, "documents": 30, "steer": steer}}
    settings = settings_of(folder / "run", sae, sets, cluster={"shard_documents": 20})
    settings["annotator"] = save_tiny_annotator(folder / "library")
    library = Folder(settings["annotator"])
    library.write_parquet("library.parquet", pa.table({"labelled_by": ["tagger"]}))
    library.write_json(
        "atlas.json", library.read_json("atlas.json") | {"tables": {"library": "library.parquet"}}
    )
    return settings, run(settings)[0]


@pytest.fixture
def finished(first, tmp_path):
    shutil.copytree(first[0]["output"], tmp_path / "run")
    return first[0] | {"output": str(tmp_path / "run")}


def test_the_marks_are_those_of_the_plain_encoder_and_a_rerun_asks_nothing(finished, llama, sae):
    with Server(first_option) as server:
        naming = FEW | {"endpoint": server.url, "model": "m"}
        assert estimate(Plan(Study.model_validate(finished | {"naming": naming}))).cost.requests
        result, done = run(finished, naming=naming)
        asked = server.asked.total()
        assert not run(finished, naming=naming)[1]
    assert (done["Marking"], done["Capturing"], server.asked.total()) == (12, 0, asked)
    assert result.table("names")["name"].to_pylist() == ["a name"] * 2
    reference, expected = plain.Plain(llama, sae, 2, 48), set()
    texts = result.documents("web", "tiny-sae")["text"].to_pylist()
    for text, (latents, _) in zip(texts, reference.latents(texts), strict=True):
        for own in latents[:, FEW["concepts"]].T:
            start = max(min(own.argmax() - 8, len(own) - 16), 0)
            ids, marked = reference.ids(text)[0, start : start + 16], own[start : start + 16]
            expected.add(reference.tokenizer.decode(ids[marked > 0.3 * own.max()]))
    windows = [json.loads(w) for text in server.asked if "⟦" in text for w in text.splitlines()]
    assert len(windows) == 12
    assert {"".join(re.findall("⟦(.*?)⟧", window)) for window in windows} <= expected - {""}
    shown = CliRunner().invoke(app, ["show", finished["output"], "3", "--sae", "tiny-sae"]).output
    assert "Model-labelled by m from web" in shown
    assert "names" not in run(finished)[0].tables


def test_a_failing_endpoint_leaves_the_statistics_and_their_report(finished):
    with Server(first_option, lambda *_: 404) as server, pytest.raises(UserError, match="404"):
        run(finished, naming=FEW | {"endpoint": server.url, "model": "m"})
    assert Run(finished["output"]).folder.exists("report.html")


def test_a_local_model_is_asked_on_the_cluster(finished, tmp_path):
    words = tiny.tokenizer(eos=tiny.TURN)
    words.chat_template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    model = tiny.save_model(tmp_path / "chat", words=words, max_position_embeddings=2000)
    naming = FEW | {"model": model, "attempts": 2, "engine": "transformers"}
    result, done = run(finished, naming=naming)
    costs = result.table("naming_costs").to_pylist()[0]
    assert done["Asking for names"] == costs["questions"] == 2
    assert costs["requests"] == costs["answered"] + costs["cut_off"] + costs["malformed"] >= 2


def test_steering_changes_the_rollouts_as_a_plain_hook_does(first, llama, sae):
    documents = first[1].folder.read_parquet(
        first[1].manifest.dictionaries["tiny-sae"].sets["steered"].parts[0].texts
    )
    reference = plain.Plain(llama, sae, 2, 48)
    rollouts = [torch.tensor([[0, *ids]]) for ids in documents["generated"].to_pylist() if ids]

    def loss():
        return np.mean([reference.model(ids, labels=ids).loss.item() for ids in rollouts])

    unsteered, row = loss(), reference.sae.W_dec[3].detach()
    norm = reference.activations(tiny.calibration_texts()[0]).norm(dim=1).median()
    push = 2 * norm * row / row.norm()
    reference.model.model.layers[1].register_forward_hook(lambda _, given, out: out + push)
    assert loss() < unsteered - 0.2
    assert set(first[1].table("rollouts")["steer"].to_pylist()) == {"concept 3 +2"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"naming": {"model": "m", "concepts": [128]}}, "no concept 128"),
        ({"naming": {"model": "m", "sae": "tiny"}}, "Did you mean 'tiny-sae'"),
        ({"engine": "vllm"}, "vLLM cannot steer"),
        ({"annotator": "nowhere"}, "holds no finished atlas"),
    ],
)
def test_mistakes_show_before_any_work(first, change, message):
    with pytest.raises(UserError, match=message):
        Plan(Study.model_validate(first[0] | change))


def test_an_annotators_chi_is_that_of_its_chunks_weighted_by_length(first):
    annotator = Annotator(find_annotator(first[0]["annotator"]))
    means = []
    for text in first[1].documents("web", "library")["text"].to_pylist():
        offsets = annotator.tokenizer.encode(text).offsets[:48]
        ((spans, probabilities),) = annotator.annotate([text[: offsets[-1][1]]])
        chunks = [max(sum(spans[:, 0] <= start) - 1, 0) for start, _ in offsets]
        means.append(probabilities.toarray()[chunks].mean(0))
    assert np.count_nonzero(means) > 100
    np.testing.assert_allclose(first[1].firings("web", "library").toarray(), means, 2e-3, 1e-6)
    np.testing.assert_allclose(chi_of(first[1], "web", "library"), plain.chi(np.array(means)), 2e-3)


def test_latents_are_matched_with_library_concepts_by_their_documents(first):
    result, by_id = first[1], {}
    for name in result.dictionaries:
        ids = [i for s in result.sets for i in result.documents(s, name)["id"].to_pylist()]
        rows = np.vstack([result.firings(s, name).toarray() for s in result.sets])
        by_id[name] = dict(zip(ids, rows, strict=True))
    shared = sorted(by_id["library"].keys() & by_id["tiny-sae"].keys())
    own, other = (np.array([each[i] for i in shared]) for each in by_id.values())
    with np.errstate(invalid="ignore"):
        r = np.corrcoef(own.T**0.5, other.T**0.5)[:128, 128:]
    r[(own > 0).T.astype(int) @ (other > 0) < 5] = -1
    matches = Results(result, "tiny-sae").columns("matches")
    assert len(matches) > 100
    np.testing.assert_allclose(matches["correlation"], r.max(1)[matches["concept"]], atol=1e-4)
    assert matches["other_concept"].tolist() == r.argmax(1)[matches["concept"]].tolist()


def test_an_annotator_alone_needs_no_model_and_says_what_does_not_apply(finished, tmp_path):
    sets = {"web": finished["sets"]["web"], "news": corpus(tmp_path / "news.jsonl", 60, 1)}
    result, done = run(
        finished, sae=[], sets=sets, held_out=0.5, report={"examples": True, "figures": False}
    )
    assert (done["Annotating"], done["Calibrating"], done["Capturing"]) == (60, 0, 0)
    omitted = result.table("omissions").filter(pc.match_substring(pc.field("reason"), "not apply"))
    left_out = " ".join(omitted["statistic"].to_pylist())
    assert all(each in left_out for each in ("peak tokens", "peak types", "garbled_removed"))
    assert not len(result.table("peak_tokens"))
    assert 'by-model">concept ' in result.folder.read("report.html").decode()
