"""A study's corpus or mix: its files, and the pieces of them that it draws."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from tokenizers import Tokenizer

from chiscope.configs.errors import UserError
from chiscope.configs.sets import Corpus, CorpusSet, MixSet
from chiscope.store.corpus.listing import list_files
from chiscope.store.corpus.sampling import Piece, Sampler, Surveys, allocate, gather
from chiscope.store.corpus.streams import Survey
from chiscope.store.hashing import digest

PROMPTS = "The prompts"
"""Names a draw that is no set of a study, and whose `documents` is only a ceiling."""

_EXCERPTS = 1024


class CorpusDraw:
    def __init__(
        self,
        name: str,
        spec: CorpusSet | MixSet,
        characters: int,
        seed: int,
        outputs: tuple[str, ...] = (),
        drawn_as: str | None = None,
    ) -> None:
        """Lists the files, but for `outputs`.

        Two sets of one corpus get different samples, unless they are `drawn_as` the same.
        """
        self.name, self.spec = name, spec
        corpora: dict[str | None, Corpus] = {None: spec} if isinstance(spec, CorpusSet) else {}
        if isinstance(spec, MixSet):
            corpora.update(spec.corpora().items())
        self.samplers: dict[str | None, Sampler] = {}
        self.ignored: list[str] = []
        for source, corpus in corpora.items():
            files, ignored = list_files(corpus.files, outputs)
            if files[0].format == "text" and _names_fields(corpus):
                raise UserError(
                    f"{files[0].url} is read as one text, which has no fields. If it holds rows, "
                    "its name must end in .jsonl, .parquet, .arrow, .csv or .tsv."
                )
            own_seed = digest(seed, drawn_as or name, source)
            self.samplers[source] = Sampler(corpus, files, source, characters, own_seed)
            self.ignored += ignored

    def peek(self) -> None:
        """Reads a few rows, to find a mistake before any work starts."""
        for sampler in self.samplers.values():
            for problem in sampler.peek().missing.values():
                if "Did you mean" in problem:  # otherwise, later rows may still have the field
                    raise UserError(problem)

    def pieces(self, surveys: Surveys, tokenizer: Callable[[], Tokenizer]) -> list[Piece]:
        """What the set draws. Raises `NotSurveyed` until enough of the corpus has been read."""
        quotas: Sequence[int | None] = [self.spec.documents]
        if isinstance(self.spec, MixSet):
            quotas = self._quotas(self.spec, surveys, tokenizer)
        asked = zip(self.samplers.values(), quotas, strict=True)
        drawn = gather([partial(sampler.draw, quota, surveys) for sampler, quota in asked])
        for source, quota, pieces in zip(self.samplers, quotas, drawn, strict=True):
            found = sum(piece.documents for piece in pieces)
            if quota != 0:
                self._check_any(source, [piece.survey for piece in pieces])
            if source is not None and quota and found < quota:
                raise UserError(
                    f"sets.{self.name}: its weight takes {quota:,} documents from {source}, which "
                    f"has {found:,}. Lower `documents` to about "
                    f"{(self.spec.documents or 0) * found // quota:,}, or lower the weight."
                )
        return [piece for pieces in drawn for piece in pieces]

    def notes(self, pieces: Sequence[Piece]) -> Iterator[str]:
        """What a user should know about the draw."""
        found = sum(piece.documents for piece in pieces)
        if self.ignored:
            yield f"{len(self.ignored):,} files are not documents, such as {self.ignored[0]}."
        if filtered := sum(piece.survey.filtered for piece in pieces):
            yield f"The filter dropped {filtered:,} of the rows that were read."
        if found < (self.spec.documents or 0) and self.name != PROMPTS:
            yield f"It has only {found:,} documents, and all are taken."
        drawn = {piece.stream.source for piece in pieces if piece.documents}
        for source in (source for source in self.samplers if source not in drawn):
            yield f"The weight of {source} is too small for even one document."
        if any(piece.survey.top_only for piece in pieces):
            yield (
                "Files that cannot seek were sampled from their first part. If their rows are "
                "sorted, set `read_whole: true`."
            )
        for first, *others in (sampler.files for sampler in self.samplers.values()):
            if first.format == "text" and not others:
                yield f"{first.url} is one document. For more, use JSON Lines, or a file for each."

    def _quotas(
        self, mix: MixSet, surveys: Surveys, tokenizer: Callable[[], Tokenizer]
    ) -> list[int]:
        weights = np.array([source.weight for source in mix.sources.values()])
        if mix.weight_by == "tokens":
            pilots = gather([partial(each.pilot, surveys) for each in self.samplers.values()])
            for source, pilot in zip(self.samplers, pilots, strict=True):
                self._check_any(source, pilot)
            weights /= [_tokens_per_document(pilot, tokenizer()) for pilot in pilots]
        quotas: list[int] = allocate(mix.documents, weights).tolist()
        return quotas

    def _check_any(self, source: str | None, surveys: Sequence[Survey]) -> None:
        seen = {path for survey in surveys for path in survey.seen}
        for survey in surveys:
            for path in survey.missing.keys() - seen:
                raise UserError(survey.missing[path])
        if any(survey.characters for survey in surveys):
            return
        place = PROMPTS if self.name == PROMPTS else f"sets.{self.name}"
        place += f".sources.{source}" if source else ""
        rest = ""
        if self.spec.documents and not self.samplers[source].whole:
            rest = " Only a part was read: narrow `files`, or set `read_whole: true`."
        refused = sum((Counter(survey.refused) for survey in surveys), Counter[str]())
        if refused and not any(survey.documents for survey in surveys):
            found = "; ".join(reason for reason, _ in refused.most_common(5))
            raise UserError(f"{place}: no row passes the filter. In the rows, {found}.{rest}")
        raise UserError(f"{place}: the files hold no text.{rest}")


def _names_fields(corpus: Corpus) -> bool:
    named = {*corpus.text, *corpus.where, *corpus.where_not}
    return bool(named - {"text", "id"} or corpus.source or corpus.cluster_by or corpus.score)


def _tokens_per_document(surveys: Sequence[Survey], tokenizer: Tokenizer) -> float:
    """The mean length of whole documents: characters as surveyed, times tokens per character."""
    characters = sum(survey.characters / survey.share for survey in surveys)
    documents = sum(survey.documents / survey.share for survey in surveys)
    excerpts = [
        excerpt
        for survey in surveys
        for excerpt in survey.excerpts[
            : 1 + int(_EXCERPTS * survey.characters / survey.share / characters)
        ]
    ]
    tokens = sum(map(len, tokenizer.encode_batch_fast(excerpts, add_special_tokens=False)))
    return characters / documents * max(tokens, 1) / max(sum(map(len, excerpts)), 1)
