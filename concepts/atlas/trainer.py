"""The training loop, and the test on held-out chunks that follows it."""

import io
import pickle
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from sentence_transformers.util import batch_to_device
from torch import Tensor
from torch.nn.functional import normalize

from chiscope.concepts.atlas.annotator import save_annotator
from chiscope.concepts.atlas.chunks import load_tokenizer
from chiscope.concepts.atlas.embedders import embed, load_embedder, mixed_precision
from chiscope.concepts.atlas.metrics import calibration, ranking_metrics
from chiscope.concepts.atlas.network import Heads, masked_bce, non_negative_pu
from chiscope.concepts.atlas.stored import CONTENT
from chiscope.concepts.atlas.targets import Targets
from chiscope.concepts.atlas.training import Course
from chiscope.store.folder import FORMAT, FORMAT_KEY, DamagedFile, Folder
from chiscope.store.hashing import digest, generator

_TESTED_ENTRIES = 1 << 27
"""Of chunks × outputs. Several such matrices are in memory at once."""

_PREDICTIONS = 16
_WARM_UP = 0.05


class Trainer:
    """A step's batch and dropout follow from its number, so a resumed run ends the same."""

    def __init__(self, course: Course, folder: Folder, device: str) -> None:
        self.course, self.settings, self.folder = course, course.settings, folder
        self.device, self.chunks = torch.device(device), folder.read_parquet(course.chunks)
        self.texts = self.chunks["text"].combine_chunks()
        self.targets = Targets(folder.read_parquet(course.library), self.chunks)
        chances = self.targets.chances(self.settings.rarity)
        self.cumulative = np.cumsum(chances)
        self.tunes = self.settings.encoder_learning_rate > 0
        self.encoder = load_embedder(course.encoder, device).requires_grad_(self.tunes)
        if self.tunes:
            _recompute_activations(self.encoder[0].auto_model)
        self.labels = course.vectors.read(folder)
        torch.manual_seed(course.seed)
        self.heads = Heads(torch.from_numpy(self.labels), self.targets.sizes).to(self.device)
        self.priors = {head: 1 / size for head, size in self.targets.sizes.items()}
        tagged = (chances @ self.targets.positive)[self.heads.spans[CONTENT]].mean()
        self.priors[CONTENT] = min(float(tagged) / self.settings.tag_recall, 1)
        self.optimizer = torch.optim.AdamW(self._groups(), weight_decay=0)
        self.peaks = [group["lr"] for group in self.optimizer.param_groups]
        self._frozen: dict[int, Tensor] = {}

    def leg(self, steps: int) -> int:
        """Goes on from the checkpoint, and returns the step that it reached."""
        first = self._restore()
        last = min(first + steps, self.course.steps)
        for step in range(first, last):
            self._step(step)
        if last == self.course.steps:
            self._finish()
        else:
            states = {name: part.state_dict() for name, part in self._parts().items()}
            torch.save(states | {"step": last, FORMAT_KEY: FORMAT}, content := io.BytesIO())
            self.folder.write(self.course.checkpoint, content.getbuffer())
        return last

    def _groups(self) -> list[dict[str, Any]]:
        """Adam moves every number alike, so rates follow their sizes: logits, or unit vectors."""
        heads, rate = self.heads, self.settings.learning_rate
        groups = [
            {"params": [*heads.trunk.parameters(), *heads.others.parameters()], "lr": rate},
            {"params": [heads.log_scale, heads.centre, heads.bias], "lr": 10 * rate},
            {"params": [heads.labels], "lr": 4 * rate / heads.labels.shape[1] ** 0.5},
        ]
        tuned = {"params": [*self.encoder.parameters()], "lr": self.settings.encoder_learning_rate}
        return [*groups, tuned] if self.tunes else groups

    def _parts(self) -> dict[str, Any]:
        parts = {"heads": self.heads, "optimizer": self.optimizer}
        return parts | {"encoder": self.encoder} if self.tunes else parts

    def _restore(self) -> int:
        if not self.folder.exists(name := self.course.checkpoint):
            return 0
        try:
            stored = torch.load(io.BytesIO(self.folder.read(name)), "cpu", weights_only=True)
        except (RuntimeError, ValueError, EOFError, pickle.UnpicklingError):
            raise DamagedFile(f"{self.folder.url(name)} is damaged.", name) from None
        for key, part in self._parts().items():
            part.load_state_dict(stored[key])
        return int(stored["step"])

    def _step(self, step: int) -> None:
        random, progress = generator(self.course.seed, step), (step + 0.5) / self.course.steps
        draws = random.random(self.settings.batch) * self.cumulative[-1]
        rows = np.searchsorted(self.cumulative, draws, side="right")
        torch.manual_seed(digest(self.course.seed, step))
        logits = self.heads(self._vectors(rows))
        positive = torch.from_numpy(self.targets.positive[rows].toarray()).to(self.device)
        torch.stack(list(self._losses(logits, positive))).sum().backward()
        for group, peak in zip(self.optimizer.param_groups, self.peaks, strict=True):
            group["lr"] = peak * min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))
            torch.nn.utils.clip_grad_norm_(group["params"], 1)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def _losses(self, logits: Tensor, positive: Tensor) -> Iterator[Tensor]:
        """A chunk whose schema lacks a head's field teaches that head nothing."""
        for head, span in self.heads.spans.items():
            rows = positive[:, span].any(1) | (head == CONTENT)
            if not rows.any():
                continue
            own, true = logits[rows, span], positive[rows, span]
            drawn = torch.randint(own.shape[1], (len(own), self.settings.negatives))
            negative = torch.zeros_like(own).scatter(1, drawn.to(self.device), -1)
            yield masked_bce(own, torch.where(true, 1, negative))
            yield self.settings.pu_weight * non_negative_pu(own, true, self.priors[head])

    def _vectors(self, rows: NDArray[np.int64]) -> Tensor:
        if not self.tunes:
            new = sorted(set(rows.tolist()) - self._frozen.keys())
            vectors = embed(self.encoder, [self.texts[row].as_py() for row in new])
            self._frozen.update(zip(new, torch.from_numpy(vectors), strict=True))
            return torch.stack([self._frozen[row] for row in rows.tolist()]).to(self.device)
        features = self.encoder.train().preprocess(self.texts.take(rows).to_pylist())
        with mixed_precision(self.device):
            pooled = self.encoder(batch_to_device(features, self.device))["sentence_embedding"]
        return normalize(pooled.float())

    @torch.no_grad()
    def _finish(self) -> None:
        """Calibration keeps each head's order, so it can use the chunks that it is tested on."""
        course, targets, heads = self.course, self.targets, self.heads.eval()
        count = min(int(targets.held_out.sum()), _TESTED_ENTRIES // len(targets.outputs))
        texts, truth = self.texts[:count].to_pylist(), targets.positive[:count].toarray()
        vectors = torch.from_numpy(embed(self.encoder, texts)).to(self.device)
        logits = heads(vectors).cpu().numpy()
        for head, span in heads.spans.items():
            rows = truth[:, span].any(1) | (head == CONTENT)
            fitted = calibration(logits[rows, span], truth[rows, span])
            heads.slope[span], heads.shift[span], heads.threshold[span] = fitted
        plain = load_embedder(course.encoder, self.device) if self.tunes else self.encoder
        others = embed(plain, targets.outputs["description"][len(self.labels) :].to_pylist())
        untrained = embed(plain, texts) if self.tunes else vectors.cpu().numpy()
        methods = {
            "annotator": logits,
            "nearest_neighbour": untrained @ np.concatenate([self.labels, others]).T,
            "frequency": np.broadcast_to(targets.counts.astype(np.float32), logits.shape),
        }
        metrics = pa.Table.from_pylist(list(self._metrics(methods, truth)))
        self.folder.write_parquet(course.file("metrics.parquet"), metrics)
        self.folder.write_parquet(course.file("predictions.parquet"), self._predictions(vectors))
        tokenizer = load_tokenizer(course.tokenizer)
        parts = (self.encoder, heads, targets.outputs, tokenizer, course.chunk_tokens)
        save_annotator(self.folder, course.identity, *parts)

    def _metrics(
        self, methods: dict[str, NDArray[np.float32]], truth: NDArray[np.bool_]
    ) -> Iterator[dict[str, Any]]:
        domains = np.asarray(self.chunks["domain"][: len(truth)])
        groups = [(head, None) for head in self.heads.spans]
        for head, domain in groups + [(CONTENT, name) for name in sorted(set(domains))]:
            span = self.heads.spans[head]
            rows = truth[:, span].any(1) | (head == CONTENT)
            rows &= domain is None or domains == domain
            for method, scores in methods.items() if truth[rows, span].any() else ():
                found = ranking_metrics(scores[rows, span], truth[rows, span])
                yield {"head": head, "domain": domain, "method": method} | found

    def _predictions(self, vectors: Tensor) -> pa.Table:
        """The likeliest concepts that fire, in the order of the held-out chunks."""
        span = self.heads.spans[CONTENT]
        values, ids = self.heads.probabilities(vectors)[:, span].topk(min(_PREDICTIONS, span.stop))
        fires = values >= self.heads.threshold[0]
        columns = {"predicted": (ids, pa.int32()), "probabilities": (values, pa.float32())}
        return pa.table(
            {
                name: pa.array(
                    [r[f].tolist() for r, f in zip(rows, fires, strict=True)], pa.list_(t)
                )
                for name, (rows, t) in columns.items()
            }
        )


def _recompute_activations(model: Any) -> None:
    """Or a batch's activations outweigh the weights. Later `transformers` renamed the method."""
    if model.supports_gradient_checkpointing:
        getattr(model, "activation_checkpointing_enable", model.gradient_checkpointing_enable)()
