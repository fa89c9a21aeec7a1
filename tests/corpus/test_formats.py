"""Each ordinary form of a file gives the documents of a clean one, or a message with the cause."""

import codecs
import csv
import io
import json
import random

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

from chiscope.configs.errors import UserError
from tests.drawing import Drawing, draw, json_lines, texts_of, write

TEXTS = [
    "Plain words.",
    'She said "no", twice; then\tleft.',
    "Two\nlines, and\n\na gap",
    "Ünïcödé χ 漢字 🙂 and\u2028a line separator",
    "  [padded] \\ {braces}  ",
    "NA",
    "007",
]
ROWS = [{"id": f"d{i}", "text": text, "n": i} for i, text in enumerate(TEXTS)]
LINES = json_lines(ROWS)


def spreadsheet(rows=ROWS, **dialect):
    out = io.StringIO()
    writer = csv.DictWriter(out, rows[0], **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def columnar(writer, rows=ROWS, **options):
    out = io.BytesIO()
    writer(pa.Table.from_pylist(rows), out, **options)
    return out.getvalue()


def write_stream(table, out):
    with pa.ipc.new_stream(out, table.schema) as writer:
        writer.write_table(table, max_chunksize=1000)


def many_rows(count):
    generator = random.Random(0)
    return [{"text": f'"{i}" é,\n{generator.randbytes(i % 200).hex()}'} for i in range(count)]


FORMS = {
    **{f"a.{suffix}": LINES for suffix in ("jsonl", "json", "ndjson", "JSONL", "json.gz")},
    **{f"a.jsonl.{suffix}": LINES for suffix in ("gz", "zst", "zstd", "bz2", "xz")},
    "bom.jsonl": "\ufeff" + LINES,
    "bom.jsonl.gz": "\ufeff" + LINES,
    "joined boms.jsonl": "".join("\ufeff" + json_lines([row]) for row in ROWS),
    "crlf.jsonl": LINES.replace("\n", "\r\n"),
    "blank lines.jsonl": "\n \r\n" + LINES.replace("\n", "\n\n\t\n"),
    "no last newline.jsonl": LINES.strip(),
    "unescaped.jsonl": "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS),
    "capital.jsonl": LINES.replace('"text"', '"Text"').replace('"id"', '"ID"'),
    "nan.jsonl": json_lines(row | {"n": float("nan"), "hash": 2**70} for row in ROWS),
    "varying.jsonl": json_lines(
        row | {f"k{i}": 1, "n": [None, "a", {"b": 1}, [2]][i % 4]} for i, row in enumerate(ROWS)
    ),
    "array.json": json.dumps(ROWS),
    "array.json.gz": json.dumps(ROWS),
    "pretty.json": "\ufeff\r\n" + json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "nan.json": json.dumps([row | {"n": float("nan"), "hash": 2**70} for row in ROWS]),
    "a.parquet": columnar(pq.write_table),
    "groups.parquet": columnar(pq.write_table, row_group_size=2, compression="zstd"),
    "pandas.parquet.gzip": columnar(pq.write_table, compression="gzip"),
    "a.feather": columnar(pyarrow.feather.write_feather, chunksize=3),
    "a.arrow": columnar(write_stream),
    "a.csv": spreadsheet(),
    "a.csv.gz": spreadsheet(),
    "a.tsv": spreadsheet(delimiter="\t"),
    "excel.csv": "\ufeff" + spreadsheet(delimiter=";"),
    "quoted.csv": spreadsheet(quoting=csv.QUOTE_ALL),
    "crlf in cells.csv": spreadsheet(lineterminator="\n").replace("\n", "\r\n"),
    "sep.csv": "sep=;\r\n" + spreadsheet(delimiter=";"),
    "titled.csv": "Export of 3 May,,\r\n,,\r\n" + spreadsheet() + ",,\r\n  \r\n",
    "padded.csv": spreadsheet(delimiter="|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "header.csv": spreadsheet().replace("id,text", "ID, Text ", 1),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(tmp_path, name):
    documents = draw(write(tmp_path / name, FORMS[name]))
    assert [(d.id, d.text) for d in documents] == [(row["id"], row["text"]) for row in ROWS]


LARGE_FORMS = {
    "a.jsonl": json_lines,
    "a.jsonl.zst": json_lines,
    "a.json": lambda rows: json.dumps([row | {"f": [True, -1.5e-9]} for row in rows], indent=1),
    "a.csv": spreadsheet,
    "a.parquet": lambda rows: columnar(pq.write_table, rows, row_group_size=1500),
    "a.arrow": lambda rows: columnar(write_stream, rows),
}


@pytest.mark.parametrize("name", LARGE_FORMS)
def test_no_row_is_lost_between_chunks(tmp_path, name):
    rows = many_rows(4000)
    path = write(tmp_path / name, LARGE_FORMS[name](rows))
    assert texts_of(path) == [row["text"] for row in rows]
    assert sorted(texts_of(path, documents=4000)) == sorted(row["text"] for row in rows)


def test_an_array_may_be_split_at_any_character(tmp_path, monkeypatch):
    content = json.dumps([row | {"f": [False, float("-inf"), 1.5e-9]} for row in ROWS])
    path = write(tmp_path / "a.json", content)
    for size in range(1, 100):
        monkeypatch.setattr("chiscope.store.corpus.json_rows.CHUNK_BYTES", size)
        assert texts_of(path) == TEXTS


@pytest.mark.parametrize("suffix", ["gz", "zst", "bz2", "xz"])
def test_compressed_files_joined_by_cat_are_read_to_the_end(tmp_path, suffix):
    path = write(tmp_path / f"a.jsonl.{suffix}", ROWS)
    path.write_bytes(path.read_bytes() * 2)
    assert texts_of(path) == TEXTS * 2


def test_a_text_file_is_one_document(tmp_path):
    write(tmp_path / "a.txt", codecs.BOM_UTF8 + b"one\r\ntwo")
    write(tmp_path / "b" / "c.py.gz", "pass")
    found = [(d.id, d.text, d.source) for d in draw(tmp_path)]
    assert found == [("a.txt", "one\ntwo", None), ("b/c.py.gz", "pass", "b")]
    drawing = Drawing()
    drawing(tmp_path / "a.txt")
    assert "a.txt is one document" in drawing.notes[0]


def test_empty_files_beside_others_add_nothing(tmp_path):
    for name in ("a.jsonl", "b.jsonl.gz", "c.csv"):
        write(tmp_path / name, "")
    write(tmp_path / "d.json", "[ ]\n")
    (tmp_path / "e.jsonl.zst").touch()
    with pytest.raises(UserError, match="the files hold no text"):
        draw(tmp_path)
    write(tmp_path / "f.jsonl", ROWS)
    assert texts_of(tmp_path) == TEXTS
    assert len(draw(tmp_path, documents=3)) == 3


@pytest.mark.parametrize(
    "name", [*LARGE_FORMS, "a.jsonl.gz", "a.jsonl.bz2", "a.jsonl.xz", "a.json.gz"]
)
def test_a_file_that_is_cut_off_is_named(tmp_path, name):
    path = write(tmp_path / name, LARGE_FORMS.get(name, json_lines)(many_rows(500)))
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(UserError, match=rf"{name}.*(cut off|unexpected end of data)"):
        draw(path)


@pytest.mark.parametrize(
    "name", ["a.jsonl.gz", "a.jsonl.zst", "a.jsonl.xz", "a.parquet", "a.arrow"]
)
def test_a_file_that_is_not_what_its_name_says_is_named(tmp_path, name):
    (tmp_path / name).write_text("<html>404: the download failed</html>")
    with pytest.raises(UserError, match=f"{name} is damaged or cut off"):
        draw(tmp_path / name)


def test_an_arrow_file_with_bad_offsets_is_named(tmp_path):
    content = columnar(write_stream, [{"text": "a" * 77}, {"text": "b"}])
    content = content.replace(b"\x4d\0\0\0\x4e\0", b"\x4d\0\0\x7f\x4e\0")
    with pytest.raises(UserError, match=r"a\.arrow is damaged"):
        draw(write(tmp_path / "a.arrow", content))


MISTAKES = {
    "broken.jsonl": (LINES + "\n{'text': 'a'}\n", "line 9: not one JSON object"),
    "pretty.json": (json.dumps({"data": ROWS}, indent=1), "line 1: not one JSON object"),
    "strings.jsonl": ('"a"\n', "line 1: a row must be an object with fields, not 'a'"),
    "strings.json": ('["a"]', "row 1: a row must be an object with fields, not 'a'"),
    "arrays.jsonl": ('[{"text": "a"}]\n[{"text": "b"}]\n', "goes on after its JSON array"),
    "broken.json": ('[{"text": "a"}, {"text" "b"}]', "row 2: not one JSON object"),
    "latin.jsonl": (b'{"text": "a"}\n{"text": "\xe9"}\n', "line 2: not UTF-8"),
    "utf16.jsonl": (LINES.encode("utf-16"), "not UTF-8"),
    "latin.csv": (b"text\n\xe9\n", "not UTF-8"),
    "latin.txt": (b"caf\xe9 noir", "not UTF-8"),
    "body.jsonl": ([{"id": 1, "body": "a"}], "no field 'text'. There are: id, body"),
    "texts.parquet": (columnar(pq.write_table, [{"texts": "a"}]), "mean 'texts'. There are"),
    "body.csv": ("id;body\n1;a\n", "no column 'text'. There are: id, body"),
    "twice.csv": ("text,Text\na,b\n", "two columns named 'text'"),
    "unquoted.csv": ('id,text\n1,"a\nb"\n2,c, d\n', "line 4: 3 cells under a header of 2"),
    "columns.json": ('{"text": {"0": "a"}}', "text is neither text nor a conversation"),
    "a.xlsx": (b"PK", "use JSON Lines, Parquet, Arrow, CSV or text files"),
    "a.pkl": (b"\x80\x04N.", "use JSON Lines, Parquet, Arrow, CSV or text files"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_mistake_is_named_with_its_file(tmp_path, name):
    content, message = MISTAKES[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        draw(write(tmp_path / name, content))
