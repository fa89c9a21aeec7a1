"""Tiny studies, run in the test's process or as a user would run them."""

import os
import subprocess
import sys
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import yaml

from chiscope.cluster.progress import Progress
from chiscope.cluster.study import run_study
from chiscope.configs.study import Study
from chiscope.store import Run
from tests import tiny

ROOT = Path(__file__).parent.parent
QUICK = {"resamples": 40, "reruns": 4, "count_control_draws": 2, "splits": 4}


def settings_of(output, sae, sets, **others):
    fixed = {"max_tokens": 48, "min_tokens": 4, "window": 32, "check_fit": False, "analysis": QUICK}
    given = {"output": str(output), "sae": sae, "sets": sets, "precision": "float32"}
    given["report"] = {"figures": False}
    return given | fixed | others


def corpus(path, count, seed=0, **others):
    texts = [f"{i} {text}" for i, text in enumerate(tiny.texts(count, seed, (3, 30)))]
    return {"files": tiny.write_jsonl(path, texts)} | others


class Work(Progress):
    """What each stage did, and all that was said."""

    def __init__(self):
        self.done, self.notes = Counter(), []

    @contextmanager
    def stage(self, title, total=None, unit=""):
        yield lambda amount: self.done.update({title: amount})

    def note(self, message):
        self.notes.append(message)


def run(settings, work=None, **changes):
    """The run, and how much each stage did for it."""
    work = work or Work()
    return run_study(Study.model_validate(settings | changes), work), work.done


def chi_of(run, name, dictionary=None):
    run = run if isinstance(run, Run) else Run(run)
    wanted = (name, "all", dictionary or run.dictionaries[0])
    rows = run.table("chi").to_pylist()
    return np.array([r["chi"] for r in rows if (r["set"], r["window"], r["dictionary"]) == wanted])


def assert_same_chi(ours, expected, tolerance=1e-5):
    ours, expected = (each if isinstance(each, Run) else Run(each) for each in (ours, expected))
    for column in ("set", "window", "concept"):
        assert ours.table("chi")[column] == expected.table("chi")[column]
    np.testing.assert_allclose(ours.table("chi")["chi"], expected.table("chi")["chi"], tolerance)
    assert ours.table("sets")["drawn"] == expected.table("sets")["drawn"]


def write_study(path, settings):
    path.write_text(yaml.safe_dump(settings, sort_keys=False))
    return str(path)


def command(*arguments):
    return [sys.executable, "-m", "chiscope", *map(str, arguments)]


def chiscope(*arguments, **environment):
    """Runs the command line in a process of its own."""
    variables = os.environ | {"COLUMNS": "120"} | environment
    options = {"capture_output": True, "text": True, "cwd": ROOT, "timeout": 600}
    return subprocess.run(command(*arguments), env=variables, check=False, **options)
