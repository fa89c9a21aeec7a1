"""The concepts' places on a map, by UMAP."""

import io
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pyarrow as pa

from chiscope.concepts.atlas.vectors import Vectors
from chiscope.concepts.atlas.work import Work, step_file
from chiscope.store.folder import Folder

_FEWEST, _WORTH_COMPILING = 5, 400
"""Numba takes a minute to compile UMAP, which is as long as plain Python needs for 600 points."""

# A process of its own, since Numba reads its settings once.
_SCRIPT = """
import io, sys, numpy, umap
x = numpy.load(io.BytesIO(sys.stdin.buffer.read()))
settings = {"metric": "cosine", "n_epochs": 200, "init": "pca", "random_state": int(sys.argv[1])}
places = umap.UMAP(min(15, max(len(x) // 4, 2)), **settings).fit_transform(x)
sys.stdout.buffer.write(places.astype("float32").tobytes())
"""


def lay_out(work: Work, vectors: Vectors, seed: int) -> str:
    """A table of each `concept`'s `x` and `y`."""
    name = step_file("map", vectors, seed)
    work.fill("UMAP", "maps", {name: vectors}, partial(work.on_cpus, partial(_store, seed)))
    return name


def _store(seed: int, folder: Folder, piece: tuple[str, Vectors]) -> None:
    name, x = piece[0], piece[1].read(folder)
    if len(x) < _FEWEST:  # too few for a graph of neighbours, so they stand in a row
        places = np.stack([np.arange(len(x)), np.zeros(len(x))], axis=1).astype(np.float32)
    else:
        np.save(content := io.BytesIO(), x)
        done = subprocess.run(
            [sys.executable, "-P", "-W", "ignore", "-c", _SCRIPT, str(seed)],
            input=content.getvalue(),
            stdout=subprocess.PIPE,
            env=os.environ | {"NUMBA_DISABLE_JIT": str(int(len(x) < _WORTH_COMPILING))},
            check=True,
        )
        places = np.frombuffer(done.stdout, np.float32).reshape(-1, 2)
    columns = {"concept": np.arange(len(x), dtype=np.int32), "x": places[:, 0], "y": places[:, 1]}
    folder.write_parquet(name, pa.table(columns), once=True)
