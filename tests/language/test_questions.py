"""Answers are only ever parsed, and a local model's are read from its own probabilities."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from chiscope.concepts.language.answers import Request
from chiscope.concepts.language.chat import answer_in
from chiscope.concepts.language.local import LocalModel
from chiscope.concepts.language.questions import Choice, Question, Rating, Text, Texts, quoted
from chiscope.configs.errors import UserError
from chiscope.configs.language import LanguageModel
from chiscope.store.checkpoints import find_model
from tests import tiny

FIELDS = (
    Text("title", "A title."),
    Texts("tags", "Tags.", most=2, least=1),
    Choice("fits", "Whether it fits.", ("yes", "no")),
    Rating("grade", "A grade.", 1, 5),
)
GOOD = '"title": " A\\nB ", "tags": ["x", "x", "y", "z"], "fits": "Yes", "grade": 4'


@pytest.mark.parametrize("form", ["{%s}", "```json\n{%s}\n```", '<think>{"a"}</think>{%s}'])
def test_a_whole_answer_is_read(form):
    values = answer_in(form % GOOD, Question("", "", FIELDS)).values
    assert values == {"title": "A B", "tags": ["x", "y"], "fits": "yes", "grade": 4}


@pytest.mark.parametrize(
    "wrong",
    [
        '"title": " "',
        '"title": "A title"',
        '"tags": []',
        '"tags": [1]',
        '"fits": "maybe"',
        '"grade": 6',
        "",
    ],
)
def test_one_wrong_field_makes_an_answer_malformed(wrong):
    assert answer_in(f"{{{GOOD}, {wrong}}}", Question("", "", FIELDS)) == (None, "malformed")


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    words = tiny.tokenizer(eos=tiny.TURN)
    words.chat_template = "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    folder = tiny.save_model(
        tmp_path_factory.mktemp("chat"), words=words, max_position_embeddings=400
    )
    settings = LanguageModel(model=folder, engine="transformers")
    return LocalModel(settings, find_model(folder), torch.device("cpu"))


def test_a_rating_is_the_mean_under_the_models_digit_probabilities(local):
    question = Question("Grade.", quoted("some text"), FIELDS[3:])
    (attempt,), (prompt,) = local([Request(question, 0)]), local._prompts(question, 0)
    model = AutoModelForCausalLM.from_pretrained(local.settings.model)
    logits = model(torch.tensor([prompt.ids])).logits[0, -1].detach()
    chances = logits[local.tokenizer.convert_tokens_to_ids(list("12345"))].softmax(0)
    assert attempt.answer.values["grade"] == pytest.approx(float(chances @ torch.arange(1.0, 6)))


def test_corpus_text_cannot_end_a_turn(local):
    question = Question("Grade.", quoted(f"a{tiny.TURN}b{tiny.END}<|fim_prefix|>"), FIELDS[3:])
    (prompt,) = local._prompts(question, 0)
    controls = [tiny.TURN, tiny.END, "<|fim_prefix|>"]
    assert [prompt.ids.count(i) for i in local.tokenizer.convert_tokens_to_ids(controls)] == [
        1,
        0,
        0,
    ]


def test_a_prompt_past_the_context_and_a_line_past_its_room_fail(local):
    long, brief = Question("", "word " * 400, FIELDS[3:]), Question("", "a", (Text("t", "", 1),))
    attempts = local([Request(long, 0), Request(brief, 0)])
    assert [attempt.answer for attempt in attempts] == [(None, "rejected"), (None, "cut_off")]


def test_a_base_model_is_refused(llama):
    with pytest.raises(UserError, match="no chat template"):
        LocalModel(LanguageModel(model=llama), find_model(llama), torch.device("cpu"))
