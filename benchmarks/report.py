"""Size, build time, time to usable and search time of a report, on synthetic records.

python -m benchmarks.report     # 65,536 concepts; a reference, held-out and six sets
"""

import argparse
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from chiscope.configs.report import Report
from chiscope.report.page import write_report
from chiscope.store import Run
from tests import synthetic
from tests.report import runs

WIDTH, SETS, DOCUMENTS, VOCABULARY = 65_536, 6, 128, 50_000
CHISCOPE = Path(sys.executable).with_name("chiscope")
QUERIES = ("e", "th", "ing", "a e", "4711", "no such token")
_SEARCH = """(query) => new Promise((done) => {
    const [field, start] = [document.querySelector("[name=search]"), performance.now()];
    new MutationObserver((_, observer) => {
        observer.disconnect();
        requestAnimationFrame(() => setTimeout(() => done(performance.now() - start)));
    }).observe(document.querySelector("#explorer tbody"), { childList: true });
    field.value = query;
    field.dispatchEvent(new Event("input", { bubbles: true }));
})"""


class Samples(dict):
    """Drawn as they are stored, since 128 documents take 130 MB."""

    def items(self):
        return ((name, draw()) for name, draw in super().items())


def write_run(output):
    """Four windows, a vocabulary of random words, and rates at which nearly every concept fires."""
    random = np.random.default_rng(0)
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = {
        " " + "".join(random.choice(letters, random.integers(3, 10))) for _ in range(VOCABULARY)
    }
    synthetic.WORDS += sorted(words - set(synthetic.WORDS))
    population = synthetic.Population(WIDTH, l0=100, window=256, windows=4)

    def drawing(index, count):
        factors = random.lognormal(0, 0.2 * index, WIDTH)
        return lambda: population.draw(count, index, factors=factors, length=1.2)

    names = [f"set_{index}" for index in range(1, SETS + 1)]
    samples = {"reference": drawing(0, 4 * DOCUMENTS)}
    samples |= {name: drawing(index, DOCUMENTS) for index, name in enumerate(names, 1)}
    runs.published(output, population, Samples(samples), rollouts=names[1:], held_out=0.25)


def time_build(output):
    start = time.perf_counter()
    subprocess.run([CHISCOPE, "report", output], check=True, stdout=subprocess.DEVNULL)
    size, figures = (output / "report.html").stat().st_size, len(list(output.glob("figures/*")))
    print(f"chiscope report, with {figures} files in figures/: {time.perf_counter() - start:.0f} s")
    print(f"report.html: {size / 1e6:.1f} MB")


def time_examples(output):
    start = time.perf_counter()
    subprocess.run([CHISCOPE, "show", output, "4711"], check=True, stdout=subprocess.DEVNULL)
    print(f"chiscope show: {time.perf_counter() - start:.1f} s")
    start = time.perf_counter()
    write_report(Run(output), Report(examples=True, figures=False))
    size = (output / "report.html").stat().st_size
    print(
        f"with examples and no figures/: {time.perf_counter() - start:.0f} s, {size / 1e6:.1f} MB"
    )


def time_page(output, repeats=5):
    usable, searches, openings = [], [], []
    with runs.chromium() as browser:
        for _ in range(repeats):
            page = browser.new_page()
            page.goto((output / "report.html").as_uri(), wait_until="commit")
            ready = "document.body?.classList.contains('ready') && performance.now()"
            usable.append(page.wait_for_function(ready).json_value())
            start = time.perf_counter()
            page.locator("#moved [data-concept]").first.click()
            page.wait_for_selector("dialog[open]")
            openings.append(1000 * (time.perf_counter() - start))
            page.keyboard.press("Escape")
            page.locator("#concepts").evaluate("(section) => section.scrollIntoView()")
            page.wait_for_selector("figure[data-name=noise-rerun].drawn")
            searches += [page.evaluate(_SEARCH, query) for query in QUERIES]
            page.close()
    timed = {"usable, with the table filled": usable, "first concept opened": openings}
    for title, times in (timed | {"search, until painted": searches}).items():
        print(f"{title}: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"))
    output = parser.parse_args().folder.resolve() / "report"
    if not (output / "run.json").exists():
        shutil.rmtree(output, ignore_errors=True)
        write_run(output)
    time_build(output)
    time_page(output)
    time_examples(output)


if __name__ == "__main__":
    main()
