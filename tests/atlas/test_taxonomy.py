"""Outlines as users save them, and the descent through one."""

import gzip
import json

import numpy as np
import pytest

from chiscope.concepts.atlas.outline import read_outline
from chiscope.concepts.atlas.taxonomy import STAY, Taxonomy
from chiscope.concepts.atlas.work import Model
from chiscope.concepts.language.questions import Answer
from chiscope.configs.errors import UserError

RANGES = {
    "QA": [
        {"id": "QA76", "parents": ["QA71-90", "QA1-939"], "prefix": "QA", "subject": "Software"},
        {"id": "QA1-939", "parents": [], "prefix": "QA", "subject": "Mathematics"},
        {"id": "QA71-90", "parents": ["QA1-939"], "prefix": "QA", "subject": "Machines.   Tools"},
    ],
    "M": [{"id": "M1-5000", "parents": [], "prefix": "M", "subject": "Scores"}],
}
SOFTWARE = ["Q Science", "QA1-939 Mathematics", "QA71-90 Machines. Tools", "QA76 Software"]


@pytest.fixture
def taxonomy(tmp_path):
    file = tmp_path / "outline.json.gz"
    file.write_bytes(gzip.compress(json.dumps(RANGES, indent=2).encode("utf-8-sig")))
    return Taxonomy(read_outline(str(file)))


def place(taxonomy, nearest, candidates, ask=None):
    """Each concept's vector is that of one class's text."""
    classes = np.eye(len(taxonomy.texts), dtype=np.float32)
    vectors = classes[[taxonomy.texts.index(text) for text in nearest]]
    return taxonomy.place(nearest, vectors, classes, Model("", "", ask), candidates)


def test_the_built_in_classes_are_the_library_of_congress_letters():
    assert "".join(node.id for node in read_outline(None)) == "ABCDEFGHJKLMNPQRSTUVZ"


def test_one_candidate_follows_the_nearest_class_and_asks_nothing(taxonomy):
    nearest = ["Software (Machines. Tools)", "Mathematics (Science)", "concerts"]
    assert place(taxonomy, nearest, 1) == [SOFTWARE, SOFTWARE[:2], ["M Music"]]


def test_the_model_overrules_the_embedding_and_may_stop(taxonomy):
    def ask(topic, questions):
        wanted = [*SOFTWARE[:2], STAY]
        return [
            Answer({"class": next(o for o in wanted if o in q.fields[0].options)})
            for q in questions
        ]

    assert place(taxonomy, ["Scores (Music)"], 21, ask) == [SOFTWARE[:2]]


def test_a_failed_answer_leaves_the_nearest_class(taxonomy):
    def ask(topic, questions):
        return [Answer(None, "refused")] * len(questions)

    assert place(taxonomy, ["Software (Machines. Tools)"], 3, ask) == [SOFTWARE]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "id,subject,parent\n1,Food,\n2,Cafés,1\n"),
        ("excel.csv", "\ufeffMy classes\r\nID;Subject;Parent\r\n2;Cafés;1\r\n;;\r\n1;Food;\r\n"),
        ("a.jsonl", '{"id": 1, "subject": "Food"}\n{"id": 2, "subject": "Cafés", "parent": 1}\n'),
        (
            "a.json",
            '[{"id":1,"subject":"Food","parent":NaN},{"id":2,"subject":"Cafés","parent":1.0}]',
        ),
        ("a.json", '[{"id": 1, "subject": "Food"}, {"id": 2, "subject": "Cafés", "parents": [1]}]'),
    ],
)
def test_every_form_of_an_outline_gives_the_same_tree(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    nodes = read_outline(str(tmp_path / name))
    assert [(node.title, node.parent) for node in nodes] == [("1 Food", None), ("2 Cafés", "1")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,subject,parent\n1,A,2\n2,B,1\n", "is its own ancestor"),
        ("a.csv", "id,subject,parent\n1,A,7\n", "no class has the id '7'"),
        ("a.csv", "id,subject\n1,A\n1,B\n", "'1' appears twice"),
        ("a.csv", "id,subject\n1,A\n2,\n", "class 2 has no `subject`"),
        ("a.csv", "id,title\n1,A\n", "no column 'subject'"),
        (
            "a.csv",
            "subject,parent\n0,\n" + "".join(f"{i + 1},{i}\n" for i in range(40)),
            "32 levels",
        ),
        ("a.json", '{"A": ["x"]}', "each class is a row"),
        ("a.json", "[]", "no classes"),
        ("a.json", '{"A": [', "cut off"),
        ("a.txt", "Science", "use JSON"),
    ],
)
def test_a_bad_outline_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_outline(str(tmp_path / name))
