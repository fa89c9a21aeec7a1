"""Chooses a wave's seeds, renders their prompts, and holds the gates that need no engine."""

import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import count, islice
from typing import NamedTuple

import numpy as np
import orjson
import pyarrow as pa

from chiscope.configs.sets import SPLITS
from chiscope.rollouts.gates import Report
from chiscope.rollouts.rendering import Origin, Rendered, Renderer, origins
from chiscope.rollouts.vocabulary import Vocabulary
from chiscope.rollouts.waves import SEEDS, Ledger, Wave, seed_hash, split_of
from chiscope.store.folder import Folder
from chiscope.store.shards import Shard

_SCHEMA = pa.schema({"seed_hash": pa.int64(), "split_id": pa.int8(), "ids": pa.list_(pa.int32())})
_RENDERED_TOGETHER = 64
_CHECKED = 1000
_MAX_INEXACT = 0.05
"""Some tokenizers have no token for a few control characters, which a few documents hold."""

_OPENING = 512
"""Documents that begin with the same so many characters fall into one split."""


class Seed(NamedTuple):
    hash: int
    split_key: str
    origin: Origin


class SeedChooser:
    def __init__(self, wave: Wave, ledger: Ledger) -> None:
        self.wave, self.spec, self.ledger = wave, wave.spec, ledger
        self.vocabulary = Vocabulary(wave.generator, wave.spec)
        self.renderer = Renderer(self.vocabulary, wave.spec)
        self.skipped: Counter[str] = Counter()
        self._checked: list[tuple[Seed, list[int]]] = []
        self._inexact: str | None = None
        # SentencePiece puts a space after a control token, so there only the rest can be compared.
        tokenizer = self.vocabulary.tokenizer
        probe = f"{tokenizer.eos_token or ''}a\n b"
        self._keeps_spaces = (
            self._decode(tokenizer.encode(probe, add_special_tokens=False)) == probe
        )

    def store(
        self,
        folder: Folder,
        documents: Iterable[tuple[str, str | None]],
        shard_size: Callable[[], int],
    ) -> int:
        """Takes texts with their clusters until the wave is full. Returns how many seeds it has."""
        wave, shares, stored = self.wave, self.spec.shares, self.wave.stored_seeds(folder)
        chosen = islice(self._rendered(self._seeds(documents)), self.spec.documents)
        hashes: list[int] = []
        splits = Counter[str](dict.fromkeys(SPLITS, 0))
        while seeds := list(
            islice(chosen, len(stored.next(wave.stream, len(hashes), shard_size())))
        ):
            shard = Shard(wave.stream, len(hashes), len(hashes) + len(seeds))
            own = [split_of(seed.split_key, shares) for seed, _ in seeds]
            hashes += [seed.hash for seed, _ in seeds]
            splits.update(SPLITS[split] for split in own)
            self._checked += seeds[: _CHECKED - len(self._checked)]
            if stored.next(wave.stream, shard.start, 1) not in stored:
                table = pa.table([hashes[shard.start :], own, [ids for _, ids in seeds]], _SCHEMA)
                folder.write_parquet(shard.file(SEEDS), table, once=True)
        self._renders(len(hashes)).enforce(folder, wave.report("renders"))
        freshness = self._freshness(len(hashes), splits)
        if not freshness.problem:  # first, since a passed report marks all this as done
            self.ledger.write(folder, wave.stream, np.array(hashes, np.int64), shares)
        freshness.enforce(folder, wave.report("freshness"))
        return len(hashes)

    def _seeds(self, documents: Iterable[tuple[str, str | None]]) -> Iterator[Seed]:
        if self.spec.mode == "unprompted":
            keys = (f"unprompted:{self.spec.seed}:{index}" for index in count())
            yield from (Seed(seed_hash(key), key, "") for key in keys)
        for text, cluster in documents:
            found = origins(text, self.spec.mode)
            self.skipped["no_user_turn"] += not found
            for origin in found[: 1 if self.spec.turns == "first" else None]:
                opening = text[:_OPENING] if self.spec.mode != "chat" else _asked(found[0])
                is_plain = isinstance(origin, str) or len(origin) == 1
                key = _asked(origin) if is_plain else orjson.dumps(origin).decode()
                yield Seed(seed_hash(key), cluster or opening, origin)

    def _rendered(self, seeds: Iterator[Seed]) -> Iterator[tuple[Seed, list[int]]]:
        earlier, seen = set(self.ledger.hashes.tolist()), set()
        while batch := list(islice(seeds, _RENDERED_TOGETHER)):
            fresh = {s.hash: s.origin for s in batch if not (s.hash in earlier or s.hash in seen)}
            rendered = dict(zip(fresh, self.renderer(list(fresh.values())), strict=True))
            for seed in batch:
                unused = Rendered([], "repeated" if seed.hash in seen else "used_earlier")
                ids, skipped = rendered.pop(seed.hash, unused)
                seen.add(seed.hash)
                if not skipped and not self._is_exact(seed.origin, ids):
                    skipped, self._inexact = "inexact", self._inexact or _asked(seed.origin)
                if skipped:
                    self.skipped[skipped] += 1
                else:
                    yield seed, ids

    def _is_exact(self, origin: Origin, ids: list[int]) -> bool:
        """Whether the tokens give back the bytes of the render, and that holds the user's turn."""
        if isinstance(origin, str):
            prefix = self._decode(ids[len(self.renderer.head) :]).rstrip("\ufffd")
            return self._plain(origin[: 4 * len(prefix)]).startswith(self._plain(prefix))
        render = self.renderer.templated(origin)
        is_whole = _asked(origin).strip() in render
        return is_whole and self._plain(self._decode(ids)) == self._plain(render)

    def _decode(self, ids: list[int]) -> str:
        return str(self.vocabulary.tokenizer.backend_tokenizer.decode(ids, False))

    def _plain(self, text: str) -> str:
        """Some tokenizers compose accents by design."""
        return unicodedata.normalize("NFD", text if self._keeps_spaces else "".join(text.split()))

    def _renders(self, chosen: int) -> Report:
        compared = [self._as_the_library_has_it(seed.origin, ids) for seed, ids in self._checked]
        inexact, problem = self.skipped["inexact"], None
        example = self._decode(self._checked[0][1]) if self._checked else ""
        if inexact > _MAX_INEXACT * (chosen + inexact) and (inexact > 1 or not chosen):
            problem = (
                f"{inexact:,} of {chosen + inexact:,} prompts do not give back their text, such as "
                f"{str(self._inexact)[:60]!r}. The tokenizer or the chat template loses some of it."
            )
        elif False in compared:
            problem = (
                f"{compared.count(False):,} of {len(compared):,} prompts have other tokens than "
                "`transformers` gives them."
            )
        elif self.spec.mode == "chat" and example.rstrip().endswith("<think>"):
            problem = "the chat template opens a <think> block, and cannot turn thinking off."
        elif not chosen and not self.skipped["used_earlier"]:
            reasons = ", ".join(f"{n:,} {why}" for why, n in (+self.skipped).items())
            problem = f"no row gives a prompt ({reasons.replace('_', ' ')})."
        measured = {"exact": chosen, "inexact": inexact, "example": example}
        measured |= {
            "compared": len(compared) - compared.count(None),
            "equal": compared.count(True),
        }
        return Report("renders", problem, measured | {"tokenizer_sha": self.vocabulary.sha})

    def _as_the_library_has_it(self, origin: Origin, ids: list[int]) -> bool | None:
        """None for a text that quotes a control token, which the library would obey."""
        if self.spec.mode == "unprompted" or self.renderer.quotes_controls(origin):
            return None
        if not isinstance(origin, str):
            return bool(ids == self.renderer.templated(origin, tokenize=True))
        whole = self.vocabulary.tokenizer.encode(origin, add_special_tokens=False)
        return bool(ids == self.renderer.head + whole[: self.spec.prefix_tokens])

    def _freshness(self, chosen: int, splits: Counter[str]) -> Report:
        asked, stale, problem = self.spec.documents, self.skipped["used_earlier"], None
        if stale and chosen < asked:
            problem = (
                f"only {chosen:,} seeds are fresh, and `documents` is {asked:,}. Earlier waves "
                f"have used the other {stale:,}. Add prompts, or ask for fewer."
            )
        for place, shares in self.ledger.shares.items():
            if self.spec.shares not in shares:
                problem = (
                    f"{place} has the `splits` {dict(zip(SPLITS, shares[0], strict=True))}. With "
                    "others, the turns of one conversation could fall into different splits."
                )
        measured = {"asked": asked, "chosen": chosen, "ledger": len(self.ledger.hashes)}
        return Report("freshness", problem, measured | {"splits": splits, "skipped": +self.skipped})


def _asked(origin: Origin) -> str:
    return origin if isinstance(origin, str) else origin[-1]["content"]
