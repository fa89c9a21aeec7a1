"""A newcomer's mistakes are refused by every command, before anything is written."""

import pytest
from typer.testing import CliRunner

from chiscope.cli.commands import app
from chiscope.configs.bundled import configs_of
from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder
from chiscope.store.output import Output
from tests import tiny


def refusal(*arguments):
    with pytest.raises(UserError) as caught:
        CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    return str(caught.value)


@pytest.mark.parametrize(
    ("command", "right", "name"),
    [
        ("train-sae", "run", "demo"),
        ("steer", "rollouts", "demo-rollouts"),
        ("run", "steer", "demo"),
    ],
)
def test_another_commands_config_is_named_as_such(command, right, name):
    assert f"is for `chiscope {right}`" in refusal(command, configs_of(right)[name])


def test_another_commands_folder_is_left_alone(tmp_path, llama):
    Output.claim(Folder(tmp_path), command="steer")
    for arguments in (("plan", "demo"), ("train-sae", "demo-sae", f"model={llama}")):
        assert "an output of `chiscope steer`" in refusal(*arguments, f"output={tmp_path}")
    assert "`chiscope steer` made it" in refusal("report", tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["chiscope.json"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train-sae", "demo-sae", "model={model}", "corpus={texts}"], "no field 'text'"),
        (["rollouts", "demo-rollouts", "model={model}", "prompts={texts}"], "no field 'text'"),
        (["steer", "demo", "sae={sae}", "concepts=128"], "there is no concept 128"),
        (["run", "demo", "reuse={texts}x"], "holds no run of a study"),
    ],
)
def test_a_mistake_leaves_no_folder(tmp_path, llama, sae, arguments, message):
    texts = tiny.write_jsonl(tmp_path / "a.jsonl", [{"texts": "a b c"}])
    given = [each.format(model=llama, texts=texts, sae=sae) for each in arguments]
    assert message in refusal(*given, f"output={tmp_path / 'run'}")
    assert not (tmp_path / "run").exists()


def test_a_config_in_place_of_an_output_is_said_to_be_a_file():
    assert "is a file" in refusal("status", configs_of("run")["demo"])
