import numpy as np
import pytest
import typer
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from typer.testing import CliRunner

from chiscope.cli.show import show
from chiscope.store.examples import strongest_examples
from chiscope.store.windows import split_text
from tests import synthetic
from tests.report.runs import RAISED, SILENCED

POPULATION = synthetic.Population(96, l0=2)


def stored(tmp_path, sample):
    samples = {"a": sample, "b": sample[:1]}
    folder, _, dictionary = synthetic.stored_study(tmp_path, POPULATION, samples, 140, held_out="b")
    return folder, dictionary


def plainly(sample, concept):
    """Every document's example, the strongest first."""
    found = []
    for means, counted, ids in zip(sample.means, sample.window_tokens, sample.tokens, strict=True):
        window = means[:, concept].argmax()
        if means[window, concept]:
            at = window * POPULATION.window + concept % counted[window]
            start = max(min(at - 16, len(ids) - 32), 0)
            parts = (ids[start:at], ids[at : at + 1], ids[at + 1 : start + 32])
            texts = ["".join(synthetic.WORDS[token] for token in part) for part in parts]
            found.append((means[window, concept], texts))
    return sorted(found, reverse=True)


def test_examples_equal_a_plain_search(tmp_path):
    sample = POPULATION.draw(300, 0)
    found = strongest_examples(*stored(tmp_path, sample), "a", range(0, 96, 2), 3)
    assert found.documents == 300
    assert set(found.by_concept) == {c for c in range(0, 96, 2) if sample.means[..., c].any()}
    for concept, own in found.by_concept.items():
        expected = plainly(sample, concept)
        # Records keep 7 bits of a peak, so near ties may swap.
        assert [e.peak for e in own] == pytest.approx([peak for peak, _ in expected[:3]], rel=0.01)
        assert all(list(e[1:]) in [texts for _, texts in expected] for e in own)


def test_a_repeated_text_is_quoted_once(tmp_path):
    sample = POPULATION.draw(1, 0)[[0] * 200]
    found = strongest_examples(*stored(tmp_path, sample), "a", range(96), 3)
    assert {len(own) for own in found.by_concept.values()} == {1}


def test_a_search_stops_early_unless_the_concept_is_rare(tmp_path):
    sample = POPULATION.draw(300, 0)
    sample.means[:, 0, 0], sample.means[:, :, 1] = 1, 0
    sample.means[-1, 0, 1] = 1
    arguments = (*stored(tmp_path, sample), "a")
    assert strongest_examples(*arguments, [0], 3, enough=100).documents == 128
    assert len(strongest_examples(*arguments, [1], 3, enough=100).by_concept[1]) == 1


@pytest.mark.parametrize("place", [1, 2])
def test_a_peak_inside_a_character_marks_all_of_it(place):
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer = Tokenizer(models.BPE({byte: i for i, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    window = np.array([tokenizer.encode("aéb").ids])
    assert split_text(tokenizer, window, [(place, place + 1)]) == [["a", "é", "b"]]


def run_show(*arguments):
    app = typer.Typer()
    app.command()(show)
    return CliRunner().invoke(app, list(map(str, arguments)))


def test_show_prints_each_sets_windows(study):
    output = run_show(study.folder.url(), SILENCED, "--count", 2).output
    assert "model: χ 0, fires in 0 of 200 documents" in output
    assert output.count("«") == 6
    assert run_show(study.folder.url(), RAISED, "--set", "model").output.count("«") == 5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([256], "from 0 to 255"), ([0, "--set", "modl"], "'model'?"), ([0, "--sae", "x"], "no SAE")],
)
def test_show_names_mistakes(study, arguments, message):
    assert message in str(run_show(study.folder.url(), *arguments).exception)
