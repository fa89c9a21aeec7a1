"""Rollout shards: conversations as token ids, whether chiscope made them or someone else did."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from glob import has_magic
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from chiscope.configs.errors import UserError
from chiscope.configs.sets import SPLITS
from chiscope.store.checkpoints import ModelRef, find_model
from chiscope.store.corpus.listing import CorpusFile, list_files
from chiscope.store.folder import Folder
from chiscope.store.output import MARKER
from chiscope.store.tensors import SUFFIX, TensorFile, tensor_bytes

MANIFEST = "rollouts.json"
_LOOP = 20
_SCHEMA = {"ids": "I32", "offsets": "I64", "prompt_len": "I32", "seed_hash": "I64"}
_SCHEMA |= {"split_id": "I8", "out_logprob": "F16"}


class Conversation(NamedTuple):
    ids: NDArray[np.int32]
    """The prompt, and then the output."""
    prompt_len: int
    seed_hash: int
    split_id: int

    @property
    def output(self) -> NDArray[np.int32]:
        return self.ids[self.prompt_len :]

    def loops(self) -> bool:
        """Whether some 20 tokens of the output are followed at once by the same 20."""
        output = self.output
        equal = np.cumsum(np.append(0, output[_LOOP:] == output[:-_LOOP]))
        return bool((equal[_LOOP:] - equal[:-_LOOP] == _LOOP).any())


def rollout_bytes(
    conversations: Sequence[Conversation],
    logprobs: Sequence[Sequence[float]],
    meta: Mapping[str, Any],
) -> bytes:
    tensors: dict[str, NDArray[Any]] = {
        "ids": np.concatenate([[], *(each.ids for each in conversations)]).astype(np.int32),
        "offsets": np.cumsum([0, *(len(each.ids) for each in conversations)], dtype=np.int64),
        "prompt_len": np.array([each.prompt_len for each in conversations], np.int32),
        "seed_hash": np.array([each.seed_hash for each in conversations], np.int64),
        "split_id": np.array([each.split_id for each in conversations], np.int8),
        "out_logprob": np.concatenate([[], *logprobs]).astype(np.float16),
    }
    return tensor_bytes(tensors, meta)


class RolloutShard:
    """Checked as it is opened. Only `conversations` and `logprobs` read the large tensors."""

    def __init__(self, url: str) -> None:
        self.url, self.file = url, (file := TensorFile(url))
        for name, code in _SCHEMA.items():
            if name not in file.types:
                file.refuse(f"is no rollout shard: it has no tensor {name!r}")
            if file.types[name] != code or len(file.shapes[name]) != 1:
                found = f"{file.types[name]} {list(file.shapes[name])}"
                file.refuse(f"has {name} as {found}, not as a vector of {code}")
        self.meta = file.meta()
        self.offsets, self.prompt_len = file.read("offsets"), file.read("prompt_len")
        self.seed_hash, self.split_id = file.read("seed_hash"), file.read("split_id")
        if {len(self.offsets) - 1, len(self.seed_hash), len(self.split_id)} != {len(self)}:
            file.refuse("has offsets, prompt_len, seed_hash and split_id of unequal counts")
        if (self.offsets[0], self.offsets[-1]) != (0, *file.shapes["ids"]):
            file.refuse("has offsets that do not run from 0 to the length of ids")
        self.output_len = np.diff(self.offsets) - self.prompt_len
        if (self.prompt_len < 0).any() or (self.output_len < 0).any():
            file.refuse("has a prompt_len that lies outside its conversation")
        if (self.output_len.sum(),) != file.shapes["out_logprob"]:
            file.refuse("does not have one out_logprob for each output token")
        if not np.isin(self.split_id, range(len(SPLITS))).all():
            file.refuse(f"has a split_id outside 0 to {len(SPLITS) - 1}")

    def __len__(self) -> int:
        return len(self.prompt_len)

    def rows(self, splits: Sequence[str]) -> NDArray[np.int64]:
        return np.flatnonzero(np.isin(self.split_id, [SPLITS.index(name) for name in splits]))

    def conversations(
        self, rows: Sequence[int] | None = None, vocabulary: int | None = None
    ) -> list[Conversation]:
        """Some rows, or all. With the size of a vocabulary, ids outside it are refused."""
        rows = range(len(self)) if rows is None else rows
        if not len(rows):
            return []
        first = int(self.offsets[min(rows)])
        ids = self.file.read("ids", first, int(self.offsets[max(rows) + 1]))
        if vocabulary and len(wrong := ids[(ids < 0) | (ids >= vocabulary)]):
            self.file.refuse(
                f"has the token {wrong[0]:,}, and the model has {vocabulary:,}. Name the model "
                "that wrote it"
            )
        return [
            Conversation(
                ids[self.offsets[row] - first : self.offsets[row + 1] - first],
                *(int(each[row]) for each in (self.prompt_len, self.seed_hash, self.split_id)),
            )
            for row in rows
        ]

    @cached_property
    def logprobs(self) -> list[NDArray[np.float16]]:
        """Of each conversation's output."""
        return np.split(self.file.read("out_logprob"), np.cumsum(self.output_len))[:-1]


def find_shards(places: Sequence[str]) -> list[CorpusFile]:
    """The shards of files, folders and globs. An `output` gives those of its last finished run."""
    patterns = []
    for place in places:
        folder = None if place.endswith(SUFFIX) or has_magic(place) else Folder(place)
        if folder and folder.exists(MANIFEST):
            patterns += [folder.url(each["file"]) for each in folder.read_json(MANIFEST)["shards"]]
        elif folder and folder.exists(MARKER):
            raise UserError(f"{place} holds no finished run of `chiscope rollouts`.")
        else:
            patterns.append(place)
    return list_files(patterns, suffix=SUFFIX).files


def writer_of(shards: Sequence[RolloutShard], key: str) -> ModelRef:
    """The model that the shards name. `key` is the setting with which a user can name one."""
    names = {}
    for shard in shards:
        name = shard.meta.get("model_id") or shard.meta.get("model")
        if not isinstance(name, str):
            raise UserError(f"{shard.url} does not name its model. Set `{key}`.")
        revision = shard.meta.get("revision")
        names[f"{name}@{revision}" if revision else name] = shard.url
    (name, one), *others = names.items()
    if others:
        raise UserError(
            f"{one} is by {name}, and {others[0][1]} by {others[0][0]}. Choose the shards of one "
            f"model, or set `{key}`."
        )
    try:
        return find_model(name)
    except UserError as error:
        raise UserError(f"{error} {one} names it. To use another, set `{key}`.") from None
