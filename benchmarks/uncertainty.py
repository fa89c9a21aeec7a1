"""How often the intervals cover, and how often a study with no true difference finds one.

python -m benchmarks.uncertainty                  # synthetic records
python -m benchmarks.uncertainty --run OUTPUT web # also random splits of a finished run's set
"""

import argparse
from typing import NamedTuple

import numpy as np
from scipy import sparse

from chiscope.analysis.coverage import Coverage, chi_of
from chiscope.analysis.resampling import delta_slope, excess_dispersion, resample
from chiscope.analysis.shape import logs_of, shape_of, slope_concepts
from chiscope.analysis.shifts import moments_of, shifts_of
from chiscope.analysis.units import Units
from chiscope.configs.analysis import Analysis
from chiscope.store import Run
from tests.synthetic import Population

SETTINGS = Analysis()


class Side(NamedTuple):
    s: np.ndarray
    """[document, concept]"""
    units: Units

    @classmethod
    def of(cls, s, seed, texts=None, clusters=None):
        """Documents with equal `texts` are copies."""
        identity = np.random.default_rng(seed).integers(2**63, size=len(s), dtype=np.uint64)
        clusters = np.zeros(len(s)) if clusters is None else clusters + 1
        text = identity if texts is None else identity[texts]
        return cls(s, Units(text, clusters.astype(np.uint64), identity, seed))

    def sums(self, by, chosen):
        rows = np.flatnonzero(chosen)
        return (
            sparse.csr_array((np.ones(len(rows), "f4"), (by[rows], rows)), (by.max() + 1, len(by)))
            @ self.s
        )

    def moments(self):
        units, everything = self.units, np.ones(len(self.s), bool)
        by = units.of_document
        if units.hold_different_texts:
            by = units.groups(everything, SETTINGS.groups)
        return moments_of(self.sums(by, everything), np.count_nonzero(self.s, axis=0))


class Trial(NamedTuple):
    slope_covers: bool
    excess_covers: bool
    discovers: bool


def discoveries(own, reference):
    return shifts_of(own.moments(), reference.moments()).q < SETTINGS.false_discovery_rate


def trial(reference, held_out, own, seed):
    """The steps of the analysis, on matrices instead of stored records."""
    whole = reference.moments()
    coverage = Coverage(chi_of(whole.total), whole.firing_documents, len(reference.s))
    count = min(len(own.s), len(held_out.s))
    concepts = slope_concepts(coverage, count, SETTINGS)
    shapes, resampled = [], []
    for side in (own, held_out):
        chosen = side.units.subsample(np.ones(len(side.s), bool), count, "draw 0")
        groups = side.sums(side.units.groups(chosen, SETTINGS.groups), chosen)
        shapes.append(shape_of(*logs_of(chi_of(groups.sum(0)), coverage.chi, concepts)))
        draws = (SETTINGS.resamples, SETTINGS.splits, seed)
        resampled.append(resample(coverage.chi, concepts, *draws, groups))
    delta, excess = delta_slope(*shapes, *resampled), excess_dispersion(*shapes, *resampled)
    return Trial(
        delta.delta_low <= 0 <= delta.delta_high,
        excess.excess_low <= 0 <= excess.excess_high,
        discoveries(own, reference).any(),
    )


def _plain(population, count, seed, **settings):
    return Side.of(population.draw(count, seed, **settings).s, seed)


def _with_copies(population, count, seed):
    """A third of the texts are there several times."""
    random = np.random.default_rng(seed)
    texts = np.repeat(np.arange(count), random.choice([1, 2, 5], count, p=[0.67, 0.22, 0.11]))[
        :count
    ]
    return Side.of(population.draw(texts[-1] + 1, seed).s[texts], seed, texts)


def _in_files(population, count, seed):
    """Each file has four documents on one topic."""
    files = np.arange(count) // 4
    topics = np.random.default_rng(seed).integers(len(population.topics), size=count)[files]
    return Side.of(population.draw(count, seed, topics=topics).s, seed, clusters=files)


def _three(draw, population, seed, counts=(1200, 300, 300)):
    return [draw(population, count, 3 * seed + i) for i, count in enumerate(counts)]


SCENARIOS = {
    "equal counts": lambda p, seed: _three(_plain, p, seed),
    "unequal counts": lambda p, seed: _three(_plain, p, seed, (1200, 300, (100, 900)[seed % 2])),
    "unequal lengths": lambda p, seed: [
        *_three(_plain, p, seed, (1200, 300)),
        _plain(p, 300, 3 * seed + 2, length=0.2),
    ],
    "duplicates": lambda p, seed: _three(_with_copies, p, seed),
    "single-topic files": lambda p, seed: _three(_in_files, p, seed),
}


def null_rates(sides_of, trials):
    return Trial(*np.mean([trial(*sides_of(seed), seed) for seed in range(trials)], axis=0))


def random_split(s, hashes):
    """A fifth each for held-out and the set, with copies on one side."""
    texts = np.unique(hashes, return_inverse=True)[1]

    def sides_of(seed):
        side = np.random.default_rng(seed).choice(3, len(texts), p=[0.6, 0.2, 0.2])[texts]
        copies = [np.unique(texts[side == i], return_inverse=True)[1] for i in range(3)]
        return [Side.of(s[side == i], seed, copies[i]) for i in range(3)]

    return sides_of


def planted(population, seed, concepts, factor):
    """The share of the changed concepts that is found, and how many others are."""
    factors = np.ones(population.width)
    factors[concepts] = factor
    own = _plain(population, 1000, 2 * seed, factors=factors)
    found = discoveries(own, _plain(population, 2000, 2 * seed + 1))
    return found[concepts].mean(), np.delete(found, concepts).sum()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=300)
    parser.add_argument("--run", nargs=2, metavar=("OUTPUT", "SET"), action="append", default=[])
    options = parser.parse_args()
    population = Population(1024, window=256, windows=1)
    cases = {name: lambda seed, f=f: f(population, seed) for name, f in SCENARIOS.items()}
    for output, name in options.run:
        run = Run(output)
        names = [name, run.manifest.held_out] if name == run.manifest.reference else [name]
        s = sparse.vstack([run.firings(each) for each in names]).toarray()
        hashes = np.concatenate([run.documents(each)["text_hash"] for each in names])
        cases[f"splits of {name} ({len(s)})"] = random_split(s, hashes)
    print(f"{'no true difference':<28} Δ slope covers  excess covers  any discovery")
    for name, sides_of in cases.items():
        print(f"{name:<28}" + "".join(f"{x:>15.1%}" for x in null_rates(sides_of, options.trials)))
    order, random = np.argsort(-population.rates), np.random.default_rng(0)
    for name, choose, factor in (
        ("the 10 densest, sixfold", lambda: order[:10], 6),
        ("40 at random, threefold", lambda: random.choice(order, 40, replace=False), 3),
        ("40 at random, to a third", lambda: random.choice(order, 40, replace=False), 1 / 3),
    ):
        found, others = np.mean(
            [planted(population, i, choose(), factor) for i in range(20)], axis=0
        )
        print(f"{name}: {found:.0%} found, and {others:.1f} of the other concepts")


if __name__ == "__main__":
    main()
