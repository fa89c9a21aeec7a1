"""What a worker does for `chiscope pairs`. Modules that need torch are imported only there."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import TYPE_CHECKING, NamedTuple

from chiscope.capture.spans import Pairing
from chiscope.store.checkpoints import ModelRef
from chiscope.store.output import Output
from chiscope.store.rollouts import RolloutShard
from chiscope.store.tensors import SUFFIX

if TYPE_CHECKING:
    from chiscope.cluster.worker import Seat


class Part(NamedTuple):
    """Some conversations of a rollout shard, which become one pair shard."""

    name: str
    source: str
    rows: list[int]


@dataclass(frozen=True)
class CalibrateLayers:
    output: Output
    model: ModelRef
    layers: Sequence[int] | None
    precision: str

    def open(self, seat: "Seat") -> Callable[[str], None]:
        from chiscope.capture.pairs import calibrate_layers

        measure = partial(calibrate_layers, self.model, self.layers, self.precision, seat.device())
        return lambda name: self.output.open().write_json(name, measure(), once=True)


@dataclass(frozen=True)
class CapturePairs:
    output: Output
    pairing: Pairing

    def open(self, seat: "Seat") -> Callable[[Part], None]:
        from chiscope.capture.pairs import PairCapture
        from chiscope.rollouts.vocabulary import Vocabulary

        folder, capture = self.output.open(), PairCapture(self.pairing, seat.device())
        vocabulary, opened = Vocabulary.of(self.pairing.model), lru_cache(4)(RolloutShard)

        def work(part: Part) -> None:
            vocabulary.check_wrote(source := opened(part.source))
            content, described = capture(source, part.rows)
            file, digest = part.name + SUFFIX, hashlib.sha256(content).hexdigest()
            folder.write(file, content)
            manifest = {
                "file": file,
                "bytes": len(content),
                "sha256": digest,
                "source": part.source,
            }
            folder.write_json(f"{part.name}.json", manifest | described)

        return work
