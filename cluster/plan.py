"""What a study needs, what of it is stored, and so what is left. It needs storage, but not Ray."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import NamedTuple

from pydantic import TypeAdapter
from tokenizers import Tokenizer

from chiscope.capture.settings import (
    Calibration,
    CaptureJob,
    Dictionary,
    FitJob,
    Mode,
    Pass,
    Request,
)
from chiscope.cluster.corpora import Corpora, Slice
from chiscope.cluster.inputs import Inputs
from chiscope.configs.sets import RolloutSet, ShardSet, TrueContinuations
from chiscope.configs.study import HELD_OUT, Study
from chiscope.rollouts.settings import Prompted, Rollouts
from chiscope.store.corpus.sampling import NotSurveyed
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folds import Keep, folds_file
from chiscope.store.hashing import fingerprint
from chiscope.store.sets import HeldOutShare, Part, StoredSet
from chiscope.store.shards import Shard
from chiscope.store.status import SetLayout
from chiscope.store.texts import TEXTS

_DRIFT_DOCUMENTS = 500
_FIT_SHARDS = 8
_FIT_TOKENS = {"cpu": 1024, "cuda": 32_768}
MADE = ("fits", "nll", "records", "folds")
"""The folders of what is made from texts."""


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


class Plan:
    """Each answer holds for storage as it was at the last `refresh`.

    Answers depend on earlier stages: all but `uncalibrated` need the calibrations, and those about
    a corpus raise `NotSurveyed` until it has been read.
    """

    def __init__(self, study: Study) -> None:
        self.study, self.inputs = study, Inputs(study)
        self.folder = self.inputs.folder
        self.calibration = cache(self._read_calibration)
        self.corpora = Corpora(
            self.folder, self.inputs.corpora, lambda: self.shard_size, cache(self._tokenizer)
        )
        self.refresh()

    def refresh(self) -> None:
        """Each kind is listed before what it is made from: another driver may be adding to both."""
        self.stored = {n: size for each in MADE for n, size in self.folder.sizes(each).items()}
        self.stored |= self.corpora.refresh() | self.folder.sizes("calibrations")
        self.slices, self.texts = cache(self._slices), self.corpora.texts

    def uncalibrated(self) -> list[Request]:
        return [each for each in self.inputs.requests.values() if each.file not in self.stored]

    def dictionaries(self) -> dict[str, Dictionary]:
        requests = self.inputs.requests.items()
        return {name: Dictionary(each.sae, self.calibration(each.file)) for name, each in requests}

    @property
    def first(self) -> Calibration:
        """For what all dictionaries have in common: the tokenizer and `max_tokens`."""
        files = (each.file for each in self.inputs.requests.values())
        return self.calibration(next(file for file in files if file in self.stored))

    def is_calibrated_once(self) -> bool:
        """Whether `first` is known, and with it all about texts."""
        return len(self.uncalibrated()) < len(self.inputs.requests)

    @cached_property
    def shard_size(self) -> int:
        """Documents per new shard: some tens of seconds of work."""
        on_cpu = max(16, min(256, 2**15 // self.first.mode.max_tokens))
        on_gpu = max(64, min(8192, 2**20 // self.first.mode.max_tokens))
        return self.study.cluster.shard_documents or (
            on_gpu if self.first.device == "cuda" else on_cpu
        )

    def sampled_set(self, name: str) -> str:
        """The set itself, or for true continuations, the set whose prompts they share."""
        spec = self.study.sets[name]
        return spec.continuations_of if isinstance(spec, TrueContinuations) else name

    def is_models_text(self, name: str) -> bool:
        return isinstance(self.study.sets[name], RolloutSet | ShardSet)

    def rollouts(self, name: str) -> Rollouts:
        name = self.sampled_set(name)
        spec, first = self.study.sets[name], self.first
        assert isinstance(spec, RolloutSet)
        generator = self.inputs.generators[name]
        return Rollouts(
            name, generator, spec, self.study.seed, first.mode.max_tokens, first.text_tokens
        )

    def unsampled(self, name: str) -> list[Shard]:
        return [shard for shard, _ in self.slices(name) if shard not in self.texts]

    def with_prompts(self, name: str, shards: Sequence[Shard]) -> list[Prompted]:
        """Each shard of a set with the stored shards of its prompts, if it has any."""
        own = self.sampled_set(name)
        if own not in self.inputs.corpora:
            return [Prompted(shard) for shard in shards]
        rollouts, prompts = self.rollouts(name), defaultdict(list)
        for each, _ in self.corpora.slices(own):
            prompts[rollouts.stream_after(each.stream, is_true=own != name)].append(each)
        return [
            Prompted(s, [p for p in prompts[s.stream] if p.start < s.stop and s.start < p.stop])
            for s in shards
        ]

    def _slices(self, name: str) -> list[Slice]:
        """A set's text shards."""
        if name not in self.inputs.generators:
            return self.corpora.slices(name)
        return [
            Slice(shard, count)
            for stream, count in self._streams(name)
            for shard in self.texts.cover(stream, count, self.shard_size)
        ]

    def _streams(self, name: str) -> list[tuple[str, int]]:
        """Of a set that is decoded from tokens, each with how many of its documents are taken."""
        if name in self.inputs.imported:
            return [(each.stream, count) for each, count in self.inputs.imported[name]]
        rollouts, own = self.rollouts(name), self.sampled_set(name)
        if own not in self.inputs.corpora:
            return [(rollouts.stream, rollouts.spec.documents)]
        return [
            (rollouts.stream_after(piece.stream.name, is_true=own != name), piece.documents)
            for piece in self.corpora.pieces(own)
        ]

    def orphans(self) -> list[str]:
        """What was made from rollouts that are gone. Sampling them again may give other texts."""
        lost = {s.file("") for name in self.inputs.generators for s in self.unsampled(name)}
        made = (name for name in self.stored if name.startswith(("records/", "nll/")))
        return [name for name in made if lost and Shard.of_file(name).file("") in lost]

    def uncaptured(self, names: Sequence[str] = ()) -> list[tuple[Pass, list[CaptureJob]]]:
        """Each pass that has work left, cut down to the SAEs and blocks which that work needs."""
        work = []
        for plan, is_sample in self._passes():
            jobs: dict[tuple[object, ...], CaptureJob] = {}
            for name in names or self.study.sets:
                place = self._place(plan, name)
                for each in self._sample(name) if is_sample else self.slices(name):
                    job = self._job(place, name, *each)
                    if job.nll or any(job.records):
                        jobs.setdefault((job.texts, job.nll, job.keep), job)
            if jobs:
                work.append(_trimmed(plan, list(jobs.values())))
        return work

    def fit_job(self, dictionary: str, name: str) -> FitJob:
        """The first documents of a few shards from all over the set."""
        own, slices = self.dictionaries()[dictionary], self.slices(name)
        slices = slices[:: -(-len(slices) // _FIT_SHARDS)]
        wanted = max(_FIT_SHARDS, _FIT_TOKENS[self.first.device] // self.first.mode.max_tokens)
        each = -(-wanted // len(slices))
        texts = tuple((s.file(TEXTS), min(each, stop - s.start)) for s, stop in slices)
        request = self.inputs.requests[dictionary].file
        return FitJob(f"fits/{fingerprint(request, texts)}.json", name, own, texts)

    def unfitted(self) -> list[FitJob]:
        jobs = (self.fit_job(d, name) for d in self.inputs.requests for name in self.study.sets)
        return [job for job in jobs if job.file not in self.stored]

    def bind_kept_share(self) -> None:
        """The first run fixes the share that `keep` stands for, so a corpus can grow afterwards."""
        if self.study.keep and self._kept_file not in self.stored:
            self.folder.write_json(self._kept_file, {"share": self._kept_share()}, once=True)
            self.refresh()

    def layout(self) -> dict[str, SetLayout]:
        sets = {}
        for name in self.study.sets:
            try:
                streams = {shard.stream: stop for shard, stop in self.slices(name)}
                passes = [
                    self._place(each, name) for each, is_sample in self._passes() if not is_sample
                ]
            except NotSurveyed:
                streams, passes = None, []
            folders = [folder for place in passes for folder in place.records]
            sets[name] = SetLayout(streams, folders, self.study.min_tokens)
        return sets

    def set_named_in(self, message: str) -> str | None:
        """The set that an error is about, by its name or by one of its files."""
        for name in self.study.sets:
            if re.search(rf"(\bof |sets\.){re.escape(name)}(?![\w-])", message):
                return name
        for name, corpus in self.inputs.corpora.items():
            if any(f.url in message for each in corpus.samplers.values() for f in each.files):
                return name
        return None

    def stored_dictionary(self, name: str, *, in_16_bits: bool = False) -> StoredDictionary:
        """Where a dictionary's records are. For float8, `in_16_bits` gives its sample without."""
        dictionary, study = self.dictionaries()[name], self.study
        mode = dictionary.calibration.mode
        plan = self._pass(replace(mode, float8=mode.float8 and not in_16_bits), [dictionary])
        plan, sets = replace(plan, nll=not in_16_bits), {}
        for set_name in study.sets:
            slices = self._sample(set_name) if in_16_bits else self.slices(set_name)
            place = self._place(plan, set_name)
            parts = tuple(self._part(place, *each) for each in slices)
            is_sampled = self.is_models_text(set_name)
            share = self._share(set_name)
            stored = StoredSet(
                set_name, "rollouts" if is_sampled else "corpus", parts, study.min_tokens, share
            )
            sets[set_name] = stored
            if share:
                sets[HELD_OUT] = replace(stored, name=HELD_OUT, is_held_out_share=True)
        calibration, decoder = dictionary.calibration, self.inputs.requests[name].decoder_file
        return StoredDictionary(
            name,
            calibration.width,
            mode.max_tokens,
            study.window,
            calibration.tokenizer_file,
            decoder,
            sets,
        )

    def _read_calibration(self, file: str) -> Calibration:
        return TypeAdapter(Calibration).validate_python(self.folder.read_json(file))

    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_buffer(self.folder.read(self.first.tokenizer_file))

    def _sample(self, name: str) -> list[Slice]:
        """A set's first shards, on which float8 is compared with 16 bits."""
        slices, documents = [], 0
        for each in self.slices(name):
            if documents < _DRIFT_DOCUMENTS:
                slices.append(each)
                documents += len(each.shard)
        return slices

    def _passes(self) -> list[tuple[Pass, bool]]:
        """Each pass, and whether it is only float8's 16-bit sample."""
        by_mode = defaultdict(list)
        for dictionary in self.dictionaries().values():
            by_mode[dictionary.calibration.mode].append(dictionary)
        passes = [self._pass(mode, dictionaries) for mode, dictionaries in by_mode.items()]
        samples = [
            replace(p, mode=replace(p.mode, float8=False), nll=False)
            for p in passes
            if p.mode.float8
        ]
        return [(each, False) for each in passes] + [(each, True) for each in samples]

    def _pass(self, mode: Mode, dictionaries: list[Dictionary]) -> Pass:
        study = self.study
        return Pass(self.inputs.model, mode, tuple(dictionaries), study.window, study.sink_ratio)

    @property
    def _kept_file(self) -> str:
        return f"calibrations/keep-{fingerprint(self.study.reference, self.study.keep)}.json"

    def _kept_share(self) -> float:
        if not self.study.keep:
            return 1.0
        if self._kept_file in self.stored:
            return float(self.folder.read_json(self._kept_file)["share"])
        documents = sum(piece.documents for piece in self.corpora.pieces(self.study.reference))
        return min(1.0, self.study.keep / documents)

    def _share(self, name: str) -> HeldOutShare | None:
        study = self.study
        if name != study.reference or not isinstance(study.held_out, float):
            return None
        return HeldOutShare(study.held_out * self._kept_share(), study.seed)

    def _place(self, plan: Pass, name: str) -> _Place:
        """Every set has NLL but the reference proper."""
        study, share, keep = self.study, self._share(name), None
        if name == study.reference and (kept := self._kept_share()) < 1:
            sample, bins = HeldOutShare(kept, study.seed), study.analysis.length_bins
            keep = Keep(sample, study.min_tokens, bins, plan.mode.max_tokens, study.window)
        has_nll = plan.nll and (name != study.reference or share)
        nll = [plan.nll_folder(None), plan.nll_folder(share)] if has_nll else []
        return _Place([plan.records_folder(d, keep) for d in plan.dictionaries], nll, share, keep)

    def _nll_file(self, place: _Place, shard: Shard) -> str | None:
        files = [shard.file(folder) for folder in place.nll]
        return next((file for file in files if file in self.stored), files[-1] if files else None)

    def _part(self, place: _Place, shard: Shard, stop: int) -> Part:
        captured = place.captured(shard, stop)
        records, nll = captured.file(place.records[0]), self._nll_file(place, captured)
        size = sum(self.stored.get(name, 0) for name in (records, folds_file(records), nll or ""))
        return Part(shard.file(TEXTS), records, nll, stop, size, bool(place.keep))

    def _job(self, place: _Place, name: str, shard: Shard, stop: int) -> CaptureJob:
        def is_stored(file: str) -> bool:
            return file in self.stored and (not place.keep or folds_file(file) in self.stored)

        captured = place.captured(shard, stop)
        nll = self._nll_file(place, captured)
        return CaptureJob(
            texts=shard.file(TEXTS),
            documents=len(captured),
            records=tuple(None if is_stored(f) else f for f in map(captured.file, place.records)),
            nll=None if nll in self.stored else nll,
            nll_share=place.share,
            set=name,
            keep=place.keep,
        )


def _trimmed(plan: Pass, jobs: list[CaptureJob]) -> tuple[Pass, list[CaptureJob]]:
    used = [i for i in range(len(plan.dictionaries)) if any(job.records[i] for job in jobs)] or [0]
    dictionaries = tuple(plan.dictionaries[i] for i in used)
    plan = replace(plan, dictionaries=dictionaries, nll=any(job.nll for job in jobs))
    return plan, [replace(job, records=tuple(job.records[i] for i in used)) for job in jobs]
