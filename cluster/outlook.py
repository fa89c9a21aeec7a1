"""What is stored of each set and what is left, as far as that can be told before any work."""

from typing import NamedTuple

from chiscope.cluster.plan import Plan
from chiscope.cluster.records import Records
from chiscope.store.corpus.sampling import NotSurveyed
from chiscope.store.texts import TEXTS

_CHARACTERS_PER_TOKEN = 4
_ANNOTATED_BYTES = 3
_BYTES_PER_TOKEN = 93
"""About 20 entries of 4.65 bytes, for an SAE with an L0 of 100."""


class Outlook(NamedTuple):
    documents: int
    is_estimate: bool
    texts: int
    """The documents whose text is stored."""
    captured: int
    tokens_left: int
    bytes_left: int


def outlook(plan: Plan) -> dict[str, Outlook]:
    """It reads the first rows of each corpus, so mistakes in them show here."""
    for corpus in plan.inputs.corpora.values():
        corpus.peek()
    return {name: _of_set(plan, name) for name in plan.study.sets}


def _of_set(plan: Plan, name: str) -> Outlook:
    documents, length = _guess(plan, name)
    is_estimate, texts, captured = plan.sampled_set(name) in plan.inputs.corpora, 0, 0
    try:
        slices = plan.slices(name) if plan.is_calibrated_once() else None
    except NotSurveyed:
        slices = None
    if slices is not None:
        sizes = {s.file(TEXTS): min(s.stop, stop) - s.start for s, stop in slices}
        documents, is_estimate = sum(sizes.values()), False
        texts = sum(size for file, size in sizes.items() if file in plan.stored)
        if not plan.uncalibrated():
            left = {job.texts for _, jobs in Records(plan).uncaptured([name]) for job in jobs}
            captured = sum(size for file, size in sizes.items() if file not in left)
    tokens = round((documents - captured) * length)
    kept = (
        min(1, (plan.study.keep or documents) / max(documents, 1))
        if name == plan.study.reference
        else 1
    )
    each = _BYTES_PER_TOKEN * len(plan.study.sae) + _ANNOTATED_BYTES * bool(plan.study.annotator)
    size = tokens * each * (kept + (1 - kept) / 8)
    return Outlook(documents, is_estimate, texts, captured, tokens, round(size))


def _guess(plan: Plan, name: str) -> tuple[int, float]:
    """A set's documents and their mean tokens. Rollouts are taken to run to their limit."""
    longest = plan.inputs.max_tokens
    if name in plan.inputs.imported:
        return sum(count for _, count in plan.inputs.imported[name]), longest
    asked: int | None = getattr(plan.study.sets[plan.sampled_set(name)], "documents", None)
    if name in plan.inputs.generators:
        return asked or 0, longest
    documents = tokens = 0.0
    for sampler in plan.inputs.corpora[name].samplers.values():
        seen, files = sampler.peek(), sampler.files
        count = seen.documents / seen.share * sum(f.size for f in files) / max(files[0].size, 1)
        if files[0].format == "text":
            count = len(files)
        documents += count
        tokens += count * min(
            longest, seen.characters / max(seen.documents, 1) / _CHARACTERS_PER_TOKEN
        )
    return asked or round(documents), tokens / documents if documents else longest
