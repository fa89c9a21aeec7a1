"""What a study needs, what of it is stored, and so what is left. It needs storage, but not Ray."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from pydantic import TypeAdapter
from tokenizers import Tokenizer

from chiscope.capture.settings import Calibration, CaptureJob, Dictionary, Mode, Pass, Request
from chiscope.cluster.inputs import Inputs
from chiscope.configs.sets import RolloutSet
from chiscope.configs.study import HELD_OUT, Study
from chiscope.rollouts.settings import Rollouts
from chiscope.store.corpus.sampling import NotSurveyed, Piece, gather
from chiscope.store.corpus.streams import SURVEYS, Stream, Survey
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.sets import HeldOutShare, Part, StoredSet
from chiscope.store.shards import Shard, StoredShards
from chiscope.store.texts import TEXTS

_DRIFT_DOCUMENTS = 500
_STORED = ("calibrations", SURVEYS, TEXTS, "records", "nll")


class Slice(NamedTuple):
    """A shard's documents up to `stop`."""

    shard: Shard
    stop: int


class Plan:
    """Each answer holds for storage as it was at the last `refresh`.

    Answers depend on earlier stages: all but `uncalibrated` need the calibrations, and those about
    a corpus raise `NotSurveyed` until it has been read.
    """

    def __init__(self, study: Study) -> None:
        self.study, self.inputs = study, Inputs(study)
        self.folder = self.inputs.folder
        self.calibration = cache(self._read_calibration)
        self.pieces = cache(self._draw)
        self._surveys: dict[str, Survey] = {}
        self.refresh()

    def refresh(self) -> None:
        self.stored = {name for folder in _STORED for name in self.folder.names(folder)}
        self.texts = StoredShards(name for name in self.stored if name.startswith(TEXTS))

    def uncalibrated(self) -> list[Request]:
        return [each for each in self.inputs.requests.values() if each.file not in self.stored]

    def dictionaries(self) -> dict[str, Dictionary]:
        requests = self.inputs.requests.items()
        return {name: Dictionary(each.sae, self.calibration(each.file)) for name, each in requests}

    @property
    def first(self) -> Calibration:
        """For what all dictionaries have in common: the tokenizer and `max_tokens`."""
        return self.calibration(next(iter(self.inputs.requests.values())).file)

    @property
    def shard_size(self) -> int:
        """Documents per new shard: some tens of seconds of work."""
        on_cpu = max(16, min(256, 2**15 // self.first.mode.max_tokens))
        on_gpu = max(64, min(8192, 2**20 // self.first.mode.max_tokens))
        return self.study.cluster.shard_documents or (
            on_gpu if self.first.device == "cuda" else on_cpu
        )

    def unsurveyed(self) -> list[Stream]:
        """Streams to read before the corpora's draws are known. There may be more afterwards."""
        try:
            gather([partial(self.pieces, name) for name in self.inputs.corpora])
        except NotSurveyed as missing:
            return list({stream.name: stream for stream in missing.streams}.values())
        return []

    def unread(self) -> list[tuple[Piece, list[Shard]]]:
        """Text shards of corpora that are not stored."""
        missing = {}
        for piece in (piece for name in self.inputs.corpora for piece in self.pieces(name)):
            if shards := [shard for shard in self._cover(piece) if shard not in self.texts]:
                missing[piece.stream.name] = piece, shards
        return list(missing.values())

    def rollouts(self, name: str) -> Rollouts:
        spec, first = self.study.sets[name], self.first
        assert isinstance(spec, RolloutSet)
        generator = self.inputs.generators[name]
        return Rollouts(
            name, generator, spec, self.study.seed, first.mode.max_tokens, first.text_tokens
        )

    def unsampled(self, name: str) -> list[Shard]:
        return [shard for shard, _ in self.slices(name) if shard not in self.texts]

    def slices(self, name: str) -> list[Slice]:
        """A set's text shards."""
        if name in self.inputs.generators:
            rollouts = self.rollouts(name)
            count = rollouts.spec.documents
            return [
                Slice(s, count) for s in self.texts.cover(rollouts.stream, count, self.shard_size)
            ]
        return [
            Slice(s, piece.documents) for piece in self.pieces(name) for s in self._cover(piece)
        ]

    def uncaptured(self) -> list[tuple[Pass, list[CaptureJob]]]:
        """Each pass that has work left, cut down to the SAEs and blocks which that work needs."""
        work = []
        for plan, is_sample in self._passes():
            jobs: dict[tuple[str, str | None], CaptureJob] = {}
            for name in self.study.sets:
                for shard, _ in self._sample(name) if is_sample else self.slices(name):
                    job = self._job(plan, name, shard)
                    if job.nll or any(job.records):
                        jobs.setdefault((job.texts, job.nll), job)
            if jobs:
                work.append(_trimmed(plan, list(jobs.values())))
        return work

    def stored_dictionary(self, name: str, *, in_16_bits: bool = False) -> StoredDictionary:
        """Where a dictionary's records are. For float8, `in_16_bits` gives its sample without."""
        dictionary, study = self.dictionaries()[name], self.study
        mode = dictionary.calibration.mode
        plan = self._pass(replace(mode, float8=mode.float8 and not in_16_bits), [dictionary])
        sets = {}
        for set_name in study.sets:
            slices = self._sample(set_name) if in_16_bits else self.slices(set_name)
            parts = tuple(
                Part(
                    shard.file(TEXTS),
                    shard.file(plan.records_folder(dictionary)),
                    None if in_16_bits else self._nll_file(plan, set_name, shard),
                    stop,
                )
                for shard, stop in slices
            )
            is_sampled = set_name in self.inputs.generators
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

    def _draw(self, name: str) -> list[Piece]:
        tokenizer = cache(
            lambda: Tokenizer.from_buffer(self.folder.read(self.first.tokenizer_file))
        )
        return self.inputs.corpora[name].pieces(self._read_surveys, tokenizer)

    def _read_surveys(self, streams: Sequence[Stream]) -> list[Survey]:
        if missing := [stream for stream in streams if stream.survey_file not in self.stored]:
            raise NotSurveyed(missing)
        if new := list({stream.survey_file for stream in streams} - self._surveys.keys()):
            with ThreadPoolExecutor(1 if self.folder.is_local else 32) as threads:
                found = threads.map(self.folder.read_json, new)
                self._surveys |= {
                    name: Survey(**each) for name, each in zip(new, found, strict=True)
                }
        return [self._surveys[stream.survey_file] for stream in streams]

    def _cover(self, piece: Piece) -> list[Shard]:
        return self.texts.cover(piece.stream.name, piece.documents, self.shard_size)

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

    def _share(self, name: str) -> HeldOutShare | None:
        study = self.study
        splits = name == study.reference and isinstance(study.held_out, float)
        return HeldOutShare(float(study.held_out), study.seed) if splits else None

    def _nll_file(self, plan: Pass, name: str, shard: Shard) -> str | None:
        """Every set has NLL but the reference proper."""
        of_all, share = shard.file(plan.nll_folder(None)), self._share(name)
        if not plan.nll or (name == self.study.reference and not share):
            return None
        return shard.file(plan.nll_folder(share)) if share and of_all not in self.stored else of_all

    def _job(self, plan: Pass, name: str, shard: Shard) -> CaptureJob:
        records = [shard.file(plan.records_folder(each)) for each in plan.dictionaries]
        nll = self._nll_file(plan, name, shard)
        return CaptureJob(
            texts=shard.file(TEXTS),
            documents=len(shard),
            records=tuple(None if file in self.stored else file for file in records),
            nll=None if nll in self.stored else nll,
            nll_share=self._share(name),
            set=name,
        )


def _trimmed(plan: Pass, jobs: list[CaptureJob]) -> tuple[Pass, list[CaptureJob]]:
    used = [i for i in range(len(plan.dictionaries)) if any(job.records[i] for job in jobs)] or [0]
    dictionaries = tuple(plan.dictionaries[i] for i in used)
    plan = replace(plan, dictionaries=dictionaries, nll=any(job.nll for job in jobs))
    return plan, [replace(job, records=tuple(job.records[i] for i in used)) for job in jobs]
