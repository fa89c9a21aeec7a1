"""`chiscope atlas` and `chiscope annotate` on Ray."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from threading import Lock
from typing import TYPE_CHECKING, Any

from chiscope.cluster.asking import Asker
from chiscope.cluster.corpora import Slice
from chiscope.cluster.job import Job
from chiscope.cluster.progress import Advance, Progress
from chiscope.cluster.repair import repairing
from chiscope.concepts.atlas import annotations, stored
from chiscope.concepts.atlas.stored import StoredAtlas, find_annotator
from chiscope.concepts.atlas.work import STEPS, Model, Piece, Result, Work
from chiscope.configs.atlas import Annotation, Atlas
from chiscope.configs.errors import require
from chiscope.report.atlas import write_page
from chiscope.store.corpus.streams import SURVEYS
from chiscope.store.folder import Folder
from chiscope.store.output import Output
from chiscope.store.texts import TEXTS

if TYPE_CHECKING:
    from chiscope.cluster.worker import Seat

_ENTRIES = (
    *(stored.MANIFEST, stored.LIBRARY, stored.PAGE),
    *(f"{name}/" for name in (stored.TABLES, stored.ANNOTATORS, STEPS)),
)
_REMADE = tuple(f"{name}/" for name in (STEPS, TEXTS, SURVEYS, annotations.ANNOTATIONS))
"""What costs no answers to make again."""


def run_atlas(settings: Atlas, progress: Progress | None = None) -> StoredAtlas:
    """Builds an atlas, or resumes it, and writes its tables and page."""
    require("atlas", "blingfire", "faiss", "networkx", "sentence_transformers", "sklearn", "umap")
    from chiscope.concepts.atlas.build import Inputs, build_atlas
    from chiscope.concepts.atlas.chunks import load_tokenizer

    job = Job(settings.output, settings.cluster, progress, _ENTRIES, "atlas")
    inputs, tagger = Inputs.of(settings), settings.language_model
    askers = (
        Asker(job, each, settings.budget) for each in (tagger, settings.validation.judge or tagger)
    )
    model, judge = (Model(each.settings.model, each.identity, each) for each in askers)
    corpora = {name: domain.corpus() for name, domain in settings.domains.items()}
    draws = job.find(corpora, settings.seed, settings.characters)
    tokenizer = partial(load_tokenizer, inputs.tokenizer)

    def build() -> StoredAtlas:
        slices = job.read(draws, tokenizer)
        atlas = build_atlas(OnRay(job), _files(slices), inputs, model, judge, settings)
        write_page(atlas)
        return atlas

    with job:
        return repairing(job, build, _REMADE)


def run_annotation(settings: Annotation, progress: Progress | None = None) -> dict[str, int]:
    """Annotates some corpora, or resumes that, and returns how many chunks each has."""
    require("atlas", "blingfire", "sentence_transformers")
    ref, entries = (
        find_annotator(settings.atlas),
        (f"{annotations.ANNOTATIONS}/", annotations.INDEX),
    )
    job = Job(settings.output, settings.cluster, progress, entries, "annotate")
    draws = job.find(settings.corpora(), settings.seed, settings.characters)

    def annotate() -> dict[str, int]:
        work, slices = OnRay(job), job.read(draws, ref.tokenizer)
        sets = annotations.annotate_sets(work, _files(slices), ref, settings.chunk_tokens)
        return {name: sum(map(work.rows, files)) for name, files in sets.items()}

    with job:
        return repairing(job, annotate, _REMADE)


class OnRay(Work):
    """Work on CPUs is Ray Data's, and work on devices goes to the job's actors."""

    def __init__(self, job: Job) -> None:
        super().__init__(job.folder)
        self.job = job

    def stage(self, title: str, total: float, unit: str) -> AbstractContextManager[Advance]:
        return self.job.progress.stage(title, total, unit)

    def note(self, message: str) -> None:
        self.job.progress.note(message)

    def on_cpus(
        self, function: Callable[[Folder, Piece], Result], pieces: Sequence[Piece]
    ) -> Iterator[Result]:
        return self.job.compute.on_cpus(partial(_in_folder, self.job.output, function), pieces)

    def on_devices(
        self, load: Callable[[Folder, str], Callable[[Piece], Result]], pieces: Sequence[Piece]
    ) -> Iterator[Result]:
        compute, doing = self.job.compute, self.job.progress.activity.stage
        workload, shape = _OnDevice(self.job.output, load), compute.machines.shape()
        return (result for _, result in compute.pool.map(workload, shape, pieces, lambda _: doing))


@dataclass(frozen=True)
class _OnDevice:
    output: Output
    load: Callable[[Folder, str], Callable[[Any], Any]]

    def open(self, seat: "Seat") -> Callable[[Any], Any]:
        function, alone = self.load(self.output.open(), str(seat.device())), Lock()

        def work(piece: Any) -> Any:
            with alone:  # an actor takes several pieces at once, and one fills its memory
                return function(piece)

        return work


def _in_folder(output: Output, function: Callable[[Folder, Piece], Result], piece: Piece) -> Result:
    return function(output.open(), piece)


def _files(slices: Mapping[str, list[Slice]]) -> dict[str, list[tuple[str, int]]]:
    return {name: [(s.shard.file(TEXTS), s.documents) for s in own] for name, own in slices.items()}
