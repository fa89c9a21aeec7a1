"""Where each set's records go, and which of them are still to be made."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from chiscope.capture.settings import CaptureJob, Dictionary, Mode, Pass
from chiscope.cluster.corpora import Slice
from chiscope.cluster.plan import Plan
from chiscope.concepts.atlas.records import Annotation
from chiscope.configs.study import HELD_OUT
from chiscope.store.corpus.sampling import NotSurveyed
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folds import Keep, folds_file
from chiscope.store.hashing import fingerprint
from chiscope.store.sets import HeldOutShare, Part, StoredSet
from chiscope.store.shards import Shard
from chiscope.store.status import SetLayout
from chiscope.store.texts import TEXTS

_DRIFT_DOCUMENTS = 500


class _Place(NamedTuple):
    """Where one pass stores one set."""

    records: list[str]
    """A folder per dictionary."""
    nll: list[str]
    """Folders that would do. New files go to the last."""
    share: HeldOutShare | None
    keep: Keep | None

    def captured(self, shard: Shard, stop: int) -> Shard:
        """Sums cannot be cut short afterwards, so they hold no document past the set's last."""
        return replace(shard, stop=min(shard.stop, stop)) if self.keep else shard


class Records:
    """Like the plan's, its answers need the calibrations, and hold as of the last refresh."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.study = plan, plan.study

    def uncaptured(
        self, names: Sequence[str] = ()
    ) -> list[tuple[Pass | Annotation, list[CaptureJob]]]:
        """Each pass that has work left, cut down to the SAEs and blocks which that work needs."""
        work: list[tuple[Pass | Annotation, list[CaptureJob]]] = []
        for each, is_sample in self._passes():
            jobs: dict[tuple[object, ...], CaptureJob] = {}
            for name in names or self.study.sets:
                place = self._place(each, name)
                for shard, stop in self._slices(name, is_sample):
                    job = self._job(place, name, shard, stop)
                    if job.nll or any(job.records):
                        jobs.setdefault((job.texts, job.nll, job.keep), job)
            if left := list(jobs.values()):
                work.append(_trimmed(each, left) if isinstance(each, Pass) else (each, left))
        return work

    def bind_kept_share(self) -> None:
        """The first run fixes the share that `keep` stands for, so a corpus can grow afterwards."""
        if self.study.keep and self._kept_file not in self.plan.stored:
            self.plan.folder.write_json(self._kept_file, {"share": self._kept_share()}, once=True)
            self.plan.refresh()

    def layout(self) -> dict[str, SetLayout]:
        sets = {}
        for name in self.study.sets:
            try:
                streams = {shard.stream: stop for shard, stop in self.plan.slices(name)}
                places = [self._place(p, name) for p, is_sample in self._passes() if not is_sample]
            except NotSurveyed:
                streams, places = None, []
            folders = [folder for place in places for folder in place.records]
            sets[name] = SetLayout(streams, folders, self.study.min_tokens)
        return sets

    def stored_dictionary(self, name: str, *, in_16_bits: bool = False) -> StoredDictionary:
        """Where a dictionary's records are. For float8, `in_16_bits` gives its sample without."""
        inputs, window = self.plan.inputs, self.study.window
        if name not in inputs.requests:
            own = inputs.annotation
            assert own
            sizes = own.annotator.width, own.max_tokens, window
            files = own.tokenizer_file, own.decoder_file
            return StoredDictionary(name, *sizes, *files, self._sets(own), is_annotator=True)
        dictionary = self.plan.dictionaries()[name]
        calibration, mode = dictionary.calibration, dictionary.calibration.mode
        each = self._pass(replace(mode, float8=mode.float8 and not in_16_bits), [dictionary])
        sets = self._sets(replace(each, nll=not in_16_bits), is_sample=in_16_bits)
        files = calibration.tokenizer_file, inputs.requests[name].decoder_file
        return StoredDictionary(name, calibration.width, mode.max_tokens, window, *files, sets)

    def token_pass(self, name: str) -> Pass:
        """One SAE's, with a window for each token."""
        dictionary = self.plan.dictionaries()[name]
        return replace(self._pass(dictionary.calibration.mode, [dictionary]), window=1, nll=False)

    def _sets(self, each: Pass | Annotation, is_sample: bool = False) -> dict[str, StoredSet]:
        sets = {}
        for name in self.study.sets:
            place = self._place(each, name)
            parts = tuple(self._part(place, *own) for own in self._slices(name, is_sample))
            is_sampled = self.plan.is_models_text(name)
            sets[name] = StoredSet(
                name,
                "rollouts" if is_sampled else "corpus",
                parts,
                self.study.min_tokens,
                place.share,
            )
            if place.share:
                sets[HELD_OUT] = replace(sets[name], name=HELD_OUT, is_held_out_share=True)
        return sets

    def _slices(self, name: str, is_sample: bool) -> list[Slice]:
        """A sample is a set's first shards, on which float8 is compared with 16 bits."""
        if not is_sample:
            return self.plan.slices(name)
        slices, documents = [], 0
        for each in self.plan.slices(name):
            if documents < _DRIFT_DOCUMENTS:
                slices.append(each)
                documents += len(each.shard)
        return slices

    def _passes(self) -> list[tuple[Pass | Annotation, bool]]:
        """Each pass, and whether it is only float8's 16-bit sample."""
        by_mode = defaultdict(list)
        for dictionary in self.plan.dictionaries().values():
            by_mode[dictionary.calibration.mode].append(dictionary)
        passes = [self._pass(mode, dictionaries) for mode, dictionaries in by_mode.items()]
        float8 = (each for each in passes if each.mode.float8)
        samples = [replace(p, mode=replace(p.mode, float8=False), nll=False) for p in float8]
        whole = filter(None, [*passes, self.plan.inputs.annotation])
        return [*((each, False) for each in whole), *((each, True) for each in samples)]

    def _pass(self, mode: Mode, dictionaries: list[Dictionary]) -> Pass:
        model, study = self.plan.inputs.model, self.study
        return Pass(model, mode, tuple(dictionaries), study.window, study.sink_ratio)

    @property
    def _kept_file(self) -> str:
        return f"calibrations/keep-{fingerprint(self.study.reference, self.study.keep)}.json"

    def _kept_share(self) -> float:
        if not self.study.keep:
            return 1.0
        if self._kept_file in self.plan.stored:
            return float(self.plan.folder.read_json(self._kept_file)["share"])
        documents = sum(p.documents for p in self.plan.corpora.pieces(self.study.reference))
        return min(1.0, self.study.keep / documents)

    def _place(self, each: Pass | Annotation, name: str) -> _Place:
        """Under an SAE, every set has NLL but the reference proper."""
        study, share, keep = self.study, None, None
        max_tokens = each.mode.max_tokens if isinstance(each, Pass) else each.max_tokens
        if name == study.reference:
            if isinstance(study.held_out, float):
                share = HeldOutShare(study.held_out * self._kept_share(), study.seed)
            if (kept := self._kept_share()) < 1:
                sample, bins = HeldOutShare(kept, study.seed), study.analysis.length_bins
                keep = Keep(sample, study.min_tokens, bins, max_tokens, study.window)
        if isinstance(each, Annotation):
            return _Place([each.records_folder(keep)], [], share, keep)
        has_nll = each.nll and (name != study.reference or share)
        nll = [each.nll_folder(None), each.nll_folder(share)] if has_nll else []
        return _Place([each.records_folder(d, keep) for d in each.dictionaries], nll, share, keep)

    def _nll_file(self, place: _Place, shard: Shard) -> str | None:
        files = [shard.file(folder) for folder in place.nll]
        return next((f for f in files if f in self.plan.stored), files[-1] if files else None)

    def _part(self, place: _Place, shard: Shard, stop: int) -> Part:
        captured, stored = place.captured(shard, stop), self.plan.stored
        records, nll = captured.file(place.records[0]), self._nll_file(place, captured)
        size = sum(stored.get(name, 0) for name in (records, folds_file(records), nll or ""))
        return Part(shard.file(TEXTS), records, nll, stop, size, bool(place.keep))

    def _job(self, place: _Place, name: str, shard: Shard, stop: int) -> CaptureJob:
        captured, stored = place.captured(shard, stop), self.plan.stored

        def is_stored(file: str) -> bool:
            return file in stored and (not place.keep or folds_file(file) in stored)

        nll = self._nll_file(place, captured)
        return CaptureJob(
            texts=shard.file(TEXTS),
            documents=len(captured),
            records=tuple(None if is_stored(f) else f for f in map(captured.file, place.records)),
            nll=None if nll in stored else nll,
            nll_share=place.share,
            set=name,
            keep=place.keep,
        )


def _trimmed(plan: Pass, jobs: list[CaptureJob]) -> tuple[Pass, list[CaptureJob]]:
    used = [i for i in range(len(plan.dictionaries)) if any(job.records[i] for job in jobs)] or [0]
    dictionaries = tuple(plan.dictionaries[i] for i in used)
    plan = replace(plan, dictionaries=dictionaries, nll=any(job.nll for job in jobs))
    return plan, [replace(job, records=tuple(job.records[i] for i in used)) for job in jobs]
