"""A stored annotator, as a study or batch annotation uses it."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from chiscope.concepts.atlas.annotator import Annotator
from chiscope.concepts.atlas.stored import MANIFEST, find_annotator
from chiscope.configs.errors import UserError
from chiscope.store.folder import Folder
from tests.atlas.annotators import save_tiny_annotator

CONCEPTS = {"Fruit": "apples pears plums", "Boats": "sails masts anchors", "Ice": "frost snow"}
TEXT = "Apples, pears and plums. Sails, masts and anchors."


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_tiny_annotator(tmp_path_factory.mktemp("atlas"), CONCEPTS, chunk_tokens=20)


def test_each_chunk_fires_its_own_concept(saved):
    blank, found = Annotator(find_annotator(saved)).annotate([" \n", TEXT])
    assert (blank.spans.shape, blank.probabilities.shape) == ((0, 2), (0, 5))
    assert [TEXT[a:b] for a, b in found.spans] == TEXT.replace(". ", ".|").split("|")
    assert (found.probabilities.toarray()[:, :3] > 0).tolist() == [[1, 0, 0], [0, 1, 0]]


def test_firings_are_the_probabilities_that_reach_the_threshold(saved):
    annotator, chunks = Annotator(find_annotator(saved)), ["pears", "snow on the masts", "so"]
    with torch.no_grad():
        vectors = [annotator.encoder.encode(c, normalize_embeddings=True) for c in chunks]
        plain = torch.sigmoid(annotator.heads(torch.tensor(np.array(vectors)))).numpy()
    assert 0 < (plain >= 0.5).sum() < plain.size
    fired = annotator.firings(chunks)
    np.testing.assert_allclose(fired.toarray(), plain * (plain >= 0.5), atol=1e-5)
    assert fired.nnz == (plain >= 0.5).sum()


def test_an_annotator_in_remote_storage_gives_the_same(saved):
    remote = save_tiny_annotator("memory://atlas-annotator", CONCEPTS, chunk_tokens=20)
    ours, theirs = (Annotator(find_annotator(url)).annotate([TEXT])[0] for url in (saved, remote))
    np.testing.assert_array_equal(ours.probabilities.toarray(), theirs.probabilities.toarray())


def test_outputs_and_directions_need_neither_torch_nor_the_extra(saved):
    script = f"""
import sys, numpy
from chiscope.concepts.atlas.stored import find_annotator
ref = find_annotator({saved!r})
assert ref.outputs()["name"].to_pylist()[:3] == {list(CONCEPTS)!r}
assert len(ref.outputs()) == len(ref.directions()) == ref.width == 5
assert numpy.allclose(numpy.linalg.norm(ref.directions(), axis=1), 1, atol=1e-2)
assert ref.tokenizer().encode("a").ids
assert not {{"torch", "faiss", "blingfire", "sentence_transformers"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_folder_without_an_annotator_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no finished atlas"):
        find_annotator(str(tmp_path))
    Folder(tmp_path).write_json(MANIFEST, {"annotator": None})
    with pytest.raises(UserError, match="annotator: null"):
        find_annotator(str(tmp_path))
