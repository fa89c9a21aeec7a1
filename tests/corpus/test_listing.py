import os
import zipfile

import fsspec
import pyarrow as pa
import pytest

from chiscope.configs.errors import UserError
from chiscope.store.corpus.listing import list_files
from tests.drawing import Drawing, draw, json_lines, texts_of, write


@pytest.fixture
def corpus(tmp_path):
    root = tmp_path / "my data [v2] (é)"
    write(root / "news" / "part [1].jsonl", ["a"])
    write(root / "wiki" / "en" / "0.jsonl.gz", ["b"])
    return root


@pytest.mark.parametrize("pattern", ["", "/", "/*", "/**", "/**/*.jsonl*", "/[nw]*"])
def test_folders_and_globs_find_the_same_files(corpus, pattern):
    assert [(d.text, d.source) for d in draw(f"{corpus}{pattern}")] == [
        ("a", "news"),
        ("b", "wiki"),
    ]


def test_a_path_is_taken_literally_and_a_file_listed_twice_is_read_once(corpus):
    assert texts_of(corpus / "news" / "part [1].jsonl") == ["a"]
    assert texts_of([str(corpus), str(corpus / "news")]) == ["a", "b"]


def test_relative_paths_and_the_home_folder(corpus, monkeypatch):
    monkeypatch.chdir(corpus)
    monkeypatch.setenv("HOME", str(corpus))
    assert texts_of(".") == texts_of("~") == texts_of("~/*") == ["a", "b"]
    assert texts_of("news/*.jsonl") == texts_of("../*/news") == ["a"]


def test_what_lies_beside_the_data_is_left_out(corpus):
    hidden = (".DS_Store", "news/._part.jsonl", ".git/x.json", "__MACOSX/a.jsonl", "~$a.csv")
    for name in (*hidden, "README.md", "LICENSE", "_SUCCESS", "plot.png", "old.pkl"):
        write(corpus / name, b"\xff" * 1000)
    write(corpus / "md5", "0")
    drawing = Drawing()
    assert [d.text for d in drawing(corpus)] == ["a", "b"]
    assert drawing.notes == [f"3 files are not documents, such as {corpus}/md5."]


def test_a_folder_of_both_rows_and_texts_is_ambiguous(corpus):
    write(corpus / "essay.txt", "words " * 20)
    with pytest.raises(UserError, match=r"both files of rows.*essay\.txt\. Choose with a glob"):
        draw(corpus)


def test_a_run_inside_its_corpus_is_left_out(corpus):
    write(corpus / "run" / "texts" / "a.parquet", "")
    assert len(list_files([str(corpus)], (f"{corpus}/run/texts",)).files) == 2


@pytest.mark.parametrize("pattern", ["/nwes", "/*.parquet", "/none/*.jsonl", "/empty"])
def test_a_pattern_that_matches_nothing_is_named(corpus, pattern):
    (corpus / "empty").mkdir()
    with pytest.raises(UserError, match="matches no file") as raised:
        draw([str(corpus), f"{corpus}{pattern}"])
    assert f"{corpus}{pattern}" in str(raised.value)


def test_links_are_followed_as_in_the_hub_s_cache(tmp_path, corpus):
    blob, root = write(tmp_path / "blobs" / "9f3", ["c"] * 50), tmp_path / "snapshot"
    root.mkdir()
    (root / "a.jsonl").symlink_to("../blobs/9f3")
    (root / "more").symlink_to(corpus)
    (root / ".#lock").symlink_to("nowhere")
    (corpus / "news" / "up").symlink_to(corpus)
    assert texts_of(root) == ["c"] * 50 + ["a", "b"]
    assert texts_of(root / "**" / "*.jsonl*") == texts_of(root)
    assert texts_of(root / "*" / "*" / "*.jsonl") == ["a"]
    for path in (root, root / "a.jsonl", root / "*.jsonl"):
        assert list_files([str(path)]).files[0].size == blob.stat().st_size
    blob.unlink()
    with pytest.raises(UserError, match=r"a\.jsonl is a link to nothing"):
        draw(root)


def test_a_folder_that_cannot_be_read_is_not_skipped(corpus, monkeypatch):
    def scandir(path, real=os.scandir):
        if str(path).endswith("wiki"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", scandir)
    with pytest.raises(UserError, match=r"Permission denied.*wiki"):
        draw(corpus)


def test_a_saved_hugging_face_data_set(tmp_path):
    for split in ("test", "train"):
        write(tmp_path / split / "dataset_info.json", '{\n"features": {}\n}')
        write(tmp_path / split / "state.json", '{\n"_data_files": []\n}')
        table = pa.table({"text": [split]})
        for name in ("data-00000-of-00001.arrow", "cache-5a1f.arrow"):
            with pa.ipc.new_stream(tmp_path / split / name, table.schema) as writer:
                writer.write_table(table)
    write(tmp_path / "dataset_dict.json", '{"splits": ["train", "test"]}')
    assert [(d.text, d.source) for d in draw(tmp_path)] == [("test", "test"), ("train", "train")]


def test_any_fsspec_url(tmp_path, corpus):
    fsspec.filesystem("memory").put(str(corpus).replace("[", "[[]"), "/listed", recursive=True)
    assert texts_of("memory://listed/**/*.jsonl*") == texts_of(f"file://{corpus}") == ["a", "b"]
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("in/a.jsonl", json_lines(["c"]))
    assert texts_of(f"zip://in/*.jsonl::{tmp_path}/a.zip") == ["c"]


def test_a_changed_file_is_read_again(tmp_path):
    drawing = Drawing()
    assert [d.text for d in drawing(write(tmp_path / "a.jsonl", ["a"]))] == ["a"]
    assert [d.text for d in drawing(write(tmp_path / "a.jsonl", ["bb"]))] == ["bb"]


def test_the_bundled_corpus_is_python_source():
    documents = draw("chiscope:python-stdlib", documents=20)
    assert len({d.id for d in documents if d.id.endswith(".py")}) == 20
