"""A study's calibrations and texts: what is stored, and what is left. It does not need Ray."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property

from pydantic import TypeAdapter
from tokenizers import Tokenizer

from chiscope.capture.settings import (
    Calibration,
    Dictionary,
    FitJob,
    Request,
)
from chiscope.cluster.corpora import Corpora, Slice
from chiscope.cluster.inputs import Inputs
from chiscope.configs.bundled import calibration_texts
from chiscope.configs.sets import RolloutSet, ShardSet, TrueContinuations
from chiscope.configs.study import Study
from chiscope.rollouts.settings import Prompted, Rollouts
from chiscope.store.hashing import fingerprint
from chiscope.store.shards import Shard
from chiscope.store.texts import TEXTS

_SHARD_SIZES = {"cpu": (16, 256, 2**15), "cuda": (64, 8192, 2**20), None: (16, 1024, 2**17)}
"""By device: the fewest and most documents, and the tokens. An annotator alone has no device."""

_FIT_SHARDS = 8
_FIT_TOKENS = {"cpu": 1024, "cuda": 32_768}
MADE = ("fits", "nll", "records", "folds")
"""The folders of what is made from texts."""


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
            self.folder, self.inputs.corpora, lambda: self.shard_size, lambda: self.tokenizer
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
        """For what all SAEs have in common: the tokenizer and `max_tokens`."""
        files = (each.file for each in self.inputs.requests.values())
        return self.calibration(next(file for file in files if file in self.stored))

    def is_calibrated_once(self) -> bool:
        """Whether all about texts is known."""
        return not self.inputs.requests or len(self.uncalibrated()) < len(self.inputs.requests)

    @cached_property
    def shard_size(self) -> int:
        """Documents per new shard: some tens of seconds of work."""
        device = self.first.device if self.inputs.requests else None
        fewest, most, tokens = _SHARD_SIZES[device]
        return self.study.cluster.shard_documents or max(
            fewest, min(most, tokens // self.max_tokens)
        )

    @property
    def max_tokens(self) -> int:
        return self.first.mode.max_tokens if self.inputs.requests else self.inputs.max_tokens

    def sampled_set(self, name: str) -> str:
        """The set itself, or for true continuations, the set whose prompts they share."""
        spec = self.study.sets[name]
        return spec.continuations_of if isinstance(spec, TrueContinuations) else name

    def is_models_text(self, name: str) -> bool:
        return isinstance(self.study.sets[name], RolloutSet | ShardSet)

    def rollouts(self, name: str) -> Rollouts:
        name = self.sampled_set(name)
        spec, inputs = self.study.sets[name], self.inputs
        assert isinstance(spec, RolloutSet)
        if inputs.requests:
            text_tokens = self.first.text_tokens
        else:
            text = " ".join(calibration_texts())
            text_tokens = len(self.tokenizer.encode(text, add_special_tokens=False))
        lengths, steering = (self.max_tokens, text_tokens), inputs.steering.get(name)
        return Rollouts(name, inputs.generators[name], spec, self.study.seed, *lengths, steering)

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

    def set_named_in(self, message: str) -> str | None:
        """The set that an error is about, by its name or by one of its files."""
        for name in self.study.sets:
            if re.search(rf"(\bof |sets\.){re.escape(name)}(?![\w-])", message):
                return name
        for name, corpus in self.inputs.corpora.items():
            if any(f.url in message for each in corpus.samplers.values() for f in each.files):
                return name
        return None

    def _read_calibration(self, file: str) -> Calibration:
        return TypeAdapter(Calibration).validate_python(self.folder.read_json(file))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """The encoder model's, or else the annotator's."""
        if self.inputs.annotation and not self.inputs.requests:
            return self.inputs.annotation.annotator.tokenizer()
        return Tokenizer.from_buffer(self.folder.read(self.first.tokenizer_file))
