"""The tables of the two-corpus comparison."""

from collections.abc import Sequence

import numpy as np

from chiscope.analysis.coverage import CLASSES, Coverage, chi_of
from chiscope.analysis.measures import Measured
from chiscope.analysis.schemas import Tables, named
from chiscope.analysis.tables.sets import NO_TOKENS
from chiscope.analysis.tokens import TOKEN_TYPES
from chiscope.analysis.two_corpus import (
    STATUSES,
    concept_types,
    contrast,
    noise_floor,
    type_shares,
)
from chiscope.configs.study import Study


def add_two_corpus(
    tables: Tables, own: Measured, reference: Sequence[Measured], study: Study, in_chunks: bool
) -> None:
    """`reference` is the whole of that corpus: with its held-out share, if it has one."""
    name, settings = own.documents.name, study.analysis
    a, b = _coverage([own], 0, 1), _coverage(reference, 0, 1)
    whole = contrast(a, b, settings.min_firing)
    first, second = (
        contrast(_coverage([own], half), _coverage(reference, half), settings.min_firing)
        for half in range(2)
    )
    counts = [[each.peak_types for each in side] for side in ([own], reference)]
    types = concept_types(*(np.sum(np.array(side), axis=0) for side in counts))
    if in_chunks:
        types[:] = -1
        tables.omit(name, "peak types", NO_TOKENS)
    tables.add(
        "two_corpus",
        {"set": name, "concept": np.arange(len(types)), "class": named(whole.classes, CLASSES)},
        chi=a.chi,
        chi_reference=b.chi,
        r=whole.r,
        status=named(whole.status, STATUSES),
        firing_documents=a.firing,
        firing_documents_reference=b.firing,
        r_half_1=first.r,
        r_half_2=second.r,
        peak_type=named(types, TOKEN_TYPES),
    )
    sizes = {status: np.sum(whole.status == index) for index, status in enumerate(STATUSES)}
    for index, label in enumerate(CLASSES):
        members = whole.classes == index
        sizes[label] = members.sum()
        if members.any() and not in_chunks:
            shares = type_shares(types, members, settings.resamples, study.seed)._asdict()
            tables.add("peak_types", shares | {"class": label}, set=name, peak_type=TOKEN_TYPES)
    tables.add(
        "two_corpus_summary",
        sizes | noise_floor(first, second)._asdict(),
        set=name,
        documents=a.documents,
        documents_reference=b.documents,
        r_p10=whole.r_p10,
        r_p90=whole.r_p90,
    )
    if not sizes["compared"]:
        reason = f"No concept reaches {settings.min_firing:g} firing documents on both sides."
        tables.omit(name, "two-corpus classes", reason)


def _coverage(sets: Sequence[Measured], *halves: int) -> Coverage:
    totals, firing, documents = zip(*(each.halves[i] for each in sets for i in halves), strict=True)
    return Coverage(chi_of(np.sum(totals, axis=0)), np.sum(firing, axis=0), int(sum(documents)))
