import pytest
from transformers import AutoTokenizer

from chiscope.capture.calibration import calibrate
from chiscope.capture.settings import Request
from chiscope.capture.tokens import DocumentTokenizer
from chiscope.configs.errors import UserError
from chiscope.store.checkpoints import find_model, find_sae
from tests import tiny
from tests.capturing import CPU, Captured, assert_same_means, plan_of
from tests.plain import Plain

TEXTS = tiny.texts(6)


@pytest.mark.parametrize(
    ("bos", "prepend_bos", "prepended"),
    [
        (None, True, []),
        (tiny.END, True, [0]),
        ("<s>", True, [2]),
        ("<s>", False, []),
        ("<s>", None, [2]),
    ],
)
def test_a_bos_is_prepended_as_in_training_and_never_counted(tmp_path, bos, prepend_bos, prepended):
    model = tiny.save_model(
        tmp_path / "model", words=tiny.tokenizer(bos=bos, adds_bos=bos == "<s>")
    )
    sae = tiny.save_sae(tmp_path / "sae", metadata={"prepend_bos": prepend_bos})
    captured, plain = (
        Captured(plan_of(model, sae), TEXTS),
        Plain(model, sae, 2, 64, bos=bool(prepended)),
    )
    own = plain.tokenizer.encode(TEXTS[0], add_special_tokens=False)
    assert captured.column("tokens")[0] == (prepended + own)[:64]
    assert captured.column("window_tokens")[0][0] == 16 - len(prepended)
    assert_same_means(captured.means(), plain.means(TEXTS))


@pytest.mark.parametrize("control", [tiny.END, "<|fim_prefix|>", "<s>"])
def test_a_control_token_in_the_text_stays_text(llama, control):
    tokenizer = DocumentTokenizer(find_model(llama), 64, prepend_bos=False)
    ([ids], _) = tokenizer([f"a {control} b"])
    assert tokenizer.backend.token_to_id(control) not in ids
    assert tokenizer.backend.decode(ids) == f"a {control} b"


@pytest.mark.parametrize(
    "text", [" ".join(TEXTS) * 50, "a" + " " * 20_000 + "b", "é" * 9000, "short"]
)
def test_tokenizing_only_the_start_gives_the_same_tokens(llama, text):
    whole = AutoTokenizer.from_pretrained(llama).encode(text)
    ([ids], [cut]) = DocumentTokenizer(find_model(llama), 100, prepend_bos=False)([text])
    assert (ids.tolist(), cut) == (whole[:100], len(whole) > 100)


def test_max_tokens_follows_the_model_unless_it_is_set(llama, sae):
    model, found = find_model(llama), find_sae(sae)
    assert (
        calibrate(Request(model, found, 1024, False, "auto"), CPU).calibration.mode.max_tokens
        == 160
    )
    with pytest.raises(UserError, match="1,024 is more than the 160 positions"):
        calibrate(Request(model, found, 1024, True, "auto"), CPU)
