import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from scipy import stats
from typer.testing import CliRunner

from chiscope.cli.saes import commands
from chiscope.cluster.steering import run_steering
from chiscope.concepts.steering.experiment import Experiment
from chiscope.concepts.steering.results import SCHEMAS, Design
from chiscope.configs.bundled import configs_of
from chiscope.configs.errors import UserError
from chiscope.configs.loading import load
from chiscope.configs.steering import Edit, Steering
from tests import studies, tiny
from tests.test_package import words_in

PAIRS = list(zip(tiny.texts(6, 1, (2, 6)), tiny.texts(6, 2, (2, 6)), strict=True))


@pytest.mark.usefixtures("warm_actors")
def test_an_experiment_ranks_confirms_and_steers_and_reruns_only_what_is_new(tmp_path, sae):
    file = tiny.write_jsonl(tmp_path / "p.jsonl", [{"first": a, "second": b} for a, b in PAIRS])
    settings = {"output": str(tmp_path / "out"), "sae": sae, "pairs": file, "check_fit": False}
    settings |= {"top": 3, "steered": 2, "controls": 1, "strengths": [-0.5, 0.5]}
    folder = tmp_path / "out/steering"

    def run(**changes):
        work = studies.Work()
        return run_steering(Steering(**settings | changes), work).tables, work.done

    tables, done = run()
    assert done == {"Ranking": 2, "Editing": 3 + 3 * 2}
    assert pq.read_table(folder / "concepts.parquet") == tables["concepts"]
    assert (folder / "response.png").read_bytes().startswith(b"\x89PNG")
    assert (np.diff(np.abs(tables["concepts"]["estimate"])) <= 0).all()
    assert tables["concepts"]["effect"].is_valid().to_pylist() == [True] * 3 + [False] * 125

    experiment = Experiment.of(sae, PAIRS, check_fit=False)
    top, pushed = tables["concepts"].to_pylist()[0], tables["response"].to_pylist()[1]
    for row, edit in ((top, {"ablate": True}), (pushed, {"strength": 0.5})):
        edited = experiment.scores(Edit(concept=top["concept"], **edit))["preference"]
        test = stats.ttest_rel(edited, experiment.scores()["preference"]).confidence_interval()
        ours = [row["effect_low"], row["effect"], row["effect_high"]]
        assert ours == pytest.approx([test.low, np.mean(test), test.high], abs=1e-3)

    assert run(strengths=[-0.5, 0.5, 1])[1] == {"Editing": 3}
    next(folder.glob("trials/*/unedited.parquet")).write_bytes(b"cut off")
    assert run()[1] == {"Ranking": 1}

    tiny.write_jsonl(tmp_path / "p.jsonl", [{"first": "one", "second": "[bold]two"}])
    config = studies.write_study(tmp_path / "steer.yaml", settings)
    printed = CliRunner().invoke(commands, ["steer", config, "steered=0"], catch_exceptions=False)
    assert "of 1 pairs" in printed.output
    assert pq.read_table(folder / "pairs.parquet")["second"].to_pylist() == ["[bold]two"]
    assert not (folder / "response.png").exists()


def test_the_design_follows_the_ranking_and_skips_silent_concepts():
    estimates = pa.table(
        {
            "concept": range(6),
            "estimate": [0, 0.1, -0.5, 0, 0.3, 0],
            "magnitude": [0, 0.9, 0.5, 0, 0.3, 0],
            "firing_pairs": [0, 2, 2, 0, 1, 0],
        }
    )

    def design(**given):
        return Design.of(Steering(output="o", sae="s", pairs="p", **given), estimates)

    assert [edit.concept for edit in design().ablations] == [2, 4, 1]
    assert [edit.concept for edit in design(rank_by="magnitude", top=2).ablations] == [1, 2]
    asked = design(top=1, steered=1, concepts=[5], controls=9, strengths=[0, 1])
    assert [edit.concept for edit in asked.additions][:2] == [2, 5]
    assert sorted(asked.controls) == [0, 1, 3, 4]
    with pytest.raises(UserError, match="there is no concept 6"):
        design(concepts=6)


def test_the_bundled_configs_load_and_the_docs_name_every_setting_and_column():
    assert [load(Steering, "steer", name).pairs for name in configs_of("steer")] == [
        ["chiscope:binomials"]
    ] * 2
    columns = {name for table, schema in SCHEMAS.items() for name in (table, *schema.names)}
    assert not {*Steering.model_fields, *Edit.model_fields, *columns} - words_in("steering.md")
