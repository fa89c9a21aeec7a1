import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from chiscope.configs.errors import UserError
from chiscope.configs.report import Report
from chiscope.report.label_files import label_urls, neuronpedia_id, read_labels

LABELS = {3: "cities, in France", 5: "digits"}
ROWS = [{"concept": concept, "label": label} for concept, label in LABELS.items()]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", '\ufeffconcept,label\n3,"cities,\nin France"\n5,digits\n6,\n'),
        ("a.tsv", "name\tfeature\ncities, in France\t3\ndigits\t5\n"),
        ("a.json", json.dumps(LABELS)),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps({"explanations": ROWS})),
        ("a.jsonl", "\n\n".join(map(json.dumps, [*ROWS, {"concept": 5, "label": "a second"}]))),
    ],
)
def test_text_formats(tmp_path, name, content):
    (tmp_path / name).write_text(content, "utf-8")
    assert read_labels(str(tmp_path / name), 8) == (LABELS, None)


def test_parquet(tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert read_labels(str(tmp_path / "*.parquet"), 8).labels == LABELS


def test_a_neuronpedia_export_is_a_folder_that_names_its_sae(tmp_path):
    for concept, label in LABELS.items():
        row = {"id": "cm0x", "modelId": "gpt2-small", "layer": "6-res-jb", "index": str(concept)}
        content = gzip.compress(json.dumps(row | {"description": f" {label}"}).encode())
        (tmp_path / f"batch-{concept}.jsonl.gz").write_bytes(content)
    assert read_labels(str(tmp_path), 8) == (LABELS, "gpt2-small/6-res-jb")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "", "there is no CSV"),
        ("a.csv", "concept,label\n8,x", "labels concept 8, and the SAE has 8"),
        ("a.csv", "concept,text\n1,x", "one of the fields label, description"),
        ("a.csv", "concept,label\none,x", "'one'"),
        ("a.json", "[1]", "one of the fields concept"),
        ("a.json", "{", "a.json"),
        ("a.jsonl.gz", "plain", "a.jsonl.gz"),
        ("a.parquet", "plain", "a.parquet"),
        (
            "a.csv",
            "index,label,modelId,layer\n1,x,m,1\n1,y,m,2",
            "several SAEs, such as m/1 and m/2",
        ),
    ],
)
def test_mistakes_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        read_labels(str(tmp_path / name), 8)


def test_each_of_several_saes_needs_its_own_file():
    assert label_urls(Report(labels={"late": "a.csv"}), ["early", "late"]) == {"late": "a.csv"}
    with pytest.raises(UserError, match="several SAEs"):
        label_urls(Report(labels="a.csv"), ["early", "late"])
    with pytest.raises(UserError, match="Did you mean 'late'"):
        label_urls(Report(labels={"lat": "a.csv"}), ["early", "late"])


def test_saelens_knows_where_neuronpedia_shows_an_sae():
    assert neuronpedia_id("gpt2-small-res-jb:blocks.6.hook_resid_pre") == "gpt2-small/6-res-jb"
    assert neuronpedia_id("gpt2-small-res-jb:unknown") is None
    assert neuronpedia_id("someone/saes:layer-3") is None
