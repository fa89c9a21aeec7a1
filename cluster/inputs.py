"""Finds all that a study names, so that a mistake shows before any work starts."""

import sys
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from chiscope.capture.settings import Request
from chiscope.concepts.atlas.records import Annotation
from chiscope.concepts.atlas.stored import find_annotator
from chiscope.configs.bundled import PREFIX
from chiscope.configs.errors import UserError, require, suggestion
from chiscope.configs.naming import Naming
from chiscope.configs.sets import CorpusSet, MixSet, RolloutSet, ShardSet, TrueContinuations
from chiscope.configs.steering import Edit
from chiscope.configs.study import Study
from chiscope.rollouts.settings import Imported, Steering, imported
from chiscope.store.checkpoints import ModelRef, SaeRef, find_model, find_sae
from chiscope.store.corpus.sets import CorpusDraw
from chiscope.store.folder import Folder
from chiscope.store.output import STUDY, command_of, output_folder, own_paths

_MAX_TOKENS = 1024
_STORED_CHARACTERS = 1 << 16
_CHARACTERS_PER_TOKEN = 32


class Inputs:
    def __init__(self, study: Study) -> None:
        self.folder = output_folder(study.output)
        for url in study.reuse:
            if command_of(Folder(url)) != STUDY:
                raise UserError(f"reuse: {Folder(url).url()} holds no run of a study.")
        characters = max(_STORED_CHARACTERS, _CHARACTERS_PER_TOKEN * (study.max_tokens or 0))
        outputs = own_paths(self.folder)
        self.corpora: dict[str, CorpusDraw] = {}
        """Of each set that is read from files, and the prompts of each that has some."""
        self.imported: dict[str, list[tuple[Imported, int]]] = {}
        for name, spec in study.sets.items():
            if isinstance(spec, CorpusSet | MixSet):
                self.corpora[name] = CorpusDraw(name, spec, characters, study.seed, outputs)
            elif isinstance(spec, ShardSet):
                self.imported[name] = imported(name, spec, study.seed)
            elif isinstance(spec, TrueContinuations):
                _check_continues(study, name, spec.continuations_of)
            elif spec.prompts:  # models that are given the same files get the same prompts
                prompts = spec.prompt_corpus(spec.documents)
                room = characters + _CHARACTERS_PER_TOKEN * spec.prefix_tokens
                self.corpora[name] = CorpusDraw(name, prompts, room, study.seed, outputs, "prompts")
        saes = [find_sae(name) for name in study.sae]
        self.generators = {
            name: find_model(spec.model)
            for name, spec in study.sets.items()
            if isinstance(spec, RolloutSet)
        }
        """Of each set whose texts are decoded from a model's tokens, that model."""
        self.generators |= {name: own[0][0].generator for name, own in self.imported.items()}
        self.generators |= {
            name: self.generators[spec.continuations_of]
            for name, spec in study.sets.items()
            if isinstance(spec, TrueContinuations)
        }
        contexts = [sae.context for sae in saes if sae.context]
        self.max_tokens = max_tokens = study.max_tokens or min([_MAX_TOKENS, *contexts])
        if study.min_tokens > max_tokens:
            raise UserError(
                f"min_tokens: {study.min_tokens} is more than max_tokens, {max_tokens}."
            )
        self._study, self._saes = study, dict(zip(_dictionary_names(saes), saes, strict=True))
        self.requests = {
            name: Request(self.model, sae, max_tokens, bool(study.max_tokens), study.precision)
            for name, sae in self._saes.items()
        }
        self.dictionaries = list(self.requests)
        """The names of the SAEs, and then the annotator's."""
        self.annotation = None
        if study.annotator:
            require("atlas", "sentence_transformers", "blingfire")
            self.annotation = Annotation(find_annotator(study.annotator), max_tokens, study.window)
            name = self.annotation.annotator.folder.rpartition("/")[2]
            self.dictionaries.append(f"{name} (annotator)" if name in self.requests else name)
        self.named = self._named(study.naming) if study.naming else {}
        """The SAEs whose concepts a language model names."""
        self.steering = {
            name: self._steering(name, spec.steer)
            for name, spec in study.sets.items()
            if isinstance(spec, RolloutSet) and spec.steer
        }
        if study.report.labels:
            from chiscope.report.label_files import label_urls, read_labels

            for url in label_urls(study.report, self.dictionaries).values():
                read_labels(url, width=sys.maxsize)

    @cached_property
    def model(self) -> ModelRef:
        """The encoder model. A study without an SAE has none."""
        given = self._study.model
        return find_model(given) if given else _model_of(list(self._saes.values()))

    def _named(self, naming: Naming) -> dict[str, SaeRef]:
        has_ids = any(isinstance(ids, list) and ids for ids in (naming.concepts, naming.families))
        if not naming.sae and not has_ids:
            return self._saes
        name, sae = self._chosen("naming.sae", naming.sae)
        sae.check_ids("naming.concepts", [] if naming.concepts == "all" else naming.concepts)
        return {name: sae}

    def _steering(self, name: str, edits: list[Edit]) -> Steering:
        if self._study.engine == "vllm":
            raise UserError(f"sets.{name}.steer: vLLM cannot steer. Set `engine: auto`.")
        by_sae = defaultdict(list)
        for edit in edits:
            is_other = edit.sae and ("/" in edit.sae or ":" in edit.sae)
            key = f"sets.{name}.steer"
            sae = find_sae(str(edit.sae)) if is_other else self._chosen(f"{key}.sae", edit.sae)[1]
            sae.check_ids(key, [edit.concept])
            by_sae[sae].append(edit)
        return Steering(list(by_sae.items()), self._study.sink_ratio, self._study.check_fit)

    def _chosen(self, key: str, given: str | None) -> tuple[str, SaeRef]:
        """One of the study's SAEs, by its name in the tables or as the study gives it."""
        for name, sae in self._saes.items():
            if given in (name, sae.name) or (not given and len(self._saes) == 1):
                return name, sae
        problem = f"there is no SAE {given!r}" if given else "say whose concepts these are"
        raise UserError(f"{key}: {problem}. {suggestion(given or '', self._saes)}")


def _check_continues(study: Study, name: str, other: str) -> None:
    sets = study.sets.items()
    known = [each for each, spec in sets if getattr(spec, "mode", None) == "continuation"]
    if other not in known:
        raise UserError(
            f"sets.{name}.continuations_of: {other!r} is no set with `mode: continuation`. "
            + (suggestion(other, known) if known else "The study has none.")
        )


def _model_of(saes: list[SaeRef]) -> ModelRef:
    if unsaid := [sae.name for sae in saes if not sae.model]:
        raise UserError(f"model is required, since the SAE {unsaid[0]} does not name its own.")
    models = {find_model(name) for name in {str(sae.model) for sae in saes}}
    if len(models) > 1:
        names = " and ".join(sorted(model.name for model in models))
        raise UserError(f"sae: the SAEs are for different models, {names}. A study has one.")
    return models.pop()


def _dictionary_names(saes: list[SaeRef]) -> list[str]:
    """A folder's own name, where that tells the SAEs apart."""
    short = [
        Path(sae.name.removeprefix(PREFIX)).name or sae.name if sae.folder else sae.name
        for sae in saes
    ]
    return short if len(set(short)) == len(short) else [sae.name for sae in saes]
