import io
import uuid
import zipfile

import pytest
import torch
from sae_lens import SAE
from safetensors.torch import load
from transformers import AutoModelForCausalLM

from chiscope.capture.settings import Mode
from chiscope.concepts.training import audit
from chiscope.concepts.training.contexts import split_corpus
from chiscope.concepts.training.learner import Learner
from chiscope.concepts.training.plan import HISTORY, META, WEIGHTS
from chiscope.concepts.training.publishing import check_place, publish
from chiscope.concepts.training.run import train
from chiscope.configs.errors import UserError
from chiscope.configs.training import Recipe
from chiscope.store.folder import DamagedFile, Folder
from tests import tiny
from tests.training.plans import CPU, TINY, plan_of


@pytest.fixture(scope="module")
def trained(tmp_path_factory, llama):
    folder = Folder(tmp_path_factory.mktemp("trained"))
    plan = plan_of(folder, llama)
    train(folder, plan, CPU, 600)
    return folder, plan, folder.read_json(plan.trained_file(META))


def interrupted(monkeypatch, folder, plan, steps):
    step = Learner.step

    def step_or_die(learner, batch):
        if learner.trainer.n_training_steps == steps:
            raise KeyboardInterrupt
        step(learner, batch)

    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", step_or_die)
        with pytest.raises(KeyboardInterrupt):
            train(folder, plan, CPU, 0)


@torch.no_grad()
def test_the_audit_is_what_plain_saelens_and_transformers_measure(trained, llama):
    folder, plan, meta = trained
    sae = SAE.load_from_disk(folder.url(plan.trained_file("")))
    model = AutoModelForCausalLM.from_pretrained(llama)
    held_out = split_corpus(folder, plan, Mode(48, False, "packed", "float32")).validation
    rows = [torch.tensor(ids).long()[None] for ids in held_out]
    x = torch.cat([model(ids, output_hidden_states=True).hidden_states[2][0] for ids in rows])
    explained = 1 - (x - sae(x)).square().sum() / (x - x.mean(0)).square().sum()
    fires = sae.encode(x) > 0
    assert sae.cfg.architecture() == "jumprelu"
    assert meta["explained_variance"] == pytest.approx(float(explained), abs=1e-3)
    assert meta["l0"] == pytest.approx(float(fires.sum(1).float().mean()), abs=0.02)
    assert meta["dead_latents"] == int((~fires.any(0)).sum())
    assert (meta["stop_reason"], meta["tokens"]) == ("token cap", 6400)

    def loss(change):
        with model.model.layers[1].register_forward_hook(lambda _, args, x: change(x)):
            sums = [
                model(ids, labels=ids).loss * (ids.numel() - 1) for ids in rows if ids.numel() > 1
            ]
        return float(sum(sums)) / sum(ids.numel() - 1 for ids in rows)

    plain = {"clean": loss(lambda x: x), "spliced": loss(sae), "zeroed": loss(torch.zeros_like)}
    assert {key: meta["loss"][key] for key in plain} == pytest.approx(plain, abs=1e-3)


def test_it_learns_and_the_curve_ends_at_the_export(trained):
    folder, plan, meta = trained
    history = folder.read_json(plan.trained_file(HISTORY))["history"]
    assert [each["tokens"] for each in history] == [1280, 2560, 3840, 5120, 6400]
    assert history[-1]["explained_variance"] > history[0]["explained_variance"] + 0.03
    assert history[-1]["explained_variance"] == pytest.approx(meta["explained_variance"], abs=1e-3)
    assert meta["l0"] == pytest.approx(8, rel=0.2)
    assert not folder.exists(plan.checkpoint_file)


def test_a_resumed_training_ends_with_the_same_weights_on_remote_storage(
    trained, llama, monkeypatch
):
    folder = Folder(f"memory://{uuid.uuid4().hex}")
    plan = plan_of(folder, llama)
    interrupted(monkeypatch, folder, plan, steps=45)
    steps, step = [], Learner.step
    monkeypatch.setattr(Learner, "step", lambda *given: steps.append(step(*given)))
    train(folder, plan, CPU, 600)
    assert len(steps) == 55
    for name in (WEIGHTS, HISTORY):
        assert folder.read(plan.trained_file(name)) == trained[0].read(plan.trained_file(name))


def test_damaged_and_newer_checkpoints_are_not_resumed(tmp_path, llama, monkeypatch):
    folder = Folder(tmp_path)
    plan = plan_of(folder, llama)
    interrupted(monkeypatch, folder, plan, steps=1)
    content = bytearray(folder.read(plan.checkpoint_file))
    content[len(content) // 2] ^= 1
    folder.write(plan.checkpoint_file, bytes(content))
    with pytest.raises(DamagedFile):
        train(folder, plan, CPU, 600)
    with zipfile.ZipFile(newer := io.BytesIO(), "w") as archive:
        archive.writestr("state.json", '{"chiscope_format": 99}')
    folder.write(plan.checkpoint_file, newer.getvalue())
    with pytest.raises(UserError, match="Upgrade chiscope"):
        train(folder, plan, CPU, 600)


def test_a_plateau_stops_the_run_at_its_floor(tmp_path):
    """The model has a BOS, blocks that norm their output, and fewer positions than `context`."""
    folder, words = Folder(tmp_path / "run"), tiny.tokenizer(bos="<s>", adds_bos=True)
    model = tiny.save_model(tmp_path / "model", "opt_post_norm", words=words)
    rule = {"min_gain": 1, "patience": 1, "floor_tokens": 3000}
    plan = plan_of(folder, model, context=1024, autocast=True, **rule)
    train(folder, plan, CPU, 600)
    meta = folder.read_json(plan.trained_file(META))
    assert (meta["stop_reason"], meta["tokens"]) == ("validation plateau", 3840)
    described = SAE.load_from_disk(folder.url(plan.trained_file(""))).cfg.metadata
    assert (described.prepend_bos, described.context_size) == (True, 160)


def learner_after(steps, **settings):
    learner = Learner(Recipe(**TINY | settings), 32, 0, CPU)
    generator, rates = torch.Generator().manual_seed(0), []
    learner.sae.b_enc.data[:16] = -3  # which silences them
    for _ in range(steps):
        rates.append(learner.trainer.optimizer.param_groups[0]["lr"])
        learner.step(50 + 10 * torch.randn(64, 32, generator=generator))
    return learner, rates


def test_the_rate_warms_up_and_decays_and_dead_latents_get_a_gradient():
    learner, rates = learner_after(100)
    assert [rates[i] for i in (0, 9, 55, 99)] == pytest.approx(
        [5e-4, 5e-3, 2.75e-3, 5e-4], rel=0.01
    )
    assert learner.trainer.optimizer.param_groups[0]["betas"] == (0.9, 0.9999)
    assert (learner.sae.b_enc[:16] != -3).all()
    assert (learner_after(20, aux_coefficient=0)[0].sae.b_enc[:16] == -3).all()


@pytest.mark.parametrize("weight", ["threshold", "W_enc", "W_dec", "b_dec"])
def test_a_wrong_export_is_caught(tmp_path, weight):
    learner = learner_after(30)[0]
    learner.export(tmp_path, {})
    sae, batches = SAE.load_from_disk(tmp_path), [50 + 10 * torch.randn(512, 32)]
    assert audit.verify(sae, learner.reconstruct, batches, 512).tokens == 512
    getattr(sae, weight).data *= 1.05
    with pytest.raises(RuntimeError, match="differs"):
        audit.verify(sae, learner.reconstruct, batches, 512)


def test_divergence_is_named(tmp_path, llama):
    with pytest.raises(UserError, match="Lower learning_rate"):
        train(Folder(tmp_path), plan_of(Folder(tmp_path), llama, learning_rate=1e30), CPU, 600)


def test_publishing_replaces_its_own_sae_and_no_other(trained, llama):
    folder, plan, _ = trained
    other = plan_of(folder, llama, cap_tokens=640)
    train(folder, other, CPU, 600)
    for each in (other, plan):
        check_place(folder, "named")
        publish(folder, each, "named")
        ours, stored = (
            load(folder.read(name)) for name in (f"named/{WEIGHTS}", each.trained_file(WEIGHTS))
        )
        assert torch.equal(ours["W_dec"], stored["W_dec"])
    assert folder.read("named/val_history.png").startswith(b"\x89PNG")
    tiny.save_sae(folder.url("named"))
    with pytest.raises(UserError, match="did not train"):
        check_place(folder, "named")
