"""What decides a wave of rollouts, and where it is stored. Importing this does not import torch."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
import orjson
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from chiscope.configs.errors import UserError
from chiscope.configs.rollouts import Generation
from chiscope.store.checkpoints import ModelRef, find_model
from chiscope.store.corpus.listing import list_files
from chiscope.store.folder import Folder
from chiscope.store.hashing import fingerprint
from chiscope.store.output import own_paths
from chiscope.store.rollouts import MANIFEST, RolloutShard, find_shards
from chiscope.store.shards import Shard, StoredShards
from chiscope.store.tensors import SUFFIX

SEEDS, LEDGER = "seeds", "ledger"
ENTRIES = (MANIFEST, "rollouts/", f"{SEEDS}/", f"{LEDGER}/", "gates/")
_DECIDING = {"mode", "prompts", "start", "stop", "precision", "seed"}
_BY_MODE = {"chat": {"turns", "max_prompt_tokens"}, "continuation": {"prefix_tokens"}}


def seed_hash(key: str) -> int:
    """BLAKE2b of 8 bytes, as a signed little-endian number."""
    hashed = hashlib.blake2b(key.encode(), digest_size=8).digest()
    return int.from_bytes(hashed, "little", signed=True)


def split_of(key: str, shares: Sequence[float]) -> int:
    """It depends on the key alone, so it is the same in every wave and for every model."""
    place = (seed_hash(f"split:{key}") % 2**53) / 2**53
    bounds = np.cumsum(shares)
    return int(np.searchsorted(bounds / bounds[-1], place, side="right"))


class Ledger(NamedTuple):
    """The seeds that some waves have used, those whose rollouts were dropped included."""

    hashes: NDArray[np.int64]
    """Sorted, each once."""
    shares: dict[str, list[list[float]]]
    """For each output, the splits' shares in each of its runs."""

    @classmethod
    def of(cls, places: Sequence[str]) -> Self:
        hashes = [np.zeros(0, np.int64)]
        shares: dict[str, list[list[float]]] = {}
        for place in places:
            folder = Folder(place)
            names = [] if place.endswith(SUFFIX) else sorted(folder.names(LEDGER))
            for table in map(folder.read_parquet, names):
                hashes.append(table["seed_hash"].to_numpy())
                shares.setdefault(place, []).append(orjson.loads(table.schema.metadata[b"shares"]))
            if not names:
                hashes += [RolloutShard(file.url).seed_hash for file in find_shards([place])]
        return cls(np.unique(np.concatenate(hashes)), shares)

    def write(
        self, folder: Folder, stream: str, own: NDArray[np.int64], shares: list[float]
    ) -> None:
        """With the earlier waves' seeds, so that the next wave need only name this one."""
        table = pa.table({"seed_hash": np.union1d(self.hashes, own)})
        table = table.replace_schema_metadata({"shares": orjson.dumps(shares)})
        folder.write_parquet(f"{LEDGER}/{stream}-{len(own)}.parquet", table)


@dataclass(frozen=True)
class Wave:
    """A fixed sequence of seeds, of which the first `documents` are sampled."""

    spec: Generation
    generator: ModelRef
    stream: str

    @classmethod
    def of(cls, spec: Generation, folder: Folder, entries: Sequence[str]) -> tuple[Self, Ledger]:
        """Finds all that the settings name. `entries` of the output are no prompts."""
        if folder.url() in (Folder(place).url() for place in spec.earlier):
            raise UserError("earlier: a wave cannot follow itself. Give it another `output`.")
        own = own_paths(folder, entries)
        files = list_files(spec.prompts.files, own).files if spec.prompts else []
        ledger, generator = Ledger.of(spec.earlier), find_model(spec.model)
        settings = spec.model_dump(include=_DECIDING | _BY_MODE.get(spec.mode, set()))
        used = xxhash.xxh3_64_hexdigest(ledger.hashes.tobytes())
        inputs = (generator.identity, files, used)
        return cls(
            spec, generator, fingerprint("wave", settings, spec.length, spec.shares, inputs)
        ), ledger

    def report(self, gate: str) -> str:
        return f"gates/{self.stream}/{gate}.json"

    def stored_seeds(self, folder: Folder) -> StoredShards:
        return StoredShards(folder.names(f"{SEEDS}/{self.stream}"))

    def file(self, seeds: Shard, count: int) -> str:
        """The rollouts of a shard of seeds, of which a wave of `count` may take only a part."""
        taken = replace(seeds, stop=min(seeds.stop, count))
        return taken.file("rollouts").removesuffix(".parquet") + SUFFIX
