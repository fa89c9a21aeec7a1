"""Runs `chiscope pairs` from wherever it stands. Ray starts only if there is work for it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from chiscope.capture.settings import MAX_ERROR
from chiscope.capture.spans import Pairing, wave_rows
from chiscope.capture.whiteners import Whitener, fit_shards
from chiscope.cluster.crops import Cropper
from chiscope.cluster.job import Job
from chiscope.cluster.pair_workloads import CalibrateLayers, CapturePairs, Part
from chiscope.cluster.progress import Progress
from chiscope.cluster.rollouts import WaveRunner, total
from chiscope.configs.errors import UserError
from chiscope.configs.pairs import PairsConfig
from chiscope.configs.rollouts import Generation
from chiscope.rollouts import waves
from chiscope.store.checkpoints import find_model
from chiscope.store.corpus.listing import CorpusFile
from chiscope.store.hashing import fingerprint
from chiscope.store.pairs import MANIFEST, Pairs
from chiscope.store.rollouts import RolloutShard, find_shards, writer_of
from chiscope.store.tensors import SUFFIX

if TYPE_CHECKING:
    from chiscope.cluster.machines import Shape

ENTRIES = (MANIFEST, "pairs/", "whiteners/", "crops/")
_SHARD_CONVERSATIONS = 64
_BATCH_TOKENS = {"cpu": 2048, "cuda": 16_384}
_FIT_TASKS = 8
"""Fixed, since the order of a sum decides its last bits."""

_FIT_BYTES = 1 << 28

Manifest = dict[str, Any]


def run_pairs(config: PairsConfig, progress: Progress | None = None) -> Pairs:
    """Captures, fits and cuts what is not stored yet."""
    makes_rollouts = isinstance(config.rollouts, Generation)
    job = Job(
        config.output, config.cluster, progress, ENTRIES + waves.ENTRIES * makes_rollouts, "pairs"
    )
    runner = _Runner(config, job)
    with job:
        job.folder.write_json(MANIFEST, runner.run())
    return Pairs(config.output)


class _Runner:
    def __init__(self, config: PairsConfig, job: Job) -> None:
        """Finds all that the settings name, and writes nothing."""
        self.config, self.job, self.folder = config, job, job.folder
        given = config.rollouts
        self.wave = WaveRunner(given, job) if isinstance(given, Generation) else None
        if config.model:
            self.model = find_model(config.model)
        elif self.wave:
            self.model = self.wave.wave.generator
        else:
            self.model = writer_of(list(self.sources.values()), "model")
        if not self.wave:
            self._rows()
        self.cropper = config.crops and Cropper(config.crops, job, self.model)

    def run(self) -> Manifest:
        calibration = self._calibrate()
        if self.wave:
            self.wave.run()
        config, names = self.config, ("layers", "width", "layout", "precision")
        pairing = Pairing(
            self.model,
            **{name: calibration[name] for name in names},
            batch_tokens=config.batch_tokens or _BATCH_TOKENS[calibration["device"]],
            max_span=config.max_span,
            seed=config.seed,
        )
        shards = self._capture(pairing)
        counts = total([shard["counts"] for shard in shards])
        if not counts["pairs"]:
            reasons = ", ".join(f"{n:,} {why.replace('_', ' ')}" for why, n in counts.items() if n)
            raise UserError(f"No conversation gives a pair ({reasons}).")
        return calibration | {
            "settings": config.model_dump(mode="json"),
            "counts": counts,
            "whiteners": self._whiten(pairing, shards, counts["pairs"]) if config.whiten else {},
            "crops": self.cropper and self.cropper.pool(self.sources, shards),
            "shards": shards,
        }

    @cached_property
    def sources(self) -> dict[CorpusFile, RolloutShard]:
        given = self.config.rollouts
        files = find_shards([self.folder.url()] if isinstance(given, Generation) else given)
        with ThreadPoolExecutor(16) as threads:
            return dict(zip(files, threads.map(lambda f: RolloutShard(f.url), files), strict=True))

    def _rows(self) -> dict[CorpusFile, list[int]]:
        config = self.config
        rows = {
            file: wave_rows(shard, config.split, config.skip, config.fraction).tolist()
            for file, shard in self.sources.items()
        }
        if not any(rows.values()):
            found = sum(len(shard.rows([config.split])) for shard in self.sources.values())
            raise UserError(
                f"There is nothing to capture: {config.split} has {found:,} conversations, and "
                f"`fraction` is {config.fraction:g}."
            )
        return rows

    def _calibrate(self) -> Manifest:
        """The first result stored binds every worker and every resume."""
        config, progress = self.config, self.job.progress
        layers = config.layers and sorted(set(config.layers))
        name = (
            f"calibrations/pairs-{fingerprint(self.model.identity, layers, config.precision)}.json"
        )
        if not self.folder.exists(name):
            compute = self.job.compute
            workload = CalibrateLayers(self.job.output, self.model, layers, config.precision)
            with progress.stage("Calibrating", 1, "models") as advance:
                for _ in compute.pool.map(workload, self._shape(), [name], lambda _: "Calibrating"):
                    advance(1)
        calibration = self.folder.read_json(name)
        if (error := calibration["precision_error"]) > MAX_ERROR:
            progress.note(f"Activations are {error:.0%} off float32's: use precision=auto.")
        return calibration

    def _shape(self) -> "Shape":
        return self.job.compute.machines.shape(self.config.cluster.gpus_per_actor)

    def _capture(self, pairing: Pairing) -> list[Manifest]:
        config, size = self.config, self.config.cluster.shard_documents or _SHARD_CONVERSATIONS
        settings = (pairing, config.split, config.skip, config.fraction, size)
        parts = [
            Part(
                f"pairs/{fingerprint(settings)}/{_stem(file)}-{i:09d}", file.url, rows[i : i + size]
            )
            for file, rows in self._rows().items()
            for i in range(0, len(rows), size)
        ]
        stored = self._manifests(parts)
        if left := [part for part in parts if part.name not in stored]:
            workload = CapturePairs(self.job.output, pairing)
            done = self.job.compute.pool.map(workload, self._shape(), left, _described)
            count = sum(len(part.rows) for part in left)
            with self.job.progress.stage("Capturing", count, "conversations") as advance:
                for part, _ in done:
                    advance(len(part.rows))
            stored |= self._manifests(left)
        return [stored[part.name] for part in parts]

    def _manifests(self, parts: Sequence[Part]) -> dict[str, Manifest]:
        """Of the parts that are stored whole. A manifest is written after its shard."""
        sizes = self.folder.sizes(parts[0].name.rpartition("/")[0])
        names = [part.name for part in parts if f"{part.name}.json" in sizes]
        with ThreadPoolExecutor(1 if self.folder.is_local else 32) as threads:
            found = zip(
                names, threads.map(self.folder.read_json, (f"{n}.json" for n in names)), strict=True
            )
            return {name: each for name, each in found if sizes.get(each["file"]) == each["bytes"]}

    def _whiten(self, pairing: Pairing, shards: list[Manifest], pairs: int) -> dict[str, str]:
        """A few layers at a time, since a wide model's covariances together take gigabytes."""
        if pairs <= pairing.width:
            self.job.progress.note(
                f"{pairs:,} pairs span fewer than the {pairing.width:,} dimensions. The whiteners "
                "map the others to zero."
            )
        below = f"whiteners/{fingerprint([shard['sha256'] for shard in shards])}"
        files = [f"{below}/layer-{layer:03d}{SUFFIX}" for layer in pairing.layers]
        stored, step = self.folder.names(below), max(1, _FIT_BYTES // (8 * pairing.width**2))
        blocks = [slice(i, i + step) for i in range(0, len(files), step)]
        urls = [self.folder.url(shard["file"]) for shard in shards]
        groups = [(i, urls[i::_FIT_TASKS]) for i in range(min(len(urls), _FIT_TASKS))]
        if left := [block for block in blocks if not stored.issuperset(files[block])]:
            count = sum(len(files[block]) for block in left)
            with self.job.progress.stage("Fitting whiteners", count, "layers") as advance:
                for block in left:
                    fits = dict(self.job.compute.on_cpus(partial(_fit, block), groups))
                    by_layer = zip(*(fits[i] for i, _ in groups), strict=True)
                    own = zip(files[block], pairing.layers[block], by_layer, strict=True)
                    for file, layer, (first, *others) in own:
                        self.folder.write(file, sum(others, first).to_bytes(layer))
                        advance(1)
        return dict(zip(map(str, pairing.layers), files, strict=True))


def _fit(layers: slice, group: tuple[int, list[str]]) -> tuple[int, list[Whitener]]:
    return group[0], fit_shards(group[1], layers)


def _stem(file: CorpusFile) -> str:
    """A file's `name` is left out, since it changes with the files beside it."""
    return fingerprint(replace(file, name=""))


def _described(part: Part) -> str:
    return f"Capturing rows {part.rows[0]} to {part.rows[-1]} of {part.source}"
