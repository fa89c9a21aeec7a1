"""Labels from a user's files or a Neuronpedia export, and where Neuronpedia shows an SAE."""

import csv
import io
import re
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import orjson
import pyarrow as pa
import pyarrow.parquet as pq
import yaml
from fsspec.compression import compr
from fsspec.utils import infer_compression

from chiscope.configs.errors import UserError, first_line, suggestion
from chiscope.configs.report import Report
from chiscope.report.libraries import shipped
from chiscope.report.text import visible
from chiscope.store.storage import open_url, reliably

_IDS = ("concept", "index", "feature", "latent", "id")
_TEXTS = ("label", "description", "explanation", "name")
_FORMAT = re.compile(r"\.(csv|tsv|json|jsonl|parquet)(\.\w+)?$")
_LONGEST = 300


class LabelFile(NamedTuple):
    labels: dict[int, str]
    neuronpedia_id: str | None = None
    """`model/sae`, which an export states."""


def label_urls(settings: Report, dictionaries: list[str]) -> dict[str, str]:
    """By dictionary."""
    if isinstance(settings.labels, str):
        if len(dictionaries) > 1:
            raise UserError(
                "report.labels: the study has several SAEs, so give each its own file, as in "
                f"`labels: {{{dictionaries[0]}: FILE}}`."
            )
        return {dictionaries[0]: settings.labels}
    for name in settings.labels or {}:
        if name not in dictionaries:
            raise UserError(
                f"report.labels: there is no SAE {name!r}. {suggestion(name, dictionaries)}"
            )
    return settings.labels or {}


def read_labels(url: str, width: int) -> LabelFile:
    """Of several labels of one concept, the first counts."""
    labels: dict[int, str] = {}
    sources = set()
    for path, content in _files(url):
        try:
            for row in _rows(path, content):
                concept, text = int(_field(row, _IDS)), _field(row, _TEXTS)
                if not 0 <= concept < width:
                    raise ValueError(f"it labels concept {concept}, and the SAE has {width:,}")
                if text := " ".join(str(text or "").split()):
                    labels.setdefault(concept, visible(text[:_LONGEST]))
                if row.get("modelId") and row.get("layer"):
                    sources.add(f"{row['modelId']}/{row['layer']}")
        except (ValueError, TypeError, OSError, EOFError, csv.Error) as error:
            raise UserError(f"report.labels: {path}: {first_line(error)}.") from None
    if len(sources) > 1:
        some = " and ".join(sorted(sources)[:2])
        raise UserError(
            f"report.labels: {url} labels several SAEs, such as {some}. Name one's files."
        )
    return LabelFile(labels, next(iter(sources), None))


def neuronpedia_id(sae: str) -> str | None:
    """What SAELens's directory says of `release:id`."""
    release, _, wanted = sae.partition(":")
    directory = shipped("sae_lens", "pretrained_saes.yaml") if wanted else ""
    # Parsing all of it takes seconds, so only the release's own lines are.
    own = re.search(rf"^{re.escape(release)}:\n(?:[ #].*\n|\n)*", directory, re.MULTILINE)
    saes = yaml.safe_load(own[0])[release]["saes"] if own else []
    return next((each.get("neuronpedia") for each in saes if each["id"] == wanted), None)


def _files(url: str) -> Iterator[tuple[str, bytes]]:
    fs, root = open_url(url)
    found = reliably(url, lambda: fs.glob(root) if "*" in root else fs.find(root))
    if not (paths := sorted(path for path in found if _FORMAT.search(path))):
        raise UserError(
            f"report.labels: there is no CSV, TSV, JSON, JSONL or Parquet file at {url}."
        )
    for path in paths:
        yield path, reliably(path, partial(fs.cat_file, path))


def _rows(path: str, content: bytes) -> Any:
    content = compr[infer_compression(path)](io.BytesIO(content), mode="rb").read()
    match _FORMAT.findall(path)[0][0]:
        case "parquet":
            return pq.read_table(pa.BufferReader(content)).to_pylist()
        case "jsonl":
            return [orjson.loads(line) for line in content.splitlines() if line.strip()]
        case "json":
            rows = orjson.loads(content)
            if isinstance(rows, dict):
                by_id = ({"concept": key, "label": text} for key, text in rows.items())
                return rows.get("explanations", by_id)
            return rows
        case kind:
            lines = io.StringIO(content.decode("utf-8-sig"), newline="")
            return csv.DictReader(lines, delimiter="," if kind == "csv" else "\t")


def _field(row: Any, names: tuple[str, ...]) -> Any:
    for name in names if isinstance(row, dict) else ():
        if name in row:
            return row[name]
    raise ValueError(f"each row needs one of the fields {', '.join(names)}")
