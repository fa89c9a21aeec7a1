"""Which files a corpus has, and in what format each is."""

import glob
import mimetypes
import os
import posixpath
import re
import sysconfig
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from chiscope.configs.bundled import STANDARD_LIBRARY
from chiscope.configs.errors import UserError
from chiscope.store.storage import open_url, reliably, version_of

Format = Literal["json", "parquet", "arrow", "csv", "text"]

_FORMATS: dict[str, Format] = {
    **dict.fromkeys((".json", ".jsonl", ".jsonlines", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".parq", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
}
_COMPRESSIONS = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "xz",
}
_BINARY = re.compile(
    r"\.(7z|a|bin|db|dll|docx?|dylib|exe|h5|jar|np[yz]|o|ods|pdf|pickle|pkl|pth?|pyc|safetensors|"
    r"so|sqlite|tar|tgz|webp|whl|woff2?|xlsx?|zip)$"
)
_BESIDE_DATA = re.compile(
    r"(^|/)(\.[^/]*|__MACOSX|__pycache__)(/|$)"
    r"|(^|/)(_SUCCESS|_metadata|_common_metadata|~\$[^/]*|Thumbs\.db|desktop\.ini|cache-\w+\.arrow"
    r"|(README|LICEN[CS]E)(\.(md|txt|rst))?|(dataset_infos?|dataset_dict|state)\.json)$",
    re.IGNORECASE,
)
_MAIN_KIND_SHARE = 0.9


@dataclass(frozen=True)
class CorpusFile:
    url: str
    name: str
    """The path below the corpus's root. It seeds the draw, so moving a corpus keeps its sample."""
    size: int
    version: str
    """Changes when the file does."""
    format: Format
    compression: str | None


class Listing(NamedTuple):
    files: list[CorpusFile]
    ignored: list[str]
    """Files that are no documents, beside hidden ones and those that describe a data set."""


def list_files(patterns: Sequence[str], outputs: tuple[str, ...] = (), suffix: str = "") -> Listing:
    """The files of some globs, folders and paths, sorted, each once.

    Paths that start with one of `outputs` are left out: a run may be stored inside its corpus.
    With a `suffix`, the files are those that end in it, and need not be documents.
    """
    found: dict[str, dict[str, Any]] = {}
    roots, ignored = [], []
    for pattern in patterns:
        root, matches, others = reliably(pattern, partial(_match, pattern, outputs, suffix))
        if not matches:
            raise UserError(
                f"{pattern} matches no {f'{suffix} file' if suffix else 'file of documents'}."
            )
        roots.append(root)
        found |= matches
        ignored += others
    below = len(
        posixpath.commonprefix([f"{root.rstrip('/')}/" for root in roots]).rpartition("/")[0]
    )
    files = []
    for url, info in sorted(found.items()):
        version = version_of(info)
        files.append(CorpusFile(url, url[below:].lstrip("/"), info["size"], version, *_kind(url)))
    return Listing(files, ignored)


def _match(
    pattern: str, outputs: tuple[str, ...], suffix: str
) -> tuple[str, dict[str, dict[str, Any]], list[str]]:
    """The root folder, the files to read with their details, and the files to ignore, as URLs."""
    if pattern == STANDARD_LIBRARY:
        return _standard_library()
    fs, path = open_url(pattern)
    is_local = "file" in fs.protocol
    root = path = os.path.normpath(path) if is_local else path
    while glob.has_magic(root) and not fs.exists(root):  # what exists is literal, brackets and all
        root = posixpath.dirname(root)
    if root == path and fs.isfile(path):
        if _is_binary(path) and not suffix:
            raise UserError(f"{pattern}: use JSON Lines, Parquet, Arrow, CSV or text files.")
        root, infos = posixpath.dirname(path), {path: _stat(path) if is_local else fs.info(path)}
    else:
        wildcards = path[len(root) :]
        found = _local_files(root, wildcards) if is_local else _remote_files(fs, root, wildcards)
        infos = {
            name: info or _stat(name)
            for name, info in found
            if not _BESIDE_DATA.search(name[len(root) :]) and not name.startswith(outputs)
        }
    sizes = {name: info["size"] for name, info in infos.items()}
    wanted = {n for n in sizes if n.endswith(suffix)} if suffix else _main_kind(pattern, sizes)
    # A chained URL, such as zip://*.txt::s3://bucket/a.zip, keeps what follows its first link.
    chain = "".join(pattern.partition("::")[1:])
    url = (lambda name: name) if is_local else fs.unstrip_protocol
    files = {url(name) + chain: infos[name] for name in wanted}
    return url(root), files, sorted(url(name) for name in infos.keys() - wanted)


def _remote_files(fs: Any, root: str, wildcards: str) -> Iterator[tuple[str, Any]]:
    """The files that match, and those below the folders that do, with their details."""
    matches = fs.glob(glob.escape(root) + wildcards, detail=True) if wildcards else {root: {}}
    for name, info in matches.items():
        if info.get("type") == "file":
            yield name, info
        elif fs.exists(name):
            yield from fs.find(name, detail=True).items()


def _local_files(root: str, wildcards: str) -> Iterator[tuple[str, Any]]:
    """The same, but through links, at which fsspec stops. A folder counts under one name only."""
    first_name: dict[str, str] = {}

    @cache
    def is_first(folder: str) -> bool:
        return first_name.setdefault(os.path.realpath(folder), folder) == folder

    for match in sorted(glob.glob(glob.escape(root) + wildcards, recursive=True), key=_depth):
        if not os.path.isdir(match):
            yield from [(match, None)] if is_first(os.path.dirname(match)) else []
            continue
        for folder, folders, names in os.walk(match.rstrip("/"), onerror=_raise, followlinks=True):
            folders[:] = sorted(f for f in folders if is_first(folder) and not f.startswith("."))
            yield from ((f"{folder}/{name}", None) for name in names if is_first(folder))


def _depth(path: str) -> tuple[int, str]:
    return path.count("/"), path


def _raise(error: OSError) -> None:
    """`os.walk` would skip a folder that it cannot read."""
    raise error


def _stat(path: str) -> dict[str, Any]:
    if not os.path.exists(path):
        raise UserError(f"{path} is a link to nothing.")
    stat = os.stat(path)
    return {"size": stat.st_size, "mtime": stat.st_mtime}


def _main_kind(pattern: str, sizes: dict[str, int]) -> set[str]:
    """Files of rows or text files, whichever the corpus is made of."""
    readable = {name for name in sizes if not _is_binary(name)}
    texts = {name for name in readable if _kind(name)[0] == "text"}
    rows = readable - texts
    total = sum(sizes[name] for name in readable)
    for kind in (rows, texts):
        if kind and sum(sizes[name] for name in kind) >= _MAIN_KIND_SHARE * total:
            return kind
    if readable:
        raise UserError(
            f"{pattern} has both files of rows, such as {min(rows)}, and text files, such as "
            f"{min(texts)}. Choose with a glob, such as **/*{posixpath.splitext(min(rows))[1]}."
        )
    return readable


def _kind(name: str) -> tuple[Format, str | None]:
    stem, suffix = posixpath.splitext(name.partition("::")[0].lower())
    if compression := _COMPRESSIONS.get(suffix):
        suffix = posixpath.splitext(stem)[1]
    return _FORMATS.get(suffix, "text"), compression


def _is_binary(name: str) -> bool:
    stem = posixpath.splitext(name)[0] if _kind(name)[1] else name
    media = mimetypes.types_map.get(posixpath.splitext(stem)[1].lower(), "")
    return bool(_BINARY.search(stem.lower())) or media.startswith(("image/", "audio/", "video/mp4"))


def _standard_library() -> tuple[str, dict[str, dict[str, Any]], list[str]]:
    """The running Python's own modules, without its tests and its tables of encodings."""
    root = Path(sysconfig.get_path("stdlib"))
    left_out = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings"}
    tops = [path for path in root.iterdir() if path.name not in left_out]
    paths = [path for top in tops for path in (top, *top.rglob("*.py")) if path.suffix == ".py"]
    kept = [path for path in paths if left_out.isdisjoint(path.relative_to(root).parts)]
    return str(root), {str(path): _stat(str(path)) for path in kept}, []
