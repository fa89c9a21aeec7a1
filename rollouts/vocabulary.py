"""Which token a rollout follows, which end it, and which are removed from it."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import orjson
from transformers import GenerationConfig

from chiscope.configs.errors import UserError
from chiscope.configs.sets import RolloutSet, Writing
from chiscope.store.checkpoints import ModelRef
from chiscope.store.folder import FORMAT_KEY
from chiscope.store.pretrained import CONTROL_TOKEN, load_config, load_tokenizer
from chiscope.store.rollouts import RolloutShard

# An instruct model's EOS is often its end of turn, so end of text is known by its name.
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")


class Vocabulary:
    """A generator's tokenizer, with the tokens that one set gives a part to."""

    def __init__(self, generator: ModelRef, spec: Writing) -> None:
        self.generator, self.tokenizer = generator, load_tokenizer(generator)
        added = self.tokenizer.added_tokens_decoder
        by_name = {token.content: index for index, token in added.items()}
        ends = [by_name[name] for name in _END_OF_TEXT if name in by_name][:1]
        ends += [index for index in [self.tokenizer.eos_token_id] if index is not None]
        bos = self.tokenizer.bos_token_id
        self.document_start: list[int] = [bos] if self.tokenizer.encode("a")[0] == bos else []
        """The BOS, if the tokenizer puts one before a text."""
        self.start = self._usual_start(ends) if spec.start is None else self._id(spec.start)
        if spec.stop is None:
            turns = [by_name[name] for name in _END_OF_TURN if name in by_name]
            self.stop = sorted({*ends, *turns, *self._configured_ends()})
        else:
            self.stop = sorted(map(self._id, spec.stop))
        self.removed = {
            *self.tokenizer.all_special_ids,
            *(
                i
                for i, token in added.items()
                if token.special or CONTROL_TOKEN.match(token.content)
            ),
            *map(self._id, spec.remove_tokens if isinstance(spec, RolloutSet) else ()),
        }

    @cached_property
    def sha(self) -> str:
        return tokenizer_sha(self.tokenizer)

    @cached_property
    def size(self) -> int:
        """How many tokens the model has embeddings for."""
        return int(load_config(self.generator).get_text_config().vocab_size)

    def check_wrote(self, shard: RolloutShard) -> None:
        """Others hash a tokenizer in their own ways, so only chiscope's shards can be checked."""
        is_ours = FORMAT_KEY in shard.file.metadata
        if is_ours and shard.meta.get("tokenizer_sha", self.sha) != self.sha:
            raise UserError(
                f"{shard.url} was written with another tokenizer than {self.generator.name} has."
            )

    @classmethod
    def of(cls, model: ModelRef) -> "Vocabulary":
        """For a model that samples no set here."""
        return cls(model, RolloutSet(model=model.name, documents=1, start=0))

    def names(self, ids: Sequence[int]) -> list[str]:
        return list(self.tokenizer.convert_ids_to_tokens(list(ids)))

    def is_blank(self, ids: Sequence[int]) -> bool:
        """Whether a rollout has nothing but control tokens, its stop token and white space."""
        kept = [index for index in ids if index not in self.removed and index not in self.stop]
        return not self.tokenizer.backend_tokenizer.decode(kept, False).strip()

    def text(self, ids: Sequence[int]) -> tuple[str, bool]:
        """A rollout's text, and whether tokenizing that afresh gives other tokens."""
        kept = [index for index in ids if index not in self.removed]
        backend = self.tokenizer.backend_tokenizer
        text: str = backend.decode(kept, skip_special_tokens=False)
        return text, backend.encode(text, add_special_tokens=False).ids != kept

    def _usual_start(self, ends: list[int]) -> int:
        if not (starts := self.document_start + ends):
            raise UserError(f"{self.generator.name} has no BOS and no end of text. Set `start`.")
        return starts[0]

    def _configured_ends(self) -> list[int]:
        ends = None
        with suppress(OSError):  # the file is optional
            name, revision = self.generator.local_name(), self.generator.revision or "main"
            ends = GenerationConfig.from_pretrained(name, revision=revision).eos_token_id
        return [ends] if isinstance(ends, int) else list(ends or [])

    def _id(self, token: int | str) -> int:
        index = (
            self.tokenizer.backend_tokenizer.token_to_id(token) if isinstance(token, str) else token
        )
        if index is None or not 0 <= index < len(self.tokenizer):
            raise UserError(f"{token!r} is no token of {self.generator.name}.")
        return int(index)


def tokenizer_sha(tokenizer: Any) -> str:
    """SHA-256 of what each id means. A tokenizer's file also changes with the library's version."""
    meanings = orjson.dumps(tokenizer.get_vocab(), option=orjson.OPT_SORT_KEYS)
    return hashlib.sha256(meanings).hexdigest()
