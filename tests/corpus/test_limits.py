import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests.drawing import CHARACTERS, capped, write

MIB = 1 << 20
DRAW = """
import sys
from chiscope.configs.errors import UserError
from tests.drawing import draw
for path in sys.argv[1:]:
    try:
        print([(len(document.text), document.cut_off) for document in draw(path)])
    except UserError as error:
        print(error)
"""


def repeated(path, start, block, count):
    """A small file that inflates to `start` and then `count` blocks."""
    codec = "gzip" if path.suffix == ".gz" else "zstd"
    first, other = (pa.compress(part, codec, asbytes=True) for part in (start, block))
    path.write_bytes(first + other * count)
    return path


def sparse(path, start):
    """A row of 8 GiB that takes no room on disk."""
    with path.open("wb") as file:
        file.write(start)
        file.truncate(8192 * MIB)
    return path


def test_a_file_beyond_a_limit_is_refused_within_a_cap_on_memory_and_time(tmp_path):
    row, deep = b'{"text": "a"}\n', "[" * 200_000 + "]" * 200_000
    same = pa.DictionaryArray.from_arrays(pa.array([0] * 100_000), ["a" * 200_000])
    pq.write_table(pa.table({"text": same}), tmp_path / "same.parquet", store_schema=False)
    pq.write_table(pa.table({"text": same}), tmp_path / "category.parquet")
    pq.write_table(pa.table({"text": ["a" * 129 * MIB]}), tmp_path / "row.parquet")
    too_long, inflates = "has a row of over 128 MiB", "inflates to over 500 times its size"
    cases = {
        sparse(tmp_path / "row.jsonl", b'{"text": "'): too_long,
        sparse(tmp_path / "row.csv", b"text\n"): too_long,
        write(tmp_path / "row.json", b'[{"text": "' + b"a" * 130 * MIB): too_long,
        tmp_path / "row.parquet": too_long,
        repeated(tmp_path / "row.jsonl.zst", b'{"text": "', b"a" * 16 * MIB, 10_000): inflates,
        repeated(tmp_path / "rows.jsonl.zst", row, row * MIB, 10_000): inflates,
        repeated(tmp_path / "blank.jsonl.gz", row, b"\n" * 16 * MIB, 1000): inflates,
        repeated(tmp_path / "rows.csv.zst", b"text\n", b"a\n" * 8 * MIB, 10_000): inflates,
        tmp_path / "same.parquet": inflates,
        tmp_path / "category.parquet": inflates,
        write(tmp_path / "deep.jsonl", f'{{"text": {deep}}}'): "line 1: nested too deeply",
        write(
            tmp_path / "deep.json", f'[{{"text": "a", "b": {deep}}}]'
        ): "row 1: nested too deeply",
        write(tmp_path / "number.json", f'[{{"text": {"9" * 10**6}}}]'): "row 1: Exceeds the limit",
    }
    for line, (path, message) in zip(capped(DRAW, *cases), cases.items(), strict=True):
        assert line.startswith(str(path))
        assert message in line


def test_only_the_start_of_a_50_mb_document_is_kept(tmp_path):
    text = "word " * 10_000_000
    rows = [{"text": "short"}, {"text": text}]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    write(tmp_path / "texts" / "a.txt", "short")
    with gzip.open(tmp_path / "texts" / "b.txt.gz", "wt", 1) as file:
        file.write(text)
    paths = [
        write(tmp_path / "a.jsonl.zst", rows),
        write(tmp_path / "a.json", json.dumps(rows)),
        write(tmp_path / "a.csv", f"text\nshort\n{text}\n"),
        tmp_path / "a.parquet",
        tmp_path / "texts",
    ]
    assert capped(DRAW, *paths) == [str([(5, False), (CHARACTERS, True)])] * len(paths)
