"""The tables that describe each set alone: its counts, χ, sources, scores and peak tokens."""

import numpy as np

from chiscope.analysis.arrays import mean, median, ratio
from chiscope.analysis.coverage import chi_of
from chiscope.analysis.documents import Documents, window_names
from chiscope.analysis.measures import Measured
from chiscope.analysis.schemas import Tables, named
from chiscope.analysis.selections import Selection
from chiscope.analysis.tokens import Vocabulary
from chiscope.analysis.views import Planner
from chiscope.configs.analysis import Analysis
from chiscope.configs.study import Study
from chiscope.store.dictionaries import StoredDictionary

OTHER_SOURCES = "(others)"
NO_TOKENS = "It does not apply: an annotator reads chunks, and not single tokens."


def selections(documents: Documents, settings: Analysis) -> list[Selection]:
    """The totals that `add_coverage` needs."""
    return [*_sources(documents, settings).values(), *_scored(documents)]


def add_counts(
    tables: Tables, documents: Documents, own: Measured | None, planner: Planner, study: Study
) -> None:
    roles = {study.reference: "reference", study.held_out_set: "held_out"}
    scored, single = ~np.isnan(documents.nll), documents.row >= 0
    tables.add(
        "sets",
        set=documents.name,
        kind=documents.stored.kind,
        role=roles.get(documents.name, "compared"),
        drawn=documents.count + documents.empty + documents.too_short,
        empty=documents.empty,
        too_short=documents.too_short,
        documents=documents.count,
        units=documents.units.count + documents.count - len(documents),
        tokens=documents.counted.sum(),
        sinks=documents.sinks.sum(),
        median_tokens=median(documents.counted[single]),
        concepts_per_document=own and own.coverage.firing.sum() / documents.count,
        cut_off_share=mean(documents.cut_off[single]),
        loop_share=mean(documents.loops[single]),
        median_nll=median(documents.nll),
        garbled_nll=planner.garbled_nll,
        garbled_share=mean(planner.garbled(documents)[scored & ~np.isnan(planner.garbled_nll)]),
    )


def add_coverage(
    tables: Tables,
    own: Measured,
    dictionary: StoredDictionary,
    vocabulary: Vocabulary,
    settings: Analysis,
) -> None:
    documents = own.documents
    rows = {"set": documents.name, "concept": np.arange(dictionary.width)}
    windows = zip(["all", *window_names(dictionary)], [own.coverage, *own.windows], strict=True)
    for window, (chi, firing, count) in windows:
        if count:
            tables.add("chi", rows, window=window, chi=chi, firing_documents=firing)
    sources = _sources(documents, settings)
    activation = sum(own.totals[selection].sum() for selection in sources.values())
    for source, selection in sources.items():
        tables.add("source_chi", rows, source=source, chi=chi_of(own.totals[selection]))
        tables.add(
            "sources",
            set=documents.name,
            source=source,
            documents=documents.size[selection.weights > 0].sum(),
            tokens=documents.counted[selection.weights > 0].sum(),
            activation_share=ratio(own.totals[selection].sum(), activation),
        )
    if scored := _scored(documents):
        performance = ratio(*(own.totals[selection] for selection in scored))
        tables.add(
            "performance", rows, performance=performance, firing_documents=own.coverage.firing
        )
    if dictionary.is_annotator:
        tables.omit(documents.name, "peak tokens", NO_TOKENS)
        return
    concept, token, share = own.peak_tokens
    tables.add(
        "peak_tokens",
        set=documents.name,
        concept=concept,
        rank=np.arange(len(concept)) - np.searchsorted(concept, concept) + 1,
        token_id=token,
        token=named(token, vocabulary.texts),
        share=share,
    )


def _sources(documents: Documents, settings: Analysis) -> dict[str, Selection]:
    """The largest sources, then the rest as one. A set of one source has none."""
    sizes, names = np.bincount(documents.source, documents.size), documents.source_names
    order = sorted(np.flatnonzero(sizes), key=lambda index: (-sizes[index], names[index]))
    masks = {names[index]: documents.source == index for index in order[: settings.max_sources]}
    if rest := order[settings.max_sources :]:
        masks[OTHER_SOURCES] = np.isin(documents.source, rest)
    return {n: Selection.of(documents.name, mask) for n, mask in masks.items() if len(order) > 1}


def _scored(documents: Documents) -> list[Selection]:
    """Performance is Σ score·s / Σ s, over the documents that have a score."""
    known = ~np.isnan(documents.score)
    weights = (np.where(known, documents.score, 0), known) if known.any() else ()
    return [Selection.of(documents.name, each) for each in weights]
