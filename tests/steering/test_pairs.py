import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chiscope.concepts.steering import pairs
from chiscope.concepts.steering.pairs import read_pairs
from chiscope.configs.errors import UserError

PAIRS = [("salt, and pepper", "pepper and salt"), ("café and crème", "=1 and 2")]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'first,second\n"salt, and pepper",pepper and salt\ncafé and crème,=1 and 2\n'),
        (
            "excel.csv",
            "\ufeffMy pairs;;\r\nSecond ;note;FIRST\r\npepper and salt ;x;salt, and pepper\r\n"
            ";;\r\n;to do;\r\n=1 and 2;;café and crème\r\n",
        ),
        ("a.tsv", "first\tsecond\nsalt, and pepper\tpepper and salt\ncafé and crème\t=1 and 2"),
        ("a.jsonl", "".join(f'{{"first": "{a}", "second": "{b}"}}\n' for a, b in PAIRS)),
    ],
)
def test_files_as_users_save_them_give_the_same_pairs(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert read_pairs(str(tmp_path / name)) == PAIRS


def test_parquet_with_other_column_names(tmp_path):
    pq.write_table(
        pa.Table.from_pylist([{"a": a, "b": b} for a, b in PAIRS]), tmp_path / "a.parquet"
    )
    assert read_pairs(str(tmp_path / "a.parquet"), "a", "b") == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "first,second\na,b\nc,\n", "a.csv:line-3: second is empty"),
        ("a.csv", "first,second\na,a \n", "line-2: its two texts are the same"),
        ("a.csv", "first,secnd\na,b\n", "no column 'second'. Did you mean 'secnd'"),
        ("a.csv", "first,second,second\na,b,c\n", "two columns named 'second'"),
        ("a.csv", "first,second\n", "holds no pair"),
        ("a.csv", f"first,second\na,{'b' * 9000}\n", "over 8,192 characters"),
        ("a.csv", "first,second\n" + "a,b\n" * 4, "over 3 pairs"),
        ("a.jsonl", '{"first": "a"}\n', "no field 'second'"),
        ("a.txt", "a\tb\n", "has no columns"),
    ],
    ids=lambda value: value[:24],
)
def test_mistakes_are_named(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(pairs, "MAX_PAIRS", 3)
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_pairs(str(tmp_path / name))


def test_the_bundled_binomials_are_each_others_reverse():
    binomials = read_pairs("chiscope:binomials")
    assert len(set(binomials)) == 64
    assert all(first.split() == second.split()[::-1] for first, second in binomials)


def test_characters_that_do_not_show_are_pointed_out():
    assert pairs.note_on(PAIRS) is None
    assert "U+00A0 in pair 3" in pairs.note_on([*PAIRS, ("a\xa0b", "b a")])
