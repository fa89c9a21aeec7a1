"""The naming stage of a study, which adds its tables to the published results."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa

from chiscope.analysis.passes import Workers
from chiscope.cluster.asking import Asker
from chiscope.cluster.job import Job
from chiscope.cluster.outlook import outlook
from chiscope.cluster.plan import Plan
from chiscope.cluster.provenance import manifest_of
from chiscope.concepts.language.answers import Cost, Topic, spent
from chiscope.concepts.language.limits import BudgetSpent
from chiscope.concepts.language.questions import Answer, Question
from chiscope.concepts.naming.costs import cost_row, most_work, selected_work
from chiscope.concepts.naming.schemas import table_of
from chiscope.concepts.naming.selection import Selection
from chiscope.concepts.naming.stage import Means, name_concepts
from chiscope.configs.naming import Naming
from chiscope.configs.version import VERSION
from chiscope.store import Run
from chiscope.store.hashing import fingerprint
from chiscope.store.marks import Marker
from chiscope.store.results import (
    is_published,
    joined,
    publish_names,
    published_names,
    withdraw_names,
)
from chiscope.store.tables import Results

_NO_EFFECT = {"budget", "concurrency", "requests_per_minute", "tokens_per_minute", "timeout"}
_READ_BY_THE_DRIVER = 1 << 28
"""Fewer bytes of records are read sooner than Ray's tasks would start."""


class Estimate(NamedTuple):
    cost: Cost
    is_bound: bool
    """Whether the lists are unknown yet, and so were taken to be full."""
    spent: Cost


def estimate(plan: Plan) -> Estimate:
    study, settings = plan.study, plan.study.naming
    assert settings
    is_captured = not plan.uncalibrated() and not any(o.tokens_left for o in outlook(plan).values())
    if is_known := is_captured and is_published(plan.folder, manifest_of(plan).version):
        run = Run(study.output)
        work = [
            selected_work(Selection(Results(run, name), settings)) for name in plan.inputs.named
        ]
    else:
        sets = max(len(study.sets) - 1 - isinstance(study.held_out, str), 1)
        work = [
            most_work(settings, study.analysis, sets, s.width or 0)
            for s in plan.inputs.named.values()
        ]
    costs = [each.cost(settings) for each in work]
    return Estimate(Cost(*map(sum, zip(*costs, strict=True))), not is_known, spent(plan.folder))


class Namer:
    """Making one checks its models and keys, which is worth doing before a long capture."""

    def __init__(self, job: Job, settings: Naming) -> None:
        self.job, self.settings = job, settings
        self.askers = [Asker(job, m, settings.budget) for m in (settings.namer, settings.second)]
        if settings.second == settings.namer:  # one pace for one endpoint
            self.askers[1] = self.askers[0]
        self._stopped: BudgetSpent | None = None
        self._asked: dict[tuple[str, Asker], dict[int, Answer]] = defaultdict(dict)

    def run(self, dictionaries: Sequence[str], marker_of: Callable[[str], Marker]) -> None:
        """If the budget runs out, it publishes what there is before it says so."""
        folder, run = self.job.folder, Run(self.job.folder.url())
        models = [asker.identity for asker in self.askers]
        settings = self.settings.model_dump(exclude=_NO_EFFECT)
        version = f"names-{fingerprint(VERSION, settings, models)}"
        if published_names(folder) == version:
            return
        withdraw_names(folder)  # or, if this fails, they would pass for these settings'
        tables = {name: self._name(Results(run, name), marker_of(name)) for name in dictionaries}
        if self._stopped:
            version += f"-after-{spent(folder).requests}"
        publish_names(folder, run.manifest.version, version, joined(tables))
        if self._stopped:
            raise self._stopped

    def _name(self, results: Results, marker: Marker) -> dict[str, pa.Table]:
        selection, self._asked = Selection(results, self.settings), defaultdict(dict)
        requests, tokens = selected_work(selection).cost(self.settings)
        self.job.progress.note(
            f"{results.name}: {len(selection.names):,} names and their tests take about "
            f"{requests:,} requests and {tokens:,} tokens, less what is stored."
        )
        namer, scorer = (partial(self._ask, asker) for asker in self.askers)
        tables = name_concepts(selection, Means(namer, scorer, marker, self._workers(results)))
        costs = [
            {"task": topic, "model": asker.settings.model}
            | cost_row(Topic(self.job.folder, asker.identity, topic), answers)
            for (topic, asker), answers in self._asked.items()
        ]
        return tables | {"naming_costs": table_of("naming_costs", costs)}

    def _ask(self, asker: Asker, topic: str, questions: Sequence[Question]) -> list[Answer]:
        if not questions:
            return []
        try:
            answers = [] if self._stopped else asker(topic, questions)
        except BudgetSpent as error:
            self._stopped, answers = error, []
        answers = answers or list(
            map(Topic(self.job.folder, asker.identity, topic).answer, questions)
        )
        self._asked[topic, asker].update(zip((q.key for q in questions), answers, strict=True))
        return answers

    def _workers(self, results: Results) -> Workers:
        sets = results.dictionary.sets.values()
        if sum(part.size for each in sets for part in each.parts) < _READ_BY_THE_DRIVER:
            return Workers()
        compute = self.job.compute
        from chiscope.cluster.tasks import cpu_count  # it imports Ray, which `compute` sets up

        compute.machines.require({"CPU": 1})
        return Workers(compute.on_cpus, cpu_count())
