"""Copies finished work from the run folders that a study names under `reuse`.

A file's name says what it holds and how it was made, so a file of the right name is the right one.
"""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

from chiscope.cluster.plan import MADE, Plan
from chiscope.cluster.progress import Progress
from chiscope.cluster.records import Records
from chiscope.store.corpus.streams import SURVEYS
from chiscope.store.folder import Folder
from chiscope.store.folds import folds_file, peaks_file
from chiscope.store.shards import Shard
from chiscope.store.texts import TEXTS


class Lender:
    """Each method copies what the plan lacks of one kind."""

    def __init__(self, url: str, plan: Plan, progress: Progress) -> None:
        self.folder, self.plan, self.progress = Folder(url), plan, progress
        kinds = (*MADE, SURVEYS, TEXTS, "calibrations", "dictionaries")
        self.stored = {name for each in kinds for name in self.folder.names(each)}

    def calibrations(self) -> None:
        requests = [each for each in self.plan.uncalibrated() if each.file in self.stored]
        if requests:  # first the files that a calibration names
            tokenizers = [name for name in self.stored if name.startswith("dictionaries/tokenizer")]
            self._copy([*tokenizers, *(each.decoder_file for each in requests)], "dictionaries")
        self._copy((each.file for each in requests), "calibrations")

    def surveys(self) -> bool:
        """Whether there were any."""
        streams = self.plan.corpora.unsurveyed()
        return self._copy((stream.survey_file for stream in streams), SURVEYS)

    def texts(self) -> None:
        plan = self.plan
        lacking = {
            shard.stream: stop
            for name in plan.study.sets
            for shard, stop in plan.slices(name)
            if shard not in plan.texts
        }
        shards = (Shard.of_file(name) for name in self.stored if name.startswith(TEXTS))
        self._copy((s.file(TEXTS) for s in shards if s.start < lacking.get(s.stream, 0)), TEXTS)

    def records(self) -> None:
        plan, sums, names = self.plan, [], []
        for job in (job for _, jobs in Records(plan).uncaptured() for job in jobs):
            wanted = [name for name in (*job.records, job.nll) if name and name in self.stored]
            # Two engines sample other texts from one seed, so equal names are not enough there.
            if wanted and (job.set not in plan.inputs.generators or self._has_the_same(job.texts)):
                names += wanted
                if job.keep:
                    kept = filter(lambda name: name.startswith("records/"), wanted)
                    sums += [file(name) for name in kept for file in (folds_file, peaks_file)]
        self.stored |= set(sums)
        self._copy(sums, "sums")
        self._copy([*names, *(job.file for job in plan.unfitted())], "records")

    def _has_the_same(self, name: str) -> bool:
        return name in self.stored and self.folder.read(name) == self.plan.folder.read(name)

    def _copy(self, names: Iterable[str], what: str) -> bool:
        if not (wanted := (set(names) & self.stored) - self.plan.stored.keys()):
            return False
        stage = self.progress.stage(f"Reusing {what}", len(wanted), "files")
        with stage as advance, ThreadPoolExecutor(16) as threads:
            for _ in threads.map(lambda name: self.plan.folder.copy(self.folder, name), wanted):
                advance(1)
        self.plan.refresh()
        return True
