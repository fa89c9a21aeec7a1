"""A run in which concept c fires on the word `w{c}` alone, and a model that can work that out."""

import json
import re
from collections import Counter

import numpy as np
import pyarrow as pa

from chiscope.analysis.study import analyse
from chiscope.cluster.job import Job
from chiscope.cluster.naming import Namer
from chiscope.configs.cluster import Cluster
from chiscope.configs.naming import Naming
from chiscope.store import Run
from chiscope.store.folder import Folder
from chiscope.store.marks import Marker, write_marks
from chiscope.store.output import Output
from chiscope.store.records import Firings
from chiscope.store.results import Manifest, describe_anew, joined, publish
from chiscope.store.sets import read_rows
from chiscope.store.shards import Shard
from tests import synthetic
from tests.report.runs import QUICK

FIRST_WORD, WINDOW, LENGTH = 8, 32, 64
EVERYWHERE, TWO_FACED, RARE, SILENT = 0, 1, 2, 3
"""The second fires on its own word in the reference, and on the next concept's but 3 elsewhere."""


def activations(tokens, name, width):
    """[document, token, concept]. A token's strength follows from the one before it."""
    fires = tokens[..., None] - FIRST_WORD == np.arange(width)
    fires[..., EVERYWHERE] = True
    if name != "web":
        fires[..., TWO_FACED] = fires[..., TWO_FACED + 4]
    strength = 1 + np.roll(tokens, 1, axis=-1) % 16 / 16
    return (fires * strength[..., None] * np.where(np.arange(width) == TWO_FACED, 16, 1)).astype(
        "f4"
    )


def store_set(folder, name, count, seed, width, words):
    random = np.random.default_rng(seed)
    chances = random.lognormal(0, 0.1 if name == "web" else 0.5, words)
    chances[[RARE, SILENT, TWO_FACED + 4]] = 0.03, 0, 1 if name == "web" else 3
    tokens = FIRST_WORD + random.choice(words, (count, LENGTH), p=chances / chances.sum())
    tokens[-1] = tokens[0]
    for start in range(0, count, 300):
        own = tokens[start : start + 300].astype(np.int32)
        values = activations(own, name, width).reshape(-1, WINDOW, width)
        cells = window, concept = np.nonzero(values.max(1))
        sizes = np.full(len(own), LENGTH // WINDOW, np.int32)
        firings = Firings(
            *(sizes, 0 * sizes, np.full(len(values), WINDOW, np.int32)),
            *(np.bincount(window).astype(np.int32), concept.astype(np.int32)),
            *(values.mean(1)[cells], values.max(1)[cells], values.argmax(1)[cells].astype("i2")),
        )
        sample = synthetic.Sample(own, None, list(own), np.ones(len(own), "f4"), [{}] * len(own))
        yield synthetic.store_part(folder, Shard(name, start, start + len(own)), sample, firings)


def claim(output):
    Output.claim(Folder(output))


def planted_run(output, sizes, width=96, words=160):
    folder, analysis = Folder(output), QUICK | {"random_concepts": 6, "top_concepts": 4}
    claim(output)
    study = synthetic.study_of(output, sizes, list(sizes)[1:], analysis=analysis, held_out=0.4)
    parts = {
        name: tuple(store_set(folder, name, count, seed, width, words))
        for seed, (name, count) in enumerate(sizes.items())
    }
    dictionary = synthetic.dictionary_of(study, parts, synthetic.Population(width, window=WINDOW))
    manifest = Manifest(
        "1", study.model_dump(mode="json"), "web", "held_out", {"sae": dictionary}, {}
    )
    publish(folder, manifest, joined({"sae": analyse(folder, study, dictionary)}))
    return Run(output)


class Encoder:
    """Stands in for the model and the SAE, and counts the windows that it is asked for."""

    def __init__(self, run):
        self.folder, self.width, self.windows = (
            run.folder,
            run.manifest.dictionaries["sae"].width,
            0,
        )

    def __call__(self, jobs):
        for job in jobs:
            rows, document = np.unique(job.rows, return_inverse=True)
            table = pa.concat_tables(read_rows(self.folder, job.records, rows, ["tokens"]))
            tokens = np.array(table["tokens"].to_pylist())
            values = activations(tokens, Shard.of_file(job.records).stream, self.width)
            windows = zip(document, job.windows, strict=True)
            marks = [values[d, start : start + job.width, c] for d, (c, _, start) in windows]
            write_marks(self.folder, job, np.array(marks))
            self.windows += len(marks)


def name(run, url, encoder=None, **settings):
    """The run with its names."""
    naming = Naming(**{"model": "namer", "scorer": "scorer", "endpoint": url} | settings)
    described = run.manifest.study | {"naming": naming.model_dump(mode="json")}
    describe_anew(run.folder, Manifest(**vars(run.manifest) | {"study": described}))
    with Job(run.folder.url(), Cluster()) as job:
        Namer(job, naming).run(["sae"], lambda _: Marker("windows/sae", encoder or Encoder(run)))
    return Run(run.folder.url())


def oracle(text, schema, shift=0):
    """With `shift`, every name is another concept's."""
    fields = schema["properties"]
    if "name" in fields:
        words = re.findall(r"w(\d+)", " ".join(re.findall("⟦(.*?)⟧", text)) or text)
        word = int(Counter(words).most_common(1)[0][0]) + shift
        return {"name": f"the word w{word}", "description": "<b>Wherever</b> it stands."}
    if "themes" in fields:
        return {"themes": [f"Rest {i}: it is {i} modulo 8." for i in range(8)]}
    word = re.search(r'pattern: "the word w(\d+)', text)[1]
    if "theme" in fields:
        is_unsure = fields["theme"]["enum"][0] == "unclear" and int(word) % 3 == 0
        return {"theme": "unclear" if is_unsure else f"Rest {int(word) % 8}"}
    excerpts = dict(line.split(": ", 1) for line in text.splitlines()[1:])
    return {
        key: "yes" if f"w{word}" in json.loads(excerpts[key]).split() else "no" for key in fields
    }
