"""From a conversation or a document to the tokens that a rollout follows."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import orjson
from jinja2 import TemplateError

from chiscope.capture.tokens import DocumentTokenizer
from chiscope.configs.errors import UserError
from chiscope.configs.sets import Writing
from chiscope.rollouts.vocabulary import Vocabulary
from chiscope.store.pretrained import load_config, positions

Turns = list[dict[str, str]]
Origin = str | Turns
"""What a prompt is made from: a document, or a conversation up to a user's turn."""

_CUT = "\ufdd0cut\ufdd1"
"""Marks where a render is tokenized in two pieces. Unicode keeps these characters for such use."""


class Rendered(NamedTuple):
    ids: list[int]
    skipped: str | None = None
    """Why there is no prompt."""


def origins(text: str, mode: str) -> list[Origin]:
    """Of a stored document: itself, or its conversation up to each of the user's turns."""
    if mode != "chat":
        return [text]
    turns = [{"role": role, "content": content} for role, content in orjson.loads(text)]
    asks = (turn["role"] == "user" and turn["content"].strip() for turn in turns)
    return [turns[: i + 1] for i, is_asking in enumerate(asks) if is_asking]


class Renderer:
    """What looks like a control token in a user's text stays text."""

    def __init__(self, vocabulary: Vocabulary, spec: Writing) -> None:
        self.vocabulary, self.tokenizer, self.spec = vocabulary, vocabulary.tokenizer, spec
        model = vocabulary.generator
        self.positions = positions(load_config(model))
        self.head = (
            [vocabulary.start] if spec.mode == "unprompted" or spec.start is not None else []
        )
        added = self.tokenizer.added_tokens_decoder.values()
        names = (t.content for t in added if t.special or re.fullmatch(r"<.+>|\[.+\]", t.content))
        self._controls = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self.longest = 1
        """The most tokens that a prompt has."""
        if spec.mode == "chat":
            if not self.tokenizer.chat_template:
                raise UserError(
                    f"{model.name} has no chat template. A base model takes `mode: continuation`."
                )
            self.longest = min(spec.max_prompt_tokens, (self.positions or 1 << 30) - 1)
        elif spec.mode == "continuation":
            self.head = self.head or vocabulary.document_start
            self.longest = len(self.head) + spec.prefix_tokens
            self._prefixes = DocumentTokenizer(model, spec.prefix_tokens, prepend_bos=False)
            if self.positions and self.longest >= self.positions:
                raise UserError(
                    f"prefix_tokens: {spec.prefix_tokens:,} leaves none of the "
                    f"{self.positions:,} positions of {model.name} to write in."
                )

    def context(self, length: int) -> int:
        """The most tokens of a prompt and a rollout of up to `length`."""
        return min(self.longest + length, self.positions or self.longest + length)

    def __call__(self, given: Sequence[Origin]) -> list[Rendered]:
        if self.spec.mode == "chat":
            return self._chats(given)
        if self.spec.mode == "unprompted":
            return [Rendered(self.head) for _ in given]
        prefixes = zip(*self._prefixes([str(text) for text in given]), strict=True)
        return [
            Rendered(self.head + ids.tolist()) if goes_on else Rendered([], "too_short")
            for ids, goes_on in prefixes
        ]

    def templated(self, turns: Any, tokenize: bool = False) -> Any:
        return self.tokenizer.apply_chat_template(
            turns,
            add_generation_prompt=True,
            enable_thinking=False,
            tokenize=tokenize,
            return_dict=False,
        )

    def quotes_controls(self, origin: Origin) -> bool:
        texts = [origin] if isinstance(origin, str) else [turn["content"] for turn in origin]
        return any(map(self._controls.search, texts))

    def _chats(self, given: Sequence[Origin]) -> list[Rendered]:
        renders = [self._pieces(turns) for turns in given]
        pieces = [piece for own in renders for piece in own]
        encoded = iter(self.tokenizer(pieces, add_special_tokens=False).input_ids if pieces else ())
        rendered = []
        for own in renders:
            ids = [token for _ in own for token in next(encoded)]
            problem = "too_long" if ids else "refused_by_template"
            rendered.append(
                Rendered(ids) if 0 < len(ids) <= self.longest else Rendered([], problem)
            )
        return rendered

    def _pieces(self, turns: Any) -> list[str]:
        """The render, cut inside each control token that a turn spells."""

        def cut(match: re.Match[str]) -> str:
            return match[0][0] + _CUT + match[0][1:]

        safe = [turn | {"content": self._controls.sub(cut, turn["content"])} for turn in turns]
        try:
            return str(self.templated(safe)).split(_CUT)
        except TemplateError:  # such as for a role that it does not know
            return []
