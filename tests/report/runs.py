"""Finished runs of synthetic records, and a browser to read their reports in."""

import shutil
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from chiscope.analysis.study import analyse
from chiscope.store import Run
from chiscope.store.results import Manifest, publish
from tests import synthetic

RAISED, SILENCED = 40, 41
HOSTILE = "_</script><img src=x onerror=alert(1)><b>$\\oops$ ../'\"&amp; %{x}"
QUICK = {"resamples": 40, "reruns": 4, "splits": 4, "count_control_draws": 2, "groups": 32}
_OFFLINE = ("quic", "background-networking", "component-update", "sync")


def published(
    output,
    population,
    samples,
    *,
    places=None,
    saes=("sae",),
    more=None,
    provenance=None,
    **settings,
):
    """`places` has sets' `group` and `step`, and `more` has further tables' rows."""
    settings = {"analysis": QUICK} | settings
    folder, study, dictionary = synthetic.stored_study(output, population, samples, **settings)
    tables = analyse(folder, study, dictionary)
    tables |= {name: pa.Table.from_pylist(rows) for name, rows in (more or {}).items()}
    tables = {
        name: pa.concat_tables(
            table.add_column(0, "dictionary", pa.repeat(sae, len(table))) for sae in saes
        )
        for name, table in tables.items()
    }
    described = study.model_dump(mode="json")
    for name, place in (places or {}).items():
        described["sets"][name] |= place
    dictionaries = {sae: replace(dictionary, name=sae) for sae in saes}
    publish(
        folder,
        Manifest(
            "1", described, study.reference, study.held_out_set, dictionaries, provenance or {}
        ),
        tables,
    )
    return Run(output)


def checkpoints(output, steps):
    """Each is closer to the reference than the one before, and less garbled."""
    population = synthetic.Population(256)
    distance = np.random.default_rng(0).standard_normal(256)
    samples = {"data": population.draw(500, 0)}
    for index, step in enumerate(steps, 1):
        sample = population.draw(100, index, factors=np.exp(1.5 * distance / index**0.5))
        sample.nll[: 40 // index] = 9
        samples[f"step{step}"] = sample
    places = {f"step{step}": {"group": "pretraining", "step": step} for step in steps}
    return published(output, population, samples, places=places, rollouts=list(places))


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert path, "Chromium must be on PATH: apt-get install chromium"
    flags = ["--no-first-run", *(f"--disable-{what}" for what in _OFFLINE)]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)
