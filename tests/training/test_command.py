import json
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from huggingface_hub import constants

from chiscope.capture.saes import load_sae
from chiscope.cluster.training import train_saes
from chiscope.concepts.training.plateau import Measurement
from chiscope.configs.bundled import configs_of
from chiscope.configs.errors import UserError
from chiscope.configs.loading import load
from chiscope.configs.training import Training
from chiscope.store.checkpoints import find_sae
from tests import studies, tiny
from tests.test_package import words_in
from tests.training.plans import TEXTS, TINY


def settings_of(tmp_path, llama, **changes):
    corpus = {"files": str(tmp_path / "texts.jsonl")}
    if not Path(corpus["files"]).exists():
        tiny.write_jsonl(tmp_path / "texts.jsonl", TEXTS)
    given = {"output": str(tmp_path / "saes"), "corpus": corpus, "model": llama}
    return Training.model_validate(TINY | given | changes)


@pytest.mark.usefixtures("warm_actors")
def test_saes_train_once_and_run_in_a_study(tmp_path, llama):
    def done(**saes):
        work = studies.Work()
        return train_saes(settings_of(tmp_path, llama, saes=saes), work), work.done["Training"]

    early, late = {"hook": "model.layers.0"}, {"hook": "model.layers.2.mlp", "latents": 96}
    trained, tokens = done(early=early, late=late)
    assert tokens == 2 * 6400
    assert done(early=early, late=late) == (trained, 0)
    changed, tokens = done(early=early | {"cap_tokens": 3200}, late=late)
    assert (tokens, changed["early"].meta["tokens"]) == (3200, 3200)
    assert done(early=early, late=late) == (trained, 0)

    sets = {"web": studies.corpus(tmp_path / "web.jsonl", 40)}
    settings = studies.settings_of(tmp_path / "study", trained["early"].url, sets, check_fit=True)
    assert (studies.chi_of(studies.run(settings)[0], "web") > 0).sum() > 64


@pytest.mark.slow
@pytest.mark.usefixtures("ray_session")
def test_two_saes_train_side_by_side_and_outlive_their_actors(tmp_path, llama):
    saes = {"a": {"hook": "model.layers.0"}, "b": {}}
    given = {"saes": saes, "cap_tokens": 64_000, "floor_tokens": 64_000, "checkpoint_minutes": 0.01}
    settings = settings_of(tmp_path, llama, cluster={"max_replicas": 2}, **given)
    work, killed = studies.Work(), []

    def kill():
        deadline = time.monotonic() + 120
        while (
            len(list(tmp_path.glob("saes/checkpoints/*.zip"))) < 2 and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if "ray::Worker.run" in " ".join(process.cmdline()):
                    process.kill()
                    killed.append(process.pid)

    threading.Thread(target=kill, daemon=True).start()
    trained = train_saes(settings, work)
    assert len(killed) == 2
    assert sum("its actor died" in note for note in work.notes) == 2
    for each in trained.values():
        history = json.loads(Path(each.url, "val_history.json").read_text())["history"]
        assert [row["tokens"] for row in history] == list(range(1280, 64_001, 1280))


def test_the_defaults_are_the_published_protocol():
    recipes = load(Training, "train-sae", "binomial-saes").recipes()
    assert [int(r.hook.split(".")[1]) for r in recipes.values()] == [8, 16, 16, 8, 10, 11]
    protocol = {"expansion": 32, "k": 64, "learning_rate": 1e-4, "adam_beta2": 0.9999}
    protocol |= {"context": 1024, "validation_tokens": 2e6, "patience": 3, "min_gain": 0.0005}
    protocol |= {"floor_tokens": 64e6, "cap_tokens": 400e6}
    for name, recipe in recipes.items():
        assert recipe.model_dump(include=set(protocol)) == protocol
        assert load(Training, "train-sae", name).recipes() == {name: recipe}


def test_every_bundled_config_loads_and_one_has_the_bundled_saes_shape():
    configs = {name: load(Training, "train-sae", name) for name in configs_of("train-sae")}
    (recipe,) = configs["smollm2-135m-l12"].recipes().values()
    config = load_sae(find_sae("chiscope:smollm2-135m-l12")).cfg
    described = (config.metadata.model_name, config.metadata.hook_name, config.d_sae)
    assert (recipe.model, recipe.hook, recipe.latents) == described


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("hook=null", "hook is required"),
        ("k=5000", "more than the 2048 latents"),
        ("cap_tokens=10", "cap_tokens is less than batch_tokens"),
        ("warmup_steps=1e6", "warmup_steps: training has only"),
        ("saes={a/b: {}}", "names a folder"),
        ("saes={a: {}, A: {}}", "only by case"),
        ("saes={texts: {}}", "is taken"),
        ("saes.a.learning_rat=1", "Did you mean 'learning_rate'"),
    ],
)
def test_mistakes_are_named_before_any_work(tmp_path, override, message):
    with pytest.raises(UserError, match=message):
        train_saes(load(Training, "train-sae", "demo-sae", [f"output={tmp_path}/out", override]))
    assert not list(tmp_path.iterdir())


def test_an_sae_in_a_folder_of_a_hub_repository_is_found(tmp_path, monkeypatch):
    """The repository is in Hugging Face's cache, as after a download."""
    repository, commit = tmp_path / "models--someone--saes", "c" * 40
    for name, width in (("pythia-160m", 64), ("pythia-1.4b", 96)):
        described = {"model_revision": "step8"}
        folder = repository / "snapshots" / commit / name
        tiny.save_sae(folder, f"someone/{name}", width=width, metadata=described)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    small, large = find_sae("someone/saes:pythia-160m"), find_sae("someone/saes:pythia-1.4b")
    assert (load_sae(small).cfg.d_sae, load_sae(large).cfg.d_sae) == (64, 96)
    assert large.model == "someone/pythia-1.4b@step8"
    assert small.identity != large.identity
    tiny.save_sae(folder.with_name("bare"), hook=None)
    with pytest.raises(UserError, match="Add the hook to its name"):
        load_sae(bare := find_sae("someone/saes:bare"))
    hooked = find_sae("someone/saes:bare#blocks.8.hook_resid_pre")
    assert load_sae(hooked).cfg.metadata.hook_name == "blocks.8.hook_resid_pre"
    assert hooked.identity != bare.identity
    with pytest.raises(UserError, match=re.escape("owner/repository:folder")):
        find_sae("someone/saes/pythia-160m")


def test_the_docs_name_every_setting():
    assert not {*Training.model_fields, *Measurement._fields} - words_in("training.md")
