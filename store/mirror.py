"""Models and SAEs in object storage, copied once to each machine that loads them."""

import os
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from chiscope.store.storage import open_url, reliably

CHECKPOINT_SUFFIXES = (".bin", ".json", ".model", ".safetensors", ".txt")


def checkpoint_files(url: str) -> dict[str, dict[str, Any]]:
    """The details of the files that make up a model or an SAE, by name."""
    fs, path = open_url(url)
    try:
        listed = reliably(url, lambda: fs.ls(path, detail=True))
    except FileNotFoundError:
        return {}
    named = {Path(info["name"]).name: info for info in listed if info["type"] != "directory"}
    return {name: named[name] for name in sorted(named) if name.endswith(CHECKPOINT_SUFFIXES)}


def local_copy(url: str, identity: str) -> Path:
    """A folder on this machine with the checkpoint's files. A local one is used where it is."""
    if "://" not in url:
        return Path(url)
    cache = Path(os.environ.get("XDG_CACHE_HOME", "~/.cache")).expanduser() / "chiscope"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{identity}.lock"):  # a machine's actors all start at once
        if not (cache / identity).exists():
            fs, path = open_url(url)
            unfinished = tempfile.mkdtemp(dir=cache)
            try:
                for name in checkpoint_files(url):
                    reliably(url, partial(fs.get_file, f"{path}/{name}", f"{unfinished}/{name}"))
                os.rename(unfinished, cache / identity)
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
    return cache / identity
