"""Stage 3: trains the annotator, in legs that each end with a checkpoint."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from chiscope.concepts.atlas.library import Library
from chiscope.concepts.atlas.stored import annotator_file
from chiscope.concepts.atlas.vectors import Vectors
from chiscope.concepts.atlas.work import STEPS, Work
from chiscope.configs.atlas import Training
from chiscope.configs.errors import UserError
from chiscope.store.checkpoints import ModelRef
from chiscope.store.folder import Folder
from chiscope.store.hashing import fingerprint

LEG_STEPS = 2000


@dataclass(frozen=True)
class Course:
    """All that decides an annotator."""

    library: str
    vectors: Vectors
    chunks: str
    encoder: ModelRef
    tokenizer: ModelRef
    chunk_tokens: int
    settings: Training
    steps: int
    seed: int

    @property
    def identity(self) -> str:
        models = (self.encoder.identity, self.tokenizer.identity)
        return fingerprint(self.chunks, models, self.chunk_tokens, self.settings.model_dump())

    @property
    def checkpoint(self) -> str:
        return f"{STEPS}/checkpoints/{self.identity}.pt"

    def file(self, name: str) -> str:
        return annotator_file(self.identity, name)


def train_annotator(
    work: Work,
    library: Library,
    chunks: str,
    models: tuple[ModelRef, ModelRef],
    chunk_tokens: int,
    settings: Training,
    seed: int,
) -> str:
    """`models` are the encoder and the chunks' tokenizer. Returns the annotator's identity."""
    table = work.folder.read_parquet(chunks, ["held_out", "concepts"])
    held_out = np.asarray(table["held_out"])
    labelled = np.asarray(table["concepts"].combine_chunks().value_lengths()) > 0
    for side, rows in {"held-out": held_out, "training": ~held_out}.items():
        if not labelled[rows].any():
            raise UserError(
                f"annotator: no {side} chunk has a concept, of {len(table):,} chunks in all. Add "
                "documents, change `annotator.held_out`, or set `annotator: null`."
            )
    steps = max(settings.min_steps, math.ceil(settings.epochs * np.sum(~held_out) / settings.batch))
    course = Course(
        library.concepts, library.vectors, chunks, *models, chunk_tokens, settings, steps, seed
    )
    if not work.folder.exists(course.file("annotator.json")):
        with work.stage("Training", steps, "steps") as advance:
            done = 0
            while done < steps:
                (reached,) = work.on_devices(partial(_load, course), [LEG_STEPS])
                advance(reached - done)
                done = reached
    work.folder.remove(course.checkpoint)
    return course.identity


def _load(course: Course, folder: Folder, device: str) -> Callable[[Any], int]:
    from chiscope.concepts.atlas.trainer import Trainer

    return lambda steps: Trainer(course, folder, device).leg(steps)
