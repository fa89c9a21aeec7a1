"""Which token a rollout follows, which end it, and which are removed from it."""

from collections.abc import Sequence
from contextlib import suppress

from transformers import GenerationConfig

from chiscope.configs.errors import UserError
from chiscope.configs.sets import RolloutSet
from chiscope.store.checkpoints import ModelRef
from chiscope.store.pretrained import CONTROL_TOKEN, load_tokenizer

# An instruct model's EOS is often its end of turn, so end of text is known by its name.
_END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_END_OF_TURN = ("<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<|end|>")


class Vocabulary:
    """A generator's tokenizer, with the tokens that one set gives a part to."""

    def __init__(self, generator: ModelRef, spec: RolloutSet) -> None:
        self.generator, self.tokenizer = generator, load_tokenizer(generator)
        added = self.tokenizer.added_tokens_decoder
        by_name = {token.content: index for index, token in added.items()}
        ends = [by_name[name] for name in _END_OF_TEXT if name in by_name][:1]
        ends += [index for index in [self.tokenizer.eos_token_id] if index is not None]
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
            *map(self._id, spec.remove_tokens),
        }

    def names(self, ids: Sequence[int]) -> list[str]:
        return list(self.tokenizer.convert_ids_to_tokens(list(ids)))

    def text(self, ids: Sequence[int]) -> tuple[str, bool]:
        """A rollout's text, and whether tokenizing that afresh gives other tokens."""
        kept = [index for index in ids if index not in self.removed]
        backend = self.tokenizer.backend_tokenizer
        text: str = backend.decode(kept, skip_special_tokens=False)
        return text, backend.encode(text, add_special_tokens=False).ids != kept

    def _usual_start(self, ends: list[int]) -> int:
        bos = self.tokenizer.bos_token_id
        if bos is not None and self.tokenizer.encode("a")[0] == bos:
            return int(bos)
        if not ends:
            raise UserError(f"{self.generator.name} has no BOS and no end of text. Set `start`.")
        return ends[0]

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
