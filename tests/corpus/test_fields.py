import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chiscope.configs.errors import UserError
from tests.drawing import Drawing, draw, texts_of, write

ROWS = [
    {"text": "a", "meta": {"set": "Pile-CC", "year": 2020}, "ok": True},
    {"text": "b", "meta": {"set": "Github", "year": 2021}, "ok": False},
    {"text": "[REMOVED]", "meta": {"set": "Pile-CC", "year": 2021}, "ok": True},
    {"text": "d", "meta": None, "ok": None},
]
TURNS = [("system", "S"), ("user", "Q1"), ("assistant", "A1"), ("user", "Q2"), ("assistant", "A2")]
SHARE_GPT = {"system": "system", "user": "human", "assistant": "gpt"}


@pytest.fixture(params=["jsonl", "parquet", "csv"])
def rows_file(request, tmp_path):
    path = tmp_path / f"a.{request.param}"
    if request.param == "parquet":
        pq.write_table(pa.Table.from_pylist(ROWS), path)
        return path
    cells = "a,Pile-CC,2020.0,TRUE\nb,Github,2021.0,FALSE\n[REMOVED],Pile-CC,2021.0,TRUE\nd,,,\n"
    return write(path, f"text,meta.set,meta.year,ok\n{cells}" if request.param == "csv" else ROWS)


@pytest.mark.parametrize(
    ("filters", "kept"),
    [
        ({"where": {"meta.set": "Pile-CC"}}, ["a", "[REMOVED]"]),
        ({"where": {"meta.set": ["Github", "Pile-CC"], "meta.year": 2021}}, ["b", "[REMOVED]"]),
        ({"where": {"ok": False}}, ["b"]),
        ({"where": {"ok": None}}, ["d"]),
        ({"where_not": {"text": "[REMOVED]"}}, ["a", "b", "d"]),
        ({"where": {"ok": True}, "where_not": {"meta": {"year": "2021"}}}, ["a"]),
    ],
)
def test_filters_keep_the_same_rows_in_every_format_and_count_the_rest(rows_file, filters, kept):
    drawing = Drawing()
    assert [d.text for d in drawing(rows_file, **filters)] == kept
    assert drawing.notes == [f"The filter dropped {4 - len(kept)} of the rows that were read."]
    assert sorted(texts_of(rows_file, documents=len(kept), **filters)) == sorted(kept)


def test_source_cluster_and_score(rows_file):
    documents = draw(rows_file, source="meta.set", cluster_by="meta.year", score="ok")
    assert [(d.source, d.cluster, d.score) for d in documents] == [
        ("Pile-CC", "2020", 1.0),
        ("Github", "2021", 0.0),
        ("Pile-CC", "2021", 1.0),
        (None, None, None),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"where": {"meta.set": "PileCC"}}, "no row passes the filter.*meta.set is 'Pile-CC'"),
        ({"where_not": {"meta.sets": "x"}}, "no field 'meta.sets'. Did you mean 'meta.set'"),
        ({"cluster_by": "thread"}, "no field 'thread'. There are: text, meta.set, meta.year, ok"),
        ({"text": ["text", "answer"]}, "no field 'answer'"),
        ({"score": "meta.set"}, r"(line|row) [12]: meta.set is 'Pile-CC', not a number"),
    ],
)
def test_a_wrong_field_or_value_is_named(rows_file, settings, message):
    with pytest.raises(UserError, match=message):
        draw(rows_file, **settings)


def test_rows_without_text_stay_as_empty_documents_which_capture_counts(tmp_path):
    rows = [{"id": 1}, {"text": None}, {"text": float("nan")}, "", {"text": 12}, "a"]
    assert texts_of(write(tmp_path / "a.jsonl", rows)) == ["", "", "", "", "12", "a"]


def test_a_field_that_only_some_files_have(tmp_path):
    write(tmp_path / "a.jsonl", [{"text": "a", "id": 7}])
    write(tmp_path / "b.jsonl", [{"text": "b", "url": float("nan")}, {"text": "c", "url": "u"}])
    found = [(d.id, d.cluster) for d in draw(tmp_path, cluster_by="url")]
    assert found == [("7", None), ("b.jsonl:line-1", None), ("b.jsonl:line-2", "u")]


def test_a_score_may_be_missing_but_not_ambiguous(tmp_path):
    content = "text;score\na;NA\nb;#N/A\nc;\nd;1e-1\n"
    documents = draw(write(tmp_path / "a.csv", content), score="score")
    assert [document.score for document in documents] == [None, None, None, 0.1]
    with pytest.raises(UserError, match="line 6: score is '1,250', not a number"):
        draw(write(tmp_path / "a.csv", content + "e;1,250\n"), score="score")


def test_several_fields_are_joined(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"q": "Q", "a": {"parts": ["1", "2"]}}, {"q": "R"}])
    assert texts_of(path, text=["q", "a.parts"]) == ["Q\n\n1\n\n2", "R"]


def test_half_a_surrogate_pair_is_replaced_in_any_field(tmp_path):
    path = write(tmp_path / "a.jsonl", [{"text": "a\ud83d", "id": "\udc00", "s": "\ud83d"}])
    assert [(d.text, d.id, d.source) for d in draw(path, source="s")] == [("a?", "?", "?")]


def test_fields_cannot_be_asked_of_text_files(tmp_path):
    path = write(tmp_path / "rows.txt", ["a"])
    with pytest.raises(UserError, match=r"rows\.txt is read as one text.* must end in \.jsonl"):
        draw(path, text="body")


@pytest.mark.parametrize(
    "turns",
    [
        [{"role": role, "content": text} for role, text in TURNS],
        [{"role": role.title(), "content": text, "name": None} for role, text in TURNS],
        [{"from": SHARE_GPT[role], "value": text} for role, text in TURNS],
        [
            {"role": role, "content": [{"type": "image"}, {"type": "text", "text": text}]}
            for role, text in TURNS
        ],
        [{"role": role, "content": text} for role, text in [*TURNS, ("assistant", None)]],
    ],
)
def test_a_conversation_is_its_turns_of_the_chosen_roles(tmp_path, turns):
    rows = [{"chat": turns}, {"chat": turns[:2]}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for path in (tmp_path / "a.parquet", write(tmp_path / "a.jsonl", rows)):
        assert texts_of(path, text="chat") == ["A1\n\nA2", ""]
        assert texts_of(path, text="chat", roles="user") == ["Q1\n\nQ2", "Q1"]
        assert texts_of(path, text="chat", roles=["gpt", "human"])[0] == "Q1\n\nA1\n\nQ2\n\nA2"
        with pytest.raises(UserError, match=r"no turn by 'asistant'\. Did you mean 'assistant'"):
            draw(path, text="chat", roles="asistant")
