"""From one dictionary's records to all of its tables."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from chiscope.analysis.documents import Documents, documents_of
from chiscope.analysis.families import families_of
from chiscope.analysis.measures import Measurer, Wanted, length_bins
from chiscope.analysis.passes import Reader, Workers
from chiscope.analysis.schemas import Tables
from chiscope.analysis.selections import Selection
from chiscope.analysis.tables import concepts, corpora, matched, sets
from chiscope.analysis.tokens import Vocabulary
from chiscope.analysis.views import ALL, Plan, Planner
from chiscope.configs.errors import UserError
from chiscope.configs.study import Study
from chiscope.store.dictionaries import StoredDictionary
from chiscope.store.folder import Folder


def analyse(
    folder: Folder,
    study: Study,
    dictionary: StoredDictionary,
    workers: Workers = Workers(),  # noqa: B008 (it is frozen)
    advance: Callable[[float], None] = lambda sets: None,
) -> dict[str, pa.Table]:
    """Every table of `schemas`. Beside the reference and held-out, one set is held at a time."""
    reader, tables = Reader(folder, dictionary, workers), Tables()
    every = {
        name: documents_of(scan, dictionary.sets[name], dictionary, study)
        for name, scan in reader.scan().items()
    }
    _check_reference(every[study.reference], study)
    planner, held_out_name = Planner(every, study, not dictionary.is_annotator), study.held_out_set
    plans = {n: planner.plan(n) for n in every if n != study.reference and len(every[n])}
    wanted = _wanted(every, plans, planner, study)
    vocabulary = Vocabulary(dictionary.tokenizer(folder))
    families = families_of(dictionary.directions(folder), study.analysis.family_size, study.seed)
    measurer = Measurer(reader, study, families.family, vocabulary.types)

    reference = measurer.measure(every[study.reference], wanted[study.reference], None)
    held_out = None
    if held_out_name in plans:
        held_out = measurer.measure(every[held_out_name], wanted[held_out_name], reference.coverage)
    per_concept = concepts.PerConcept(tables, study, reference, held_out, families.family)
    for name, documents in every.items():
        if not len(documents):
            sets.add_counts(tables, documents, None, planner, study)
            tables.omit(name, "everything", f"It has no document of {study.min_tokens} tokens.")
            advance(1)
            continue
        own = {study.reference: reference, held_out_name: held_out}.get(name)
        own = own or measurer.measure(documents, wanted[name], reference.coverage)
        sets.add_counts(tables, documents, own, planner, study)
        sets.add_coverage(tables, own, dictionary, vocabulary, study.analysis)
        if own is not reference:
            shifts = per_concept.add(own, plans[name], planner.garbled(documents))
            comparison = matched.Comparison(own, held_out, reference, study.analysis)
            comparison.add(tables, plans[name], shifts, dictionary)
        if _is_second_corpus(documents, study):
            share = [held_out] if held_out and held_out.documents.stored.split else []
            corpora.add_two_corpus(tables, own, [reference, *share], study, dictionary.is_annotator)
        advance(1)
    tables.add("family_members", families._asdict(), concept=np.arange(dictionary.width))
    return concepts.mark_movers(tables.finish(), held_out_name)


def _check_reference(documents: Documents, study: Study) -> None:
    if not len(documents):
        raise UserError(
            f"The reference, {documents.name}, has no document of at least {study.min_tokens} "
            f"tokens outside its held-out share ({documents.empty:,} are empty, and "
            f"{documents.too_short:,} too short). Give it more documents, or lower min_tokens."
        )


def _is_second_corpus(documents: Documents, study: Study) -> bool:
    stored = documents.stored
    return stored.kind == "corpus" and stored.name != study.reference and not stored.split


def _wanted(
    every: dict[str, Documents], plans: dict[str, Plan], planner: Planner, study: Study
) -> dict[str, Wanted]:
    """What each set's records are asked. Held-out is asked for its side of every comparison."""
    any_corpus = any(_is_second_corpus(documents, study) for documents in every.values())
    wanted = {}
    for name, documents in every.items():
        listed = (
            plans[name].sides[ALL].own
            if name in plans
            else Selection.of(name, documents.everything)
        )
        wanted[name] = Wanted(listed, sets.selections(documents, study.analysis))
        in_reference = name == study.reference or documents.stored.is_held_out_share
        wanted[name].two_corpus = (
            any_corpus if in_reference else _is_second_corpus(documents, study)
        )
    wanted[study.reference].moments += length_bins(
        every[study.reference], study.analysis.length_bin_count
    )
    for name, plan in plans.items():
        wanted[name].totals.append(concepts.garbled_part(plan, planner.garbled(every[name])))
        wanted[name].moments += [s for sides in plan.sides.values() for s in sides[:2]]
        for draws in plan.matched.values():
            for selection in draws[0]:
                wanted[selection.set].resampled.append(selection)
        for pair in (
            *(pair for draws in plan.matched.values() for pair in draws),
            *plan.windows.values(),
        ):
            for selection in pair:
                wanted[selection.set].totals.append(selection)
    return wanted
